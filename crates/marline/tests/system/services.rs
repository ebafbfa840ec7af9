//! Service traffic.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use marline_testbed::cluster::{Cluster, Node, Pod};
use marline_testbed::objects::{
    POD_PORT, address, cluster_port, endpoint, node_port, object, service, slice,
};
use marline_testbed::traffic::{
    Load, Reply, answerers, ask, ask_udp, connect, count, echoes, serve,
};
use marline_testbed::{PUBLIC, Run, World, eventually};
use serde_json::{Value, json};

tests! {
    "" => [
        a_cluster_may_have_ipv6_only,
        a_service_answers_everyone_in_both_families,
        an_empty_service_and_a_wrong_port_are_refused_at_once,
        a_pod_reaches_itself_through_its_service,
        a_service_without_a_selector_uses_its_endpoints,
        a_bad_field_harms_only_its_service,
    ],
    "curl" => [
        a_terminating_endpoint_serves_until_a_ready_one_comes,
        a_failed_commit_keeps_the_rules_and_fails_the_health_check,
    ],
    "ping" => [nothing_for_the_service_range_leaves_the_node],
}

pub const DUAL_STACK: &str =
    "--pod-cidr 192.168.0.0/16,fd00:1::/56 --service-cidr 10.96.0.0/12,fd00:2::/108";

pub fn point(cluster: &Cluster, name: &str, pods: &[(&Pod, &str)]) {
    cluster.api.put(&slice(
        name,
        &pods
            .iter()
            .map(|(pod, node)| endpoint(pod.ip(), node))
            .collect::<Vec<_>>(),
    ));
}

fn a_service_answers_everyone_in_both_families(world: &World) {
    let cluster = Cluster::start(world, 2, DUAL_STACK);
    let (server, outside) = (cluster.pod(1, "web", "app=web"), world.outside());
    let clients = [cluster.pod(0, "far", ""), cluster.pod(1, "near", "")];
    let stored = cluster.api.create(&service(
        "web",
        json!({
            "type": "NodePort",
            "selector": {"app": "web"},
            "ipFamilyPolicy": "RequireDualStack",
        }),
    ));
    let _beyond = serve(&outside, POD_PORT);
    for (family, public) in [
        [11, 12, 250].map(|last| PUBLIC.v4(last)),
        [11, 12, 250].map(|last| PUBLIC.v6(last)),
    ]
    .into_iter()
    .enumerate()
    {
        let inner = SocketAddr::new(address(&stored["spec"]["clusterIPs"][family]), 80);
        for ask in [ask, ask_udp] {
            for client in &clients {
                eventually(Reply::From("web".into(), client.addresses[family]), || {
                    ask(client, inner)
                });
            }
            for from in [&cluster.nodes[0].host, &cluster.nodes[1].host, &server.host] {
                eventually("web", || ask(from, inner).name());
            }
            for (from, node) in [&outside, &clients[0].host, &cluster.nodes[0].host]
                .into_iter()
                .flat_map(|from| [(from, public[0]), (from, public[1])])
            {
                eventually("web", || ask(from, node_port(&stored, node)).name());
            }
            eventually(Reply::From("outside".into(), public[0]), || {
                ask(&clients[0], SocketAddr::new(public[2], POD_PORT))
            });
        }
    }
}

fn an_empty_service_and_a_wrong_port_are_refused_at_once(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (client, stored) = (
        cluster.pod(0, "client", ""),
        cluster
            .api
            .create(&service("web", json!({"type": "NodePort"}))),
    );
    let inner = cluster_port(&stored);
    eventually(Reply::Refused, || ask_udp(&client, inner));
    for (from, target) in [
        (&client.host, inner),
        (&client.host, SocketAddr::new(inner.ip(), 81)),
        (&cluster.nodes[0].host, inner),
        (
            &world.outside(),
            node_port(&stored, cluster.nodes[0].public),
        ),
    ] {
        assert_eq!(answerers(from, target, 100), ["Refused".to_owned()].into());
    }
}

