//! NetworkPolicy, with real connections.

use std::net::{IpAddr, SocketAddr};

use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::objects::{self, POD_PORT, cluster_port, object, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask, ask_again, ask_udp, count, serve, udp_socket};
use marline_testbed::{PUBLIC, World, cni, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::convergence::await_sync;
use crate::services::DUAL_STACK;

tests! {
    "" => [
        a_long_rule_is_written_once_for_all_its_pods,
        a_pod_whose_labels_are_unknown_waits,
        a_new_pod_is_guarded_from_its_first_packet,
        an_old_pod_object_lends_its_address_no_rights,
        without_policy_nothing_is_denied,
    ],
    "conntrack" => [random_policies_agree_with_a_naive_reading],
    "curl" => [policy_is_judged_after_translation_and_outlives_the_agent],
}

/// One end of a connection, as the specification sees it.
struct End<'a> {
    pod: &'a Pod,
    /// Null for a host outside.
    object: Value,
    namespace_labels: Value,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, labels: &Value) -> bool {
    let holds = |rule: &Value| {
        let value = &labels[rule["key"].as_str().unwrap()];
        match rule["operator"].as_str().unwrap() {
            "In" => list(&rule["values"]).contains(value),
            "NotIn" => !list(&rule["values"]).contains(value),
            "Exists" => !value.is_null(),
            _ => value.is_null(),
        }
    };
    selector["matchLabels"]
        .as_object()
        .into_iter()
        .flatten()
        .all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(holds)
}

/// Written from the text of networking.k8s.io/v1, and sharing nothing with the product.
fn permits(
    policies: &[Value],
    client: &End,
    server: &End,
    family: usize,
    protocol: &str,
    port: u16,
) -> bool {
    let side = |subject: &End, other: &End, kind: &str, rules: &str, peers: &str| {
        let (own, theirs) = (&subject.object["metadata"], &other.object["metadata"]);
        let applies = |policy: &&Value| {
            policy["metadata"]["namespace"] == own["namespace"]
                && list(&policy["spec"]["policyTypes"]).contains(&kind.into())
                && selects(&policy["spec"]["podSelector"], &own["labels"])
        };
        let within = |range: &Value| {
            range
                .as_str()
                .unwrap()
                .parse::<ipnet::IpNet>()
                .unwrap()
                .contains(&other.pod.addresses[family])
        };
        let is_peer = |peer: &Value| match (&peer["ipBlock"], &peer["namespaceSelector"]) {
            (Value::Null, Value::Null) => {
                theirs["namespace"] == own["namespace"]
                    && selects(&peer["podSelector"], &theirs["labels"])
            }
            (Value::Null, namespaces) => {
                !theirs.is_null()
                    && selects(namespaces, &other.namespace_labels)
                    && selects(&peer["podSelector"], &theirs["labels"])
            }
            (block, _) => within(&block["cidr"]) && !list(&block["except"]).iter().any(within),
        };
        let is_port = |entry: &Value| {
            entry["protocol"] == protocol
                && match &entry["port"] {
                    Value::Null => true,
                    Value::String(name) => list(&server.object["spec"]["containers"][0]["ports"])
                        .iter()
                        .any(|own| {
                            own["name"] == *name
                                && own["protocol"] == protocol
                                && own["containerPort"] == port
                        }),
                    first => (first.as_u64()..=entry["endPort"].as_u64().or(first.as_u64()))
                        .contains(&Some(port.into())),
                }
        };
        let allows = |rule: &Value| {
            (list(&rule[peers]).is_empty() || list(&rule[peers]).iter().any(is_peer))
                && (list(&rule["ports"]).is_empty() || list(&rule["ports"]).iter().any(is_port))
        };
        policies.iter().filter(applies).count() == 0
            || policies
                .iter()
                .filter(applies)
                .flat_map(|policy| list(&policy["spec"][rules]))
                .any(allows)
    };
    side(client, server, "Egress", "egress", "to")
        && side(server, client, "Ingress", "ingress", "from")
}

