//! The cluster's own names.

use std::net::{SocketAddr, UdpSocket};

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{self, endpoint, object, service, slice};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::udp_socket;
use marline_testbed::{Host, Run, World, eventually};
use serde_json::{Value, json};

tests! {
    "dig" => [every_record_of_the_specification_is_served, only_pods_and_the_node_may_ask],
    "dig kubectl" => [the_usual_dns_rule_admits_the_built_in_server],
    "conntrack" => [paired_queries_never_meet_connection_tracking],
}

pub fn dig(world: &World, from: &Host, arguments: &str) -> String {
    world
        .shell(
            from,
            &format!("dig @10.96.0.10 +tries=1 +time=3 {arguments}"),
        )
        .finished()
        .stdout
        .trim_end()
        .to_owned()
}

pub fn short(world: &World, from: &Host, question: &str) -> Vec<String> {
    let mut lines: Vec<_> = dig(world, from, &format!("+short {question}"))
        .lines()
        .map(str::to_owned)
        .collect();
    lines.sort();
    lines
}

fn every_record_of_the_specification_is_served(world: &World) {
    let cluster = Cluster::start(
        world,
        1,
        &format!("{} --cluster-domain k8s.test", crate::services::DUAL_STACK),
    );
    let client = cluster.pod(0, "client", "");
    create_services_and_pods(&cluster);
    eventually(200, || {
        short(world, &client, "big.default.svc.k8s.test").len()
    });
    assert_has(
        &dig(world, &client, "+ignore +noedns big.default.svc.k8s.test"),
        &[" tc "],
    );
    each_record_is_answered(world, &client);
    negative_answers_carry_the_soa(world, &client);
    send_mangled_queries(&client);
    eventually(["10.96.0.50"], || {
        short(world, &client, "web.default.svc.k8s.test")
    });
}

fn create_services_and_pods(cluster: &Cluster) {
    let ports = json!([{"name": "sql", "port": 80, "targetPort": 5432}]);
    cluster.api.create(&service(
        "web",
        json!({
            "clusterIP": "10.96.0.50",
            "clusterIPs": ["10.96.0.50", "fd00:2::50"],
            "ipFamilyPolicy": "RequireDualStack",
        }),
    ));
    cluster.api.create(&service(
        "alias",
        json!({"type": "ExternalName", "externalName": "web.default.svc.k8s.test"}),
    ));
    for (name, all) in [("db", false), ("also", true)] {
        cluster.api.create(&service(
            name,
            json!({
                "clusterIP": "None",
                "selector": {"app": "db"},
                "ports": ports,
                "publishNotReadyAddresses": all,
            }),
        ));
    }
    for (last, hostname, ready) in [(1, "db-0", "True"), (2, "db-1", "False"), (3, "", "True")] {
        let mut pod = objects::pod(&format!("p{last}"), "n9", "app=db");
        (pod["spec"]["hostname"], pod["spec"]["subdomain"]) = (hostname.into(), "db".into());
        pod["status"] = json!({
            "podIP": format!("192.168.9.{last}"),
            "conditions": [{"type": "Ready", "status": ready}],
        });
        cluster.api.create(&pod);
    }
    cluster
        .api
        .create(&service("big", json!({"clusterIP": "None"})));
    cluster.api.create(&slice(
        "big",
        &(1..=200)
            .map(|last| endpoint([192, 168, 8, last].into(), "n9"))
            .collect::<Vec<_>>(),
    ));
}

fn each_record_is_answered(world: &World, client: &Host) {
    let cases: [(&str, &[&str]); 15] = [
        ("WEB.default.svc.k8s.test", &["10.96.0.50"]),
        ("+tcp web.default.svc.k8s.test AAAA", &["fd00:2::50"]),
        (
            "_udp._udp.web.default.svc.k8s.test SRV",
            &["0 100 80 web.default.svc.k8s.test."],
        ),
        ("-x 10.96.0.50", &["web.default.svc.k8s.test."]),
        ("-x fd00:2::50", &["web.default.svc.k8s.test."]),
        (
            "alias.default.svc.k8s.test",
            &["10.96.0.50", "web.default.svc.k8s.test."],
        ),
        ("db.default.svc.k8s.test", &["192.168.9.1", "192.168.9.3"]),
        (
            "also.default.svc.k8s.test",
            &["192.168.9.1", "192.168.9.2", "192.168.9.3"],
        ),
        (
            "_sql._tcp.db.default.svc.k8s.test SRV",
            &[
                "0 100 5432 192-168-9-3.db.default.svc.k8s.test.",
                "0 100 5432 db-0.db.default.svc.k8s.test.",
            ],
        ),
        ("db-0.db.default.svc.k8s.test", &["192.168.9.1"]),
        ("192-168-9-3.also.default.svc.k8s.test", &["192.168.9.3"]),
        ("-x 192.168.9.1", &["db-0.db.default.svc.k8s.test."]),
        (
            "-x 192.168.9.3",
            &["192-168-9-3.also.default.svc.k8s.test."],
        ),
        ("192-168-9-1.default.pod.k8s.test", &["192.168.9.1"]),
        ("dns-version.k8s.test TXT", &["\"1.1.0\""]),
    ];
    for (question, expected) in cases {
        for _ in 0..3 {
            assert_eq!(short(world, client, question), expected, "{question}");
        }
    }
}

