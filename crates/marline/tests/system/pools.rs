//! Where a pod's address comes from: pools, blocks and loans.

use std::collections::HashSet;

use marline_testbed::cluster::{Cluster, Node, Pod};
use marline_testbed::cni::{self, sandbox};
use marline_testbed::objects::{self, object};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask, connect, echoes, serve};
use marline_testbed::{Run, World, eventually};
use serde_json::{Value, json};

tests! {
    "" => [
        a_borrowed_address_is_reachable_from_everywhere,
        annotations_and_selectors_choose_the_pool,
        calicos_settings_are_read,
        node_cidr_mode_uses_the_nodes_ranges,
        a_pool_over_the_hosts_network_never_cuts_it_off,
        no_pod_gets_an_address_in_a_service_range,
        a_service_range_that_comes_to_cover_a_pool_cuts_no_pod_off,
        a_full_pool_of_many_blocks_is_named_and_its_last_address_found,
        an_agent_creates_no_pool_over_the_hosts_network,
    ],
    "/usr/lib/cni/bridge" => [flannels_pods_keep_their_addresses_and_their_route],
    "conntrack" => [a_fixed_address_follows_its_pod],
}

fn annotated(name: &str, node: &str, key: &str, value: &str) -> Value {
    let mut pod = objects::pod(name, node, "");
    pod["metadata"]["annotations"] = json!({key: value});
    pod
}

pub fn blocks_of(cluster: &Cluster, node: &str) -> Vec<Value> {
    cluster
        .api
        .list("AddressBlock", "")
        .into_iter()
        .map(|mut block| block["spec"].take())
        .filter(|spec| spec["node"] == node)
        .collect()
}

#[track_caller]
pub fn assert_all_connected(cluster: &Cluster, pods: &[&Pod]) {
    for (from, to) in pods
        .iter()
        .map(|pod| &pod.host)
        .chain(cluster.nodes.iter().map(|node| &node.host))
        .flat_map(|from| pods.iter().map(move |to| (from, to)))
    {
        eventually(to.name.as_str(), || ask(from, to.port()).name());
    }
}

fn a_borrowed_address_is_reachable_from_everywhere(world: &World) {
    let nodes = ["", "", "--encapsulation vxlan"]
        .into_iter()
        .enumerate()
        .map(|(index, flags)| {
            Node::new(world, index, &format!("{flags} --pod-cidr 10.244.0.0/25"))
        });
    let cluster = Cluster::of(world, nodes.collect());
    let pods = [0, 1, 2].map(|node| cluster.pod(node, &format!("p{node}"), ""));
    assert_eq!(blocks_of(&cluster, "n3")[0]["loan"], "Granted");
    assert_all_connected(&cluster, &pods.each_ref());
    let rest: Vec<_> = (0..123)
        .map(|number| cluster.pod([0, 0, 0, 1, 2][number % 5], &format!("q{number}"), ""))
        .collect();
    assert_eq!(
        rest.iter()
            .chain(&pods)
            .map(Pod::ip)
            .collect::<HashSet<_>>()
            .len(),
        126
    );
    assert_has(
        &cluster.cni(2, "ADD", &sandbox("last")).stdout,
        &["pool default-ipv4 (10.244.0.0/25, 2 blocks of /26)"],
    );
    assert_eq!(cluster.errors(2), ["pool-exhausted"]);
}