fn random_policy(random: &mut fastrand::Rng, name: &str, addresses: &[IpAddr]) -> Value {
    let selector = |random: &mut fastrand::Rng, key: &str| match (
        random.u8(0..6),
        random.choice(["x", "y"]),
    ) {
        (0 | 1, _) => json!({}),
        (2 | 3, value) => json!({"matchLabels": {key: value}}),
        (4, value) => {
            json!({
                "matchExpressions": [{
                    "key": key,
                    "operator": random.choice(["In", "NotIn"]),
                    "values": [value],
                }],
            })
        }
        _ => {
            json!({
                "matchExpressions": [{
                    "key": key,
                    "operator": random.choice(["Exists", "DoesNotExist"]),
                }],
            })
        }
    };
    let peer = |random: &mut fastrand::Rng| match (
        random.u8(0..5),
        ipnet::IpNet::from(*random.choice(addresses).unwrap()),
    ) {
        (0, _) => json!({"podSelector": selector(random, "app")}),
        (1, _) => json!({"namespaceSelector": selector(random, "team")}),
        (2, _) => {
            json!({
                "podSelector": selector(random, "app"),
                "namespaceSelector": selector(random, "team"),
            })
        }
        (3, one) => json!({"ipBlock": {"cidr": one}}),
        (_, one) => {
            json!({
                "ipBlock": {
                    "cidr": if one.addr().is_ipv4() {"0.0.0.0/0"} else {"::/0"},
                    "except": [one],
                },
            })
        }
    };
    let port = |random: &mut fastrand::Rng| {
        let mut port = random
            .choice([
                json!({}),
                json!({"port": 8080}),
                json!({"port": "web"}),
                json!({"port": 8081, "endPort": 8090}),
                json!({"port": 80, "endPort": 8080}),
            ])
            .unwrap();
        port["protocol"] = json!(random.choice(["TCP", "TCP", "UDP", "UDP", "SCTP"]));
        port
    };
    let mut spec = json!({
        "podSelector": selector(random, "app"),
        "policyTypes": random.choice([&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]]),
    });
    for (rules, peers) in [("ingress", "from"), ("egress", "to")] {
        spec[rules] = (0..random.u8(0..4))
            .map(|_| {
                json!({
                    peers: (0..random.u8(0..3)).map(|_| peer(random)).collect::<Value>(),
                    "ports": (0..random.u8(0..3)).map(|_| port(random)).collect::<Value>(),
                })
            })
            .collect();
    }
    object("NetworkPolicy", name, spec)
}

fn random_policies_agree_with_a_naive_reading(world: &World) {
    let cluster = Cluster::start(world, 2, DUAL_STACK);
    ["a", "b"]
        .iter()
        .for_each(|name| drop(cluster.api.create(&object("Namespace", name, json!({})))));
    let names = ["a/p0", "a/p1", "a/p2", "b/p3", "b/p4"];
    let start = |(index, name): (usize, &&str)| {
        let mut pod = objects::pod(name, &cluster.nodes[index % 2].name, "");
        pod["spec"]["containers"][0]["ports"] = json!([{
            "name": "web",
            "containerPort": 8080 + index % 2,
            "protocol": if index % 3 == 0 {"UDP"} else {"TCP"},
        }]);
        cluster.pod_from(index % 2, &pod, Value::Null)
    };
    let mut pods: Vec<_> = names.iter().enumerate().map(start).collect();
    pods.push(Pod {
        host: world.outside(),
        addresses: vec![PUBLIC.v4(250), PUBLIC.v6(250)],
        server: Some(serve(&world.outside(), POD_PORT)),
    });
    let (_second, addresses): (Vec<_>, Vec<_>) = (
        pods.iter().map(|pod| serve(pod, 8081)).collect(),
        pods.iter().flat_map(|pod| pod.addresses.clone()).collect(),
    );
    let mut verdicts = [0; 2];
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut relabel = |kind: &str, name: &str, key: &str| {
            cluster.api.patch(kind, name, json!({
                "metadata": {"labels": {key: random.choice([Some("x"), Some("y"), None]).unwrap()}},
            }))
        };
        let namespaces =
            ["a", "b"].map(|name| relabel("Namespace", name, "team")["metadata"]["labels"].take());
        let end = |(index, pod): (usize, _)| End {
            pod,
            object: names
                .get(index)
                .map_or(Value::Null, |name| relabel("Pod", name, "app")),
            namespace_labels: namespaces[usize::from(index > 2)].clone(),
        };
        let ends: Vec<_> = pods.iter().enumerate().map(end).collect();
        let policies = ["a/one", "a/two", "b/one", "b/two"].map(|name| {
            cluster
                .api
                .put(&random_policy(&mut random, name, &addresses))
        });
        for node in 0..2 {
            await_sync(&cluster, node);
            // A probe that drew the port of one that the last policies allowed would pass as that.
            cluster.sh(node, "conntrack -F");
        }
        let pairs = ends[..5]
            .iter()
            .flat_map(|client| ends.iter().map(move |server| (client, server)))
            .filter(|(client, server)| client.pod.name != server.pod.name);
        let flows: Vec<_> = pairs
            .flat_map(|pair| {
                (0..8).map(move |bits| {
                    (
                        pair,
                        bits & 1,
                        ["TCP", "UDP"][bits >> 1 & 1],
                        8080 + (bits >> 2) as u16,
                    )
                })
            })
            .collect();
        std::thread::scope(|scope| {
            for ((client, server), family, protocol, port) in flows {
                let (expected, target) = (
                    permits(&policies, client, server, family, protocol, port),
                    SocketAddr::new(server.pod.addresses[family], port),
                );
                verdicts[usize::from(expected)] += 1;
                let reply = move || {
                    if protocol == "TCP" {
                        ask(client.pod, target)
                    } else {
                        ask_udp(client.pod, target)
                    }
                };
                scope.spawn(move || match expected {
                    true => marline_testbed::within(5, server.pod.name.as_str(), || reply().name()),
                    false => assert_eq!(
                        reply(),
                        Reply::Silence,
                        "seed {seed}: {} to {protocol} {target}",
                        client.pod.name
                    ),
                });
            }
        });
    }
    assert!(verdicts.iter().all(|count| *count > 400), "{verdicts:?}");
}

