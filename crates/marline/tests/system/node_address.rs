//! Which address a node uses.

use marline_testbed::cluster::{Cluster, Node};
use marline_testbed::objects::{cluster_port, node_port, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Load, Reply, ask, count};
use marline_testbed::{PRIVATE, Run, World, eventually};
use serde_json::json;

tests! {
    "" => [
        node_ip_prints_one_address_or_lists_the_candidates,
        the_route_to_the_api_wins_and_a_taken_address_is_refused,
        a_floating_address_is_never_the_nodes,
        a_node_needs_no_default_route,
        cluster_traffic_stays_off_the_public_link,
        the_apis_name_is_looked_up_once_it_can_be,
        an_address_on_loopback_takes_a_real_links_mtu_and_no_tunnel,
        ports_answer_on_every_address_of_a_named_public_link,
        up_waits_for_a_new_ipv6_address_to_be_usable,
    ],
}

pub fn published(cluster: &Cluster, node: &str) -> String {
    cluster.api.get("Node", node)["metadata"]["annotations"]["marline.dev/addresses"]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

fn node_ip_prints_one_address_or_lists_the_candidates(world: &World) {
    let host = world.host("n1", 11);
    world
        .shell(
            &host,
            "for link in eth2 docker0; do ip link add $link up type bridge; done; ip addr add \
             253.255.0.35/24 dev eth2; ip addr add 172.17.0.1/16 dev docker0",
        )
        .ok();
    for (line, expected) in [
        ("marline node-ip", "203.0.113.11"),
        (
            "marline node-ip --api-server https://10.68.48.10:6443",
            "10.68.48.11",
        ),
        (
            "marline node-ip --cluster-network 253.255.0.0/16 --why",
            "253.255.0.35",
        ),
        (
            "marline node-ip --cluster-network can-reach=253.255.0.1",
            "253.255.0.35",
        ),
        (
            "IP_AUTODETECTION_METHOD='interface=eth.*' marline node-ip",
            "253.255.0.35",
        ),
    ] {
        assert_eq!(world.shell(&host, line).ok(), expected, "{line}");
    }
    assert_has(
        &world
            .shell(&host, "marline node-ip --why")
            .finished()
            .stderr,
        &[
            "chosen: it is on the default route",
            "172.17.0.1/16",
            "containers",
        ],
    );
    let failed = world
        .shell(&host, "marline node-ip --cluster-network 192.168.0.0/16")
        .finished();
    assert!(
        failed.code == 1 && failed.stdout.is_empty() && failed.stderr.contains("253.255.0.35/24"),
        "{failed:?}"
    );
}

fn the_route_to_the_api_wins_and_a_taken_address_is_refused(world: &World) {
    let nodes = [0, 1, 2].map(|index| Node::new(world, index, ""));
    for node in &nodes {
        world
            .shell(
                node,
                "ip link add nat0 up type bridge; ip addr add 10.0.2.15/24 dev nat0; ip route \
                 replace default via 10.0.2.2",
            )
            .ok();
    }
    let mut cluster = Cluster::of(world, nodes.into());
    assert!(published(&cluster, "n2").starts_with("10.68.48.12/22"));
    assert_has(
        &cluster.nodes[1].log(),
        &["on priv0: it is on the route to the API server"],
    );
    cluster.nodes[1].flags = "--cluster-network nat0".to_owned();
    cluster.restart(1);
    eventually("10.0.2.15/24", || published(&cluster, "n2"));
    cluster.kill(2);
    cluster
        .on(2, "marline agent --register-node --cluster-network nat0")
        .fails_with(&["node n2 already has the address 10.0.2.15"]);
}

fn a_floating_address_is_never_the_nodes(world: &World) {
    let nodes = [0, 1].map(|index| {
        Node::new(
            world,
            index,
            "--encapsulation vxlan --cluster-network 10.68.48.0/22",
        )
    });
    world
        .shell(
            &nodes[1],
            "ip addr del 10.68.48.12/22 dev priv0; ip addr add 10.68.48.100/32 dev priv0; ip addr \
             add 10.68.48.12/22 dev priv0",
        )
        .ok();
    let cluster = Cluster::of(world, nodes.into());
    let pods = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    cluster.sh(1, "ip link set priv0 down; ip link set priv0 up");
    eventually(true, || {
        published(&cluster, "n2") == "10.68.48.12/22" && cluster.errors(1).is_empty()
    });
    for node in 0..2 {
        crate::convergence::await_sync(&cluster, node);
    }
    eventually("b", || ask(&pods[0], pods[1].port()).name());
    let load = Load::start(&pods[0], pods[1].port(), 100);
    cluster.sh(1, "ip addr del 10.68.48.100/32 dev priv0");
    cluster.sh(0, "ip addr add 10.68.48.100/32 dev priv0");
    load.go_on(50);
    load.assert_none_lost();
    assert!(published(&cluster, "n1").starts_with("10.68.48.11/22"));
}

fn a_node_needs_no_default_route(world: &World) {
    let host = world.host_on("solo", 11, &[&PRIVATE]);
    let _up = world.start(
        "up",
        world.shell(
            &host,
            &format!(
                "exec marline up -f {}",
                world.write(
                    "web.json",
                    service(
                        "web",
                        json!({"clusterIP": "10.96.0.50", "selector": {"app": "web"}})
                    )
                    .to_string()
                )
            ),
        ),
    );
    eventually(true, || world.path("solo/kubeconfig").exists());
    let _pod = world.start(
        "pod",
        world.shell(
            &host,
            &format!(
                "exec marline run web -l app=web --port 8080 -- {}",
                crate::pod_server::server(8080)
            ),
        ),
    );
    eventually("web", || ask(&host, ([10, 96, 0, 50], 80).into()).name());
    assert_has(
        &world
            .shell(
                &host,
                "marline run client -- bash -c 'head -1 < /dev/tcp/web/80'",
            )
            .ok(),
        &["web 192.168."],
    );
}

fn cluster_traffic_stays_off_the_public_link(world: &World) {
    let cluster = Cluster::start(world, 2, "--public-network pub0 --encapsulation vxlan");
    let (client, _server, outside) = (
        cluster.pod(0, "client", ""),
        cluster.pod(1, "web", "app=web"),
        world.outside(),
    );
    let stray = [0, 1].map(|node| {
        count(
            world,
            &cluster.nodes[node],
            "prerouting",
            "iifname pub0 ip saddr != 203.0.113.250",
        )
    });
    let stored = cluster.api.create(&service(
        "web",
        json!({"type": "NodePort", "selector": {"app": "web"}}),
    ));
    let [private, public] = [cluster.nodes[0].private, cluster.nodes[0].public]
        .map(|address| node_port(&stored, address));
    for (from, target) in [
        (&client.host, cluster_port(&stored)),
        (&client.host, private),
        (&cluster.nodes[1].host, private),
        (&outside, public),
    ] {
        eventually("web", || ask(from, target).name());
    }
    world
        .shell(&outside, "ip route add 10.68.48.11 via 203.0.113.11")
        .ok();
    assert_ne!(ask(&outside, private).name(), "web");
    assert_eq!(stray.each_ref().map(|count| count()), [0, 0]);

    // No node has this address's block.
    let leaked = count(world, &world.switch, "prerouting", "ip daddr 192.168.200.9");
    let passed = count(
        world,
        &cluster.nodes[0],
        "forward",
        "oifname pub0 ip daddr 192.168.200.9",
    );
    assert_eq!(
        ask(&client, ([192, 168, 200, 9], 80).into()),
        Reply::Silence
    );
    assert_eq!((passed() > 0, leaked()), (true, 0));
    // A client outside may have such an address all the same.
    world
        .shell(
            &outside,
            "ip addr add 192.168.201.9 dev pub0; ip route add 203.0.113.12 dev pub0 src \
             192.168.201.9",
        )
        .ok();
    cluster.sh(1, "ip route replace default via 203.0.113.250");
    let target = node_port(&stored, cluster.nodes[1].public);
    eventually("web", || ask(&outside, target).name());
}

fn the_apis_name_is_looked_up_once_it_can_be(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (node, hosts) = (world.host("n2", 12), world.write("hosts", ""));
    let by_name = "sed 's|server: .*|server: https://kubernetes:6443|' n1/kubeconfig-peers > named";
    let agent = format!(
        "mount --bind {hosts} /etc/hosts; mount --bind /dev/null /etc/resolv.conf; exec marline \
         agent --register-node --kubeconfig named"
    );
    let line = format!("{by_name}; exec unshare --mount sh -ec '{agent}'");
    let agent = world.start("n2", world.shell(&node, &line));
    eventually(true, || agent.log().contains("cannot reach the API"));
    world.write("hosts", "10.68.48.11 kubernetes\n");
    eventually(true, || {
        published(&cluster, "n2").starts_with("10.68.48.12/22")
    });
}

fn an_address_on_loopback_takes_a_real_links_mtu_and_no_tunnel(world: &World) {
    let nodes = [
        Node::new(world, 0, ""),
        Node::new(world, 1, "--cluster-network 172.31.0.2"),
    ];
    world
        .shell(
            &nodes[1],
            "ip addr add 172.31.0.2 dev lo; ip link set priv0 mtu 1400",
        )
        .ok();
    let cluster = Cluster::of(world, nodes.into());
    let (_peer, pod) = (cluster.pod(0, "a", ""), cluster.pod(1, "b", ""));
    assert_has(&world.shell(&pod, "ip link show eth0").ok(), &["mtu 1350"]);
    eventually(true, || {
        cluster
            .status(1)
            .to_string()
            .contains("the tunnel needs the address of a link")
    });
}

fn ports_answer_on_every_address_of_a_named_public_link(world: &World) {
    let mut cluster = Cluster::start(world, 1, "--public-network pub0");
    let (_pod, outside) = (cluster.pod(0, "web", "app=web"), world.outside());
    let spec = json!({"type": "NodePort", "selector": {"app": "web"}});
    let stored = cluster.api.create(&service("web", spec));
    cluster.sh(
        0,
        "ip addr add 198.51.100.7 dev pub0; ip addr add 203.0.113.77/24 dev pub0 preferred_lft 0",
    );
    world
        .shell(&outside, "ip route add 198.51.100.7 via 203.0.113.11")
        .ok();
    let answerers = || {
        [[198, 51, 100, 7], [203, 0, 113, 77]]
            .map(|address| ask(&outside, node_port(&stored, address.into())).name())
    };
    eventually(["web", "web"], answerers);
    cluster.nodes[0].flags = "--public-network 203.0.113.0/24".to_owned();
    cluster.restart(0);
    eventually(["Refused", "web"], answerers);
}

fn up_waits_for_a_new_ipv6_address_to_be_usable(world: &World) {
    let host = world.host_on("solo", 11, &[&PRIVATE]);
    world
        .shell(
            &host,
            "ip -4 addr flush dev priv0; sysctl -q net.ipv6.conf.priv0.accept_dad=1",
        )
        .ok();
    let line = "exec marline up --pod-cidr fd00:1::/56 --service-cidr fd00:2::/108";
    let _up = world.start("up", world.shell(&host, line));
    eventually(true, || world.path("solo/kubeconfig").exists());
    world
        .shell(
            &host,
            "ip addr del fd68:48::b/64 dev priv0; ip addr add fd68:48::77/64 dev priv0",
        )
        .ok();
    eventually(true, || {
        world
            .shell(&host, "ss -ltn")
            .ok()
            .contains("[fd68:48::77]:6443")
    });
}