fn annotations_and_selectors_choose_the_pool(world: &World) {
    let nodes = [0, 1].map(|index| Node::new(world, index, "--block-grace 60s"));
    let cluster = Cluster::of(world, nodes.into());
    cluster.api.create(&object(
        "AddressPool",
        "plain",
        json!({"cidr": "172.20.0.0/24", "blockSize": 28, "automatic": false, "natOutgoing": false}),
    ));
    cluster.api.create(&object(
        "AddressPool",
        "a-edge",
        json!({
            "cidr": "172.21.0.0/24",
            "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n2"}},
        }),
    ));
    let mut namespace = object("Namespace", "team", json!({}));
    namespace["metadata"]["annotations"] =
        json!({"cni.projectcalico.org/ipv4pools": "[\"172.20.0.0/24\"]"});
    cluster.api.create(&namespace);
    eventually(true, || {
        cluster
            .sh(1, "nft list chain ip marline-pods leaving")
            .contains("172.21.0.0/24")
    });
    let pods = [
        cluster.pod(0, "a", ""),
        cluster.pod(1, "b", ""),
        cluster.pod(0, "team/c", ""),
        cluster.pod_from(
            0,
            &annotated("team/d", "n1", "marline.dev/pool", "default-ipv4"),
            Value::Null,
        ),
    ];
    assert_eq!(
        pods.each_ref()
            .map(|pod| pod.ip().to_string()[..7].to_owned()),
        ["192.168", "172.21.", "172.20.", "192.168"]
    );
    assert_all_connected(&cluster, &pods.each_ref());
    let (outside, _server) = (world.outside(), serve(&world.outside(), 80));
    world
        .shell(&outside, "ip route add 172.20.0.0/24 via 203.0.113.11")
        .ok();
    assert_eq!(
        ask(&pods[2], ([203, 0, 113, 250], 80).into()),
        marline_testbed::traffic::Reply::From("outside".into(), pods[2].ip())
    );
    bad_annotations_are_named_in_the_error(&cluster);
}

fn bad_annotations_are_named_in_the_error(cluster: &Cluster) {
    for (name, key, value, words) in [
        ("e", "marline.dev/pool", "nowhere", "nowhere"),
        (
            "f",
            "cni.projectcalico.org/ipAddrs",
            "10.0.0.1",
            "JSON list",
        ),
        ("g", "marline.dev/address", "8.8.8.8", "8.8.8.8"),
    ] {
        assert_has(
            &cluster
                .add(0, &annotated(name, "n1", key, value), Value::Null)
                .1
                .stdout,
            &["\"code\":100", words],
        );
    }
}

fn a_fixed_address_follows_its_pod(world: &World) {
    let mut cluster = Cluster::start(world, 3, "");
    let fixed = |name: &str, node: usize| {
        annotated(
            name,
            &format!("n{}", node + 1),
            "cni.projectcalico.org/ipAddrs",
            "[\"192.168.7.7\"]",
        )
    };
    for (round, node) in [0, 1, 2, 0].into_iter().enumerate() {
        eventually(0, || {
            cluster
                .api
                .list("AddressBlock", "")
                .iter()
                .filter(|block| !block["spec"]["loan"].is_null())
                .count()
        });
        eventually(false, || {
            cluster.sh(node, "ip route").contains("192.168.7.7 via")
        });
        let pod = cluster.pod_from(node, &fixed("db", node), Value::Null);
        assert_eq!(pod.ip().to_string(), "192.168.7.7");
        assert_all_connected(&cluster, &[&pod]);
        for rival in 0..3 {
            assert_has(
                &cluster
                    .add(
                        rival,
                        &fixed(&format!("rival{round}-{rival}"), rival),
                        Value::Null,
                    )
                    .1
                    .stdout,
                &["\"code\":11", "in use"],
            );
        }
        let open = connect(&cluster.nodes[0], pod.port());
        cluster.restart(0);
        cluster.sh(0, "marline run settle -- true");
        assert_has(
            &cluster.sh(0, "conntrack -L"),
            &[&format!("sport={} ", open.local_addr().unwrap().port())],
        );
        cluster.remove(node, pod);
    }
}

fn node_cidr_mode_uses_the_nodes_ranges(world: &World) {
    let cluster = Cluster::start(world, 2, "--ipam node-cidr --pod-cidr 10.244.0.0/16");
    assert_has(
        &cluster.cni(0, "ADD", &sandbox("early")).stdout,
        &["\"code\":100"],
    );
    for node in [1, 2] {
        cluster.api.patch(
            "Node",
            &format!("n{node}"),
            json!({"spec": {"podCIDR": format!("10.244.{node}.0/24")}}),
        );
    }
    for node in 0..2 {
        eventually(true, || {
            cluster.sh(node, "ip route").contains("blackhole 10.244")
        });
    }
    let pods = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    assert_eq!(
        pods.each_ref()
            .map(|pod| pod.ip().to_string()[..9].to_owned()),
        ["10.244.1.", "10.244.2."]
    );
    assert_all_connected(&cluster, &pods.each_ref());
    assert_eq!(cluster.api.list("AddressBlock", "").len(), 0);
}