fn only_friends(name: &str, subject: &str) -> Value {
    let friends = json!([{"podSelector": {"matchLabels": {"role": "friend"}}}]);
    object(
        "NetworkPolicy",
        name,
        json!({
            "podSelector": {"matchLabels": {"app": subject}},
            "ingress": [{"from": friends}],
            "egress": [{"to": friends}],
        }),
    )
}

fn a_new_pod_is_guarded_from_its_first_packet(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let [stranger, near, far] = [
        (1, "stranger", ""),
        (1, "near", "app=guarded,role=friend"),
        (0, "far", "app=guarded,role=friend"),
    ]
    .map(|(node, name, labels)| cluster.pod(node, name, labels));
    cluster.api.create(&only_friends("friends", "guarded"));
    (0..2).for_each(|node| await_sync(&cluster, node));
    // With no node in its spec, the agent's watch never brings this Pod: the longest delay there
    // is.
    let arrived = count(world, &stranger, "input", "meta l4proto { tcp, udp }");
    let (new, added) = cluster.add(
        1,
        &objects::pod("new", "", "app=guarded,role=friend"),
        Value::Null,
    );
    let addresses = cni::addresses(&added);
    assert_eq!(
        (
            ask(&new, near.port()).name(),
            ask_udp(&new, stranger.port()),
            ask(&new, far.port()),
            arrived()
        ),
        ("near".to_owned(), Reply::Silence, Reply::Silence, 0)
    );
    cluster
        .api
        .patch("Pod", "new", objects::running(&addresses));
    eventually("far", || ask(&new, far.port()).name());
}

fn an_old_pod_object_lends_its_address_no_rights(world: &World) {
    let cluster = Cluster::start(world, 2, "--pod-cidr 10.244.0.0/25");
    let servers = [0, 1].map(|node| cluster.pod(node, &format!("server{node}"), "app=guarded"));
    cluster.api.create(&only_friends("friends", "guarded"));
    let job = cluster.pod(1, "job", "role=friend");
    let reaches = |from: &Pod| {
        servers
            .each_ref()
            .map(|server| ask(from, server.port()) != Reply::Silence)
    };
    eventually([true; 2], || reaches(&job));
    let flow = udp_socket(&servers[0], job.port());
    eventually("job", || ask_again(&flow).name());
    assert_eq!(cluster.cni(1, "DEL", &job).code, 0);
    let mut heir = objects::pod("heir", "n2", "");
    heir["metadata"]["annotations"] = json!({"marline.dev/address": job.ip()});
    let heir = cluster.pod_from(1, &heir, Value::Null);
    await_sync(&cluster, 0);
    assert_eq!(reaches(&heir), [false; 2]);
    eventually(Reply::Silence, || ask_again(&flow));
    cluster
        .api
        .patch("Pod", "job", json!({"status": {"phase": "Succeeded"}}));
    cluster.api.patch(
        "Pod",
        "heir",
        json!({"metadata": {"labels": {"role": "friend"}}}),
    );
    eventually([true; 2], || reaches(&heir));
    let before = cluster.kernel_state(0);
    cluster.api.delete("Pod", "job");
    await_sync(&cluster, 0);
    assert_eq!(cluster.kernel_state(0), before);
}