fn negative_answers_carry_the_soa(world: &World, client: &Host) {
    for (question, status) in [
        ("db-1.db.default.svc.k8s.test", "NXDOMAIN"),
        ("web.other.svc.k8s.test", "NXDOMAIN"),
        ("web.default.svc.k8s.test MX", "NOERROR"),
        ("default.svc.k8s.test", "NOERROR"),
    ] {
        assert_has(
            &dig(world, client, question),
            &[
                status,
                "ANSWER: 0",
                "SOA\tns.dns.k8s.test.",
                " aa ",
                "udp: 1232",
            ],
        );
    }
    assert_has(
        &dig(world, client, "+edns=1 +noednsneg k8s.test"),
        &["BADVERS"],
    );
}

fn send_mangled_queries(client: &Host) {
    let socket = udp_socket(client, ([10, 96, 0, 10], 53).into());
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..3000 {
        let mut query = question("web.default.svc.k8s.test", 1);
        for byte in &mut query {
            if random.u8(0..12) == 0 {
                *byte = random.u8(..);
            }
        }
        socket.send(&query).unwrap();
    }
}

pub fn question(name: &str, kind: u8) -> Vec<u8> {
    let labels = name
        .split('.')
        .flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    [0, kind, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]
        .into_iter()
        .chain(labels)
        .chain([0, 0, kind, 0, 1])
        .collect()
}

fn only_pods_and_the_node_may_ask(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (client, _ssh) = (
        cluster.pod(0, "client", ""),
        marline_testbed::traffic::serve(&cluster.nodes[0], 22),
    );
    world
        .shell(
            &world.outside(),
            "ip route add 10.96.0.0/12 via 203.0.113.11",
        )
        .ok();
    let answered = |from: &Host| {
        dig(
            world,
            from,
            "+time=1 +short kubernetes.default.svc.cluster.local",
        ) == "10.96.0.1"
    };
    assert_eq!(
        [&client.host, &cluster.nodes[0].host, &world.outside()].map(answered),
        [true, true, false]
    );
    assert_eq!(
        marline_testbed::traffic::ask(&client, ([10, 96, 0, 10], 22).into()).name(),
        "Silence"
    );
}

fn the_usual_dns_rule_admits_the_built_in_server(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let client = cluster.pod(0, "client", "app=client");
    let egress = |rules: Value| {
        cluster.api.put(&object(
            "NetworkPolicy",
            "egress",
            json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": rules}),
        ))
    };
    let https = json!({"to": [{"namespaceSelector": {}}], "ports": [{"port": 443}]});
    let resolves = || {
        ["+tcp", "+notcp"].map(|how| {
            dig(
                world,
                &client,
                &format!("{how} +time=1 +short kubernetes.default.svc.cluster.local"),
            ) == "10.96.0.1"
        })
    };
    egress(json!([https]));
    eventually([false; 2], resolves);
    cluster
        .on(0, "marline explain kubernetes --from pod/client")
        .fails_with(&["denied-by-policy", "k8s-app"]);
    let dns = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
    });
    egress(json!([https, {"to": [dns], "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53}]}]));
    eventually([true; 2], resolves);
    cluster.sh(0, "marline explain 10.96.0.10:53 --from pod/client");

    let api: SocketAddr = ([10, 96, 0, 1], 443).into();
    let connects = || {
        client
            .namespace
            .run(|| {
                std::net::TcpStream::connect_timeout(&api, std::time::Duration::from_millis(900))
                    .is_ok()
            })
            .unwrap()
    };
    let finding = cluster
        .on(
            0,
            "marline explain svc/kubernetes --from pod/client -o json",
        )
        .finished()
        .json()["findings"][0]
        .take();
    assert!(
        !connects()
            && finding["message"]
                .as_str()
                .unwrap()
                .contains("TCP 10.68.48.11:6443"),
        "{finding}"
    );
    cluster.sh(0, crate::explain::command_in(&finding));
    eventually(true, connects);
}

fn paired_queries_never_meet_connection_tracking(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let client = cluster.pod(0, "client", "");
    cluster.api.create(&service(
        "kube-system/kube-dns",
        json!({"clusterIP": "10.96.0.10", "ports": [{"port": 53, "protocol": "UDP"}]}),
    ));
    crate::convergence::await_sync(&cluster, 0);
    let pairs = || {
        for _ in 0..5000 {
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            socket
                .set_read_timeout(Some(std::time::Duration::from_secs(4)))
                .unwrap();
            for kind in [1, 28] {
                _ = socket
                    .send_to(
                        &question("kubernetes.default.svc.cluster.local", kind),
                        "10.96.0.10:53",
                    )
                    .unwrap();
            }
            for _ in 0..2 {
                assert!(socket.recv(&mut [0; 512]).unwrap() > 12);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| client.namespace.run(pairs).unwrap());
        }
    });
    assert_eq!(
        cluster.sh(
            0,
            "conntrack -L | grep -c 'port=53 ' || :; conntrack -S | grep -o \
             'insert_failed=[0-9]*' | sort -u"
        ),
        "0\ninsert_failed=0"
    );
}