fn a_pod_reaches_itself_through_its_service(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (server, other) = (
        cluster.pod(0, "web", "app=web"),
        cluster.pod(0, "other", ""),
    );
    let target = cluster_port(
        &cluster
            .api
            .create(&service("web", json!({"selector": {"app": "web"}}))),
    );
    eventually(Reply::From("web".into(), other.ip()), || {
        ask(&other, target)
    });
    assert_eq!(answerers(&server, target, 100), ["web".to_owned()].into());
}

fn a_service_without_a_selector_uses_its_endpoints(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (client, _server) = (cluster.pod(0, "client", ""), serve(&world.outside(), 5432));
    let mut endpoints = object("Endpoints", "db", Value::Null);
    endpoints["subsets"] =
        json!([{"addresses": [{"ip": "203.0.113.250"}], "ports": [{"port": 5432}]}]);
    cluster.api.create(&endpoints);
    let target = cluster_port(
        &cluster
            .api
            .create(&service("db", json!({"ports": [{"port": 80}]}))),
    );
    eventually("outside", || ask(&client, target).name());
    cluster.api.delete("Endpoints", "db");
    eventually(Reply::Refused, || ask(&client, target));
}

fn a_bad_field_harms_only_its_service(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (_pod, outside) = (cluster.pod(0, "web", "app=web"), world.outside());
    world
        .shell(&outside, "ip route add 198.51.100.0/24 via 203.0.113.11")
        .ok();
    for (name, ranges, last) in [("bad", "fd00::/8", 1), ("good", "203.0.113.0/24", 2)] {
        cluster.api.create(&service(
            name,
            json!({
                "type": "LoadBalancer",
                "selector": {"app": "web"},
                "loadBalancerSourceRanges": [ranges],
            }),
        ));
        cluster.api.patch(
            "Service",
            name,
            json!({
                "status": {
                    "loadBalancer": {
                        "ingress": [{"ip": format!("198.51.100.{last}")}, {"ip": "2001:db8::9"}],
                    },
                },
            }),
        );
    }
    eventually("web", || {
        ask(&outside, ([198, 51, 100, 2], 80).into()).name()
    });
    assert_eq!(
        ask(&outside, ([198, 51, 100, 1], 80).into()),
        Reply::Silence
    );
    eventually(true, || {
        cluster.api.list("Event", "default").iter().any(|event| {
            event["involvedObject"]["name"] == "bad"
                && event["message"].to_string().contains("fd00::/8")
        })
    });
    assert_eq!(cluster.errors(0), [""; 0]);
}

fn a_terminating_endpoint_serves_until_a_ready_one_comes(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let ([old, new], outside) = (
        ["old", "new"].map(|name| cluster.pod(0, name, "")),
        world.outside(),
    );
    let stored = cluster.api.create(&service(
        "web",
        json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}),
    ));
    let target = node_port(&stored, cluster.nodes[0].public);
    let health = || {
        world
            .shell(
                &outside,
                &format!(
                    "curl -si 203.0.113.11:{} | head -1 | cut -d' ' -f2",
                    stored["spec"]["healthCheckNodePort"]
                ),
            )
            .finished()
            .stdout
    };
    point(&cluster, "web", &[(&old, "n1")]);
    eventually(Reply::From("old".into(), PUBLIC.v4(250)), || {
        ask(&outside, target)
    });
    eventually("200\n", health);
    let (load, open, mut leaving) = (
        Load::start(&outside, target, 100),
        connect(&outside, target),
        endpoint(old.ip(), "n1"),
    );
    leaving["conditions"] = json!({"ready": false, "serving": true, "terminating": true});
    cluster
        .api
        .put(&slice("web", std::slice::from_ref(&leaving)));
    eventually("503\n", health);
    load.go_on(100);
    cluster
        .api
        .put(&slice("web", &[leaving, endpoint(new.ip(), "n1")]));
    eventually("200\n", health);
    eventually(BTreeSet::from(["new".to_owned()]), || {
        answerers(&outside, target, 30)
    });
    load.assert_none_lost();
    assert!(echoes(&open, 10));
}