fn without_policy_nothing_is_denied(world: &World) {
    let cluster = Cluster::start(world, 1, "--without policy");
    let [a, b] = ["a", "b"].map(|name| cluster.pod(0, name, "app=guarded"));
    cluster.api.create(&only_friends("friends", "guarded"));
    await_sync(&cluster, 0);
    assert_eq!(ask(&a, b.port()).name(), "b");
}

fn policy_is_judged_after_translation_and_outlives_the_agent(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let [server, friend, stranger] = [
        (1, "server", "app=web"),
        (0, "friend", "role=friend"),
        (1, "stranger", ""),
    ]
    .map(|(node, name, labels)| cluster.pod(node, name, labels));
    let target = cluster_port(
        &cluster
            .api
            .create(&service("web", json!({"selector": {"app": "web"}}))),
    );
    let metric = |name| world.metric(&cluster.nodes[1], name);
    let watches = || metric("marline_policy_watches_all_pods");
    assert_eq!(watches(), 0.0);
    let rule = json!({
        "from": [{"podSelector": {"matchLabels": {"role": "friend"}}}],
        "ports": [{"port": POD_PORT}],
    });
    cluster.api.create(&object(
        "NetworkPolicy",
        "web",
        json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": [rule]}),
    ));
    let outcomes = || {
        [
            &friend.host,
            &stranger.host,
            &server.host,
            &cluster.nodes[1].host,
            &cluster.nodes[0].host,
        ]
        .map(|from| ask(from, target).name())
    };
    let expected = ["server", "Silence", "server", "server", "Silence"];
    eventually(expected, outcomes);
    assert_eq!(watches(), 1.0);
    assert!(metric("marline_policy_dropped_packets_total{direction=\"ingress\"}") >= 2.0);
    cluster.nodes[1]
        .daemon
        .as_ref()
        .unwrap()
        .signal(Signal::KILL);
    assert_eq!(outcomes(), expected);
}

fn a_long_rule_is_written_once_for_all_its_pods(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pods: Vec<_> = (0..20)
        .map(|number| cluster.pod(0, &format!("p{number}"), ""))
        .collect();
    let holes = (0..500).map(|number| format!("172.16.{}.{}", number / 100, number % 100 * 2));
    let holes: Vec<_> = holes
        .chain([pods[1].ip().to_string()])
        .map(|hole| format!("{hole}/32"))
        .collect();
    let rule = json!({
        "from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": holes}}],
        "ports": [{"port": POD_PORT}],
    });
    cluster.api.create(&object(
        "NetworkPolicy",
        "long",
        json!({"podSelector": {}, "ingress": [rule]}),
    ));
    eventually(["Silence", "p0"], || {
        [1, 2].map(|from| ask(&pods[from], pods[0].port()).name())
    });
    assert_eq!(
        cluster.sh(0, "nft list table ip marline-policy | grep -c 'dport 8080'"),
        "502"
    );
}

fn a_pod_whose_labels_are_unknown_waits(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    cluster.api.create(&only_friends("friends", "guarded"));
    await_sync(&cluster, 0);
    let arguments = [(
        "CNI_ARGS",
        "K8S_POD_NAMESPACE=default;K8S_POD_NAME=unseen;K8S_POD_UID=1",
    )];
    let (sandbox, config) = (cni::sandbox("unseen"), cluster.cni_config(0));
    let added = cni::call(
        &world.marline,
        &cluster.nodes[0],
        "ADD",
        &sandbox,
        &config,
        &arguments,
    );
    assert_has(&added.stdout, &["\"code\":11", "no Pod default/unseen"]);
}