fn a_pool_over_the_hosts_network_never_cuts_it_off(world: &World) {
    let mut cluster = Cluster::start(world, 2, "");
    let _ssh = serve(&cluster.nodes[1], 22);
    let session = connect(&world.switch, (cluster.nodes[1].private, 22).into());
    cluster.api.create(&object(
        "AddressPool",
        "a-wide",
        json!({"cidr": "10.68.48.0/21", "blockSize": 24}),
    ));
    cluster.api.create(&object(
        "AddressBlock",
        "10-68-48-0-24",
        json!({"cidr": "10.68.48.0/24", "node": "n1"}),
    ));
    eventually(vec!["ranges-overlap"], || cluster.errors(1));
    assert_has(
        &cluster.nodes[1].log(),
        &["10.68.48.0/21 overlaps 10.68.48.0/22"],
    );
    cluster.kill(1);
    cluster.sh(1, "ip route flush proto 109");
    cluster.restart(0);
    cluster.restart(1);
    assert_eq!(cluster.errors(1), ["ranges-overlap"]);
    let pods = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    assert!(
        pods.iter()
            .all(|pod| pod.ip() >= "10.68.52.0".parse::<std::net::IpAddr>().unwrap())
    );
    assert_all_connected(&cluster, &pods.each_ref());
    assert!(echoes(&session, 100));
}

fn no_pod_gets_an_address_in_a_service_range(world: &World) {
    let cluster = Cluster::start(world, 1, "--pod-cidr 10.244.0.0/28");
    let first = cluster.pod(0, "first", "");
    cluster.api.create(&object(
        "ServiceCIDR",
        "later",
        json!({"cidrs": ["10.244.0.8/29"]}),
    ));
    eventually(vec!["ranges-overlap"], || cluster.errors(0));
    let pods: Vec<_> = (0..6)
        .map(|number| cluster.pod(0, &format!("p{number}"), ""))
        .collect();
    assert_eq!(
        (first.ip().to_string(), pods[5].ip().to_string()),
        ("10.244.0.1".to_owned(), "10.244.0.7".to_owned())
    );
    assert_has(
        &cluster.cni(0, "ADD", &sandbox("more")).stdout,
        &["no address is free"],
    );
}

fn a_service_range_that_comes_to_cover_a_pool_cuts_no_pod_off(world: &World) {
    let mut cluster = Cluster::start(world, 2, "--pod-cidr 10.244.0.0/16");
    let (a, b) = (cluster.pod(0, "a", ""), cluster.pod(1, "b", ""));
    let range = json!({"cidrs": ["10.240.0.0/12"]});
    cluster.api.create(&object("ServiceCIDR", "wide", range));
    for node in 0..2 {
        eventually(vec!["ranges-overlap"], || cluster.errors(node));
    }
    assert_all_connected(&cluster, &[&a, &b]);
    cluster.restart(1);
    assert_all_connected(&cluster, &[&a, &b, &cluster.pod(1, "c", "")]);
}

fn calicos_settings_are_read(world: &World) {
    const SETTINGS: &str =
        "CALICO_IPV4POOL_CIDR=172.22.0.0/16 IP_AUTODETECTION_METHOD=interface=priv.*";
    let node = Node::new(world, 0, "");
    assert_has(
        &world
            .shell(
                &node,
                &format!("{SETTINGS} marline install --api-server https://a"),
            )
            .ok(),
        &[
            "--pod-cidr=172.22.0.0/16",
            "--cluster-network=interface=priv.*",
        ],
    );
    let mut first = world.start(
        "up",
        world.shell(&node, &format!("{SETTINGS} exec marline up")),
    );
    eventually(true, || world.path("n1/kubeconfig").exists());
    assert_has(&first.log(), &["uses 10.68.48.11/22 on priv0"]);
    first.stop();

    let cluster = Cluster::of(world, vec![node]);
    for (name, cidr) in [("one", "fd00:5::/64"), ("two", "fd00:6::/64")] {
        cluster
            .api
            .create(&object("AddressPool", name, json!({"cidr": cidr})));
    }
    eventually(true, || {
        cluster.sh(0, "nft list ruleset").contains("fd00:6::/64")
    });
    let wish = annotated("a", "n1", "cni.projectcalico.org/ipv6pools", "[\"two\"]");
    let addresses = cluster.pod_from(0, &wish, Value::Null).addresses;
    assert_eq!(
        [0, 1].map(|family| addresses[family].to_string()[..7].to_owned()),
        ["172.22.", "fd00:6:"]
    );
}