fn a_failed_commit_keeps_the_rules_and_fails_the_health_check(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (pod, health) = (cluster.pod(0, "web", "app=web"), || {
        cluster.sh(
            0,
            "curl -s -o /dev/null -w '%{http_code}' 127.0.0.1:10256/livez",
        )
    });
    let first = cluster_port(
        &cluster
            .api
            .create(&service("first", json!({"selector": {"app": "web"}}))),
    );
    eventually("web", || ask(&pod, first).name());
    // The kernel lets no one else change a table that a running process owns.
    let mut squatter = world.start(
        "nft",
        cluster.on(
            0,
            "(echo 'add table ip marline-policy { flags owner; }'; sleep 300) | nft -i",
        ),
    );
    eventually("503", health);
    assert_eq!(cluster.errors(0), ["rules-missing"]);
    assert_eq!(cluster.cni(0, "STATUS", &pod).json()["code"], 51);
    let is_behind = || {
        cluster.sh(
            0,
            "curl -s 127.0.0.1:10249/metrics | awk '/^kube.*last_queued/ {q = $2} \
             /^kube.*last_timestamp/ {t = $2} END {print (q > t)}'",
        )
    };
    eventually("1", is_behind);
    let second = cluster_port(
        &cluster
            .api
            .create(&service("second", json!({"selector": {"app": "web"}}))),
    );
    assert_eq!(
        (
            ask(&pod, first).name(),
            ask(&pod, second),
            squatter.has_ended()
        ),
        ("web".to_owned(), Reply::Silence, false)
    );
    drop(squatter);
    eventually("web", || ask(&pod, second).name());
    assert_eq!(health(), "200");
    eventually("0", is_behind);
}

fn nothing_for_the_service_range_leaves_the_node(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = cluster.pod(0, "web", "app=web");
    let target = cluster_port(
        &cluster
            .api
            .create(&service("web", json!({"selector": {"app": "web"}}))),
    );
    eventually("web", || ask(&pod, target).name());
    // As if a router answered for the range, so that nothing but marline's rule holds a packet
    // back.
    world
        .shell(&world.switch, "ip route add local 10.96.0.0/12 dev lo")
        .ok();
    let leaked = count(world, &world.switch, "prerouting", "ip daddr 10.96.0.0/12");
    for from in [&pod.host, &cluster.nodes[0].host] {
        for address in [target.ip().to_string(), "10.96.200.200".to_owned()] {
            assert_ne!(
                world
                    .shell(from, &format!("ping -c1 -W0.3 {address}"))
                    .finished()
                    .code,
                0
            );
        }
        assert_eq!(ask(from, ([10, 96, 200, 200], 80).into()), Reply::Silence);
    }
    assert_eq!(leaked(), 0);
    cluster.nodes[0]
        .daemon
        .as_ref()
        .unwrap()
        .signal(rustix::process::Signal::STOP);
    cluster.sh(0, "nft flush ruleset; ping -c1 -W2 10.96.200.200");
    assert!(leaked() > 0);
}

fn a_cluster_may_have_ipv6_only(world: &World) {
    let flags = "--pod-cidr fd00:1::/56 --service-cidr fd00:2::/108 --encapsulation vxlan";
    let nodes = [0, 1].map(|index| Node::new(world, index, flags));
    for node in nodes.iter() {
        world.shell(node, "ip -4 addr flush scope global").ok();
    }
    let cluster = Cluster::of(world, nodes.into());
    let (client, _server) = (
        cluster.pod(0, "client", ""),
        cluster.pod(1, "web", "app=web"),
    );
    let stored = cluster.api.create(&service(
        "web",
        json!({"type": "NodePort", "selector": {"app": "web"}}),
    ));
    eventually(Reply::From("web".into(), client.ip()), || {
        ask(&client, cluster_port(&stored))
    });
    eventually("web", || {
        ask(&world.outside(), node_port(&stored, PUBLIC.v6(11))).name()
    });
    // VXLAN takes 70 bytes over IPv6.
    assert_eq!(
        world
            .shell(&client, "ip -o link show eth0 | grep -o 'mtu [0-9]*'")
            .ok(),
        "mtu 1430"
    );
    assert!(echoes(&connect(&client, cluster_port(&stored)), 1 << 20));
    assert!(
        cluster
            .sh(
                1,
                "marline run named -- bash -c 'head -1 < /dev/tcp/web/80'"
            )
            .starts_with("web fd00:1:")
    );
}