fn a_full_pool_of_many_blocks_is_named_and_its_last_address_found(world: &World) {
    let cluster = Cluster::start(world, 2, "--block-grace 1h");
    cluster.api.patch(
        "AddressPool",
        "default-ipv4",
        json!({"spec": {"disabled": true}}),
    );
    cluster.api.create(&object(
        "AddressPool",
        "small",
        json!({"cidr": "172.20.0.0/25", "blockSize": 31}),
    ));
    for node in 0..2 {
        eventually(true, || {
            cluster
                .sh(node, "nft list ruleset")
                .contains("172.20.0.0/25")
        });
    }
    let mut pods: Vec<_> = (0..126)
        .map(|number| cluster.pod(0, &format!("p{number}"), ""))
        .collect();
    let add = || cluster.cni(1, "ADD", &sandbox("late"));
    assert_has(&add().stdout, &["no address is free in pool small"]);
    assert_eq!(cluster.errors(1), ["pool-exhausted"]);
    pods.sort_by_key(Pod::ip);
    let last = pods.pop().unwrap();
    let freed = last.ip().to_string();
    cluster.remove(0, last);
    // Each try asks half of the blocks.
    assert!((0..30).any(|_| add().stdout.contains(&freed)));
}

fn flannels_pods_keep_their_addresses_and_their_route(world: &World) {
    let mut cluster = Cluster::start(world, 2, "--ipam node-cidr");
    let old = sandbox("old");
    world.shell(&old, "ip link set lo up").ok();
    let ipam = json!({
        "type": "host-local",
        "subnet": "10.244.1.0/24",
        "routes": [{"dst": "0.0.0.0/0"}],
        "dataDir": world.path("host-local"),
    });
    let config = json!({
        "cniVersion": "1.0.0",
        "name": "cbr0",
        "type": "bridge",
        "isGateway": true,
        "ipam": ipam,
    });
    let plugin = std::path::Path::new("/usr/lib/cni/bridge");
    let addresses = cni::addresses(&cni::call(
        plugin,
        &cluster.nodes[0],
        "ADD",
        &old,
        &config,
        &[],
    ));
    cluster.api.create(&objects::pod("old", "n1", ""));
    cluster
        .api
        .patch("Pod", "old", objects::running(&addresses));
    let old = Pod {
        server: Some(serve(&old, objects::POD_PORT)),
        host: old,
        addresses,
    };
    for (node, range) in [(0, "10.244.1.0/24"), (1, "10.244.2.0/24")] {
        cluster.api.patch(
            "Node",
            &cluster.nodes[node].name,
            json!({"spec": {"podCIDR": range}}),
        );
    }
    for node in 0..2 {
        cluster.restart(node);
    }
    let [near, far] = [cluster.pod(0, "near", ""), cluster.pod(1, "far", "")];
    assert_eq!(
        [old.ip(), near.ip()].map(|address| address.to_string()),
        ["10.244.1.2", "10.244.1.3"]
    );
    // The old pod takes the new one on its node for a neighbour, so those two cannot talk.
    assert_all_connected(&cluster, &[&old, &far]);
    assert_all_connected(&cluster, &[&near, &far]);
    // With no --pod-cidr, the nodes' ranges together are the pods' range.
    assert_has(
        &cluster.sh(0, "nft list table ip marline-pods"),
        &["10.244.0.0/22"],
    );
    assert_eq!(ask(&near, far.port()), Reply::From("far".into(), near.ip()));
}

fn an_agent_creates_no_pool_over_the_hosts_network(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let node = Node::new(world, 1, "");
    let line = "timeout 60 marline agent --register-node --kubeconfig n1/kubeconfig-peers \
                --pod-cidr fd68:48::/56";
    let refused = world.shell(&node, line).finished();
    assert_eq!(refused.code, 1);
    assert_has(
        &refused.stderr,
        &["fd68:48::/56", "fd68:48::/64", "--pod-cidr"],
    );
    assert_eq!(cluster.api.list("AddressPool", "").len(), 1);
    assert_eq!(
        world
            .shell(&node, "nft list ruleset; ip route show proto 109")
            .ok(),
        ""
    );
}
