//! Traffic between nodes, and its repair.

use marline_testbed::cluster::{Cluster, Node, Pod};
use marline_testbed::objects::{self, POD_PORT, cluster_port, object, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask, ask_udp, connect, count, echoes, serve};
use marline_testbed::{PUBLIC, Run, World, eventually, within};
use serde_json::json;

use crate::convergence::{await_sync, differences};
use crate::services::DUAL_STACK;

tests! {
    "" => [
        without_encapsulation_the_networks_routers_carry_the_pods,
        pod_traffic_may_use_the_public_link_where_that_is_its_way,
        every_path_works_under_any_reverse_path_filter,
        a_node_off_the_link_is_reached_by_tunnel,
        only_known_nodes_may_use_the_tunnel,
        routes_return_with_their_link,
        damage_is_repaired_though_its_notices_were_lost,
    ],
    "ping" => [the_mtu_comes_from_the_carrying_link],
    "ethtool conntrack" => [outer_packets_are_not_translated_and_offload_stays_off],
    "curl" => [
        whatever_is_removed_is_repaired_logged_and_counted,
        a_change_to_one_peer_does_not_read_all_routes,
    ],
}

fn pair(cluster: &Cluster) -> [Pod; 2] {
    let pods = [cluster.pod(0, "a", "app=a"), cluster.pod(1, "b", "app=b")];
    eventually("b", || ask(&pods[0], pods[1].port()).name());
    pods
}

fn every_path_works_under_any_reverse_path_filter(world: &World) {
    let mut cluster = Cluster::start(world, 2, DUAL_STACK);
    let ([a, b], _servers) = (
        pair(&cluster),
        [serve(&world.outside(), 80), serve(&cluster.nodes[1], 80)],
    );
    // The addresses are the node's own blocks', so that only the check at the veth can tell.
    let forgeries = [("ip", "169.254.1.1", 32), ("ip6", "fe80::1", 128)]
        .into_iter()
        .enumerate()
        .map(|(family, (word, gateway, length))| {
            let address = marline_model::net::nth(
                ipnet::IpNet::new_assert(a.addresses[family], length - 6).trunc(),
                60,
            )
            .unwrap();
            let (target, rule) = (
                b.addresses[family],
                format!("{word} saddr {address} udp dport 9"),
            );
            let line = format!(
                "ip addr add {address} dev eth0 nodad 2>&1; ip route add {target} via {gateway} \
                 dev eth0 onlink src {address}; echo > /dev/udp/{target}/9; ip route del \
                 {target}; ip addr del {address}/{length} dev eth0"
            );
            (
                line,
                count(world, &cluster.nodes[0], "prerouting", &rule),
                count(world, &b, "input", &rule),
            )
        });
    let forgeries: Vec<_> = forgeries.collect();
    for mode in ["auto", "vxlan"] {
        cluster.nodes[1].flags = format!("{DUAL_STACK} --encapsulation {mode}");
        cluster.restart(1);
        eventually(mode == "vxlan", || {
            cluster
                .sh(0, &format!("ip route get {}", b.ip()))
                .contains("marline-vxlan")
        });
        for filter in 0..3 {
            for node in 0..2 {
                cluster.sh(
                    node,
                    &format!(
                        "for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo {filter} > \
                         $file; done"
                    ),
                );
            }
            for (family, node) in [cluster.nodes[1].private, marline_testbed::PRIVATE.v6(12)]
                .into_iter()
                .enumerate()
            {
                eventually(Reply::From("b".into(), a.addresses[family]), || {
                    ask(&a, (b.addresses[family], POD_PORT).into())
                });
                eventually("b", || {
                    ask(&cluster.nodes[0], (b.addresses[family], POD_PORT).into()).name()
                });
                eventually(Reply::From("n2".into(), a.addresses[family]), || {
                    ask(&a, (node, 80).into())
                });
            }
            assert_eq!(ask(&a, (PUBLIC.v4(250), 80).into()).name(), "outside");
            for (line, ..) in forgeries.iter() {
                world.shell(&a, line).ok();
            }
        }
    }
    assert_eq!(ask(&a, b.port()).name(), "b");
    for (_, sent, arrived) in forgeries.iter() {
        assert_eq!((sent(), arrived()), (6, 0));
    }
}

fn without_encapsulation_the_networks_routers_carry_the_pods(world: &World) {
    let nodes = [0, 1].map(|index| Node::new(world, index, "--encapsulation none"));
    world
        .shell(
            &world.switch,
            "ip addr add 10.70.0.1/24 dev priv0; sysctl -q net.ipv4.ip_forward=1 \
             net.ipv4.conf.{all,priv0}.send_redirects=0",
        )
        .ok();
    world
        .shell(&nodes[0], "ip route replace default via 10.68.48.1")
        .ok();
    world
        .shell(
            &nodes[1],
            "ip addr flush dev priv0; ip addr add 10.70.0.12/24 dev priv0; ip route replace \
             default via 10.70.0.1",
        )
        .ok();
    let cluster = Cluster::of(world, nodes.into());
    let [a, b] = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    world
        .shell(
            &world.switch,
            &format!(
                "ip route add {} via 10.68.48.11; ip route add {} via 10.70.0.12",
                a.ip(),
                b.ip()
            ),
        )
        .ok();
    eventually(Reply::From("b".into(), a.ip()), || ask(&a, b.port()));
    assert!(!cluster.sh(0, "ip link").contains("marline-vxlan"));
    assert_has(&world.shell(&a, "ip link show eth0").ok(), &["mtu 1500"]);
}

fn a_node_off_the_link_is_reached_by_tunnel(world: &World) {
    let nodes = [0, 1, 2].map(|index| Node::new(world, index, DUAL_STACK));
    world
        .shell(
            &world.switch,
            "ip addr add 10.70.0.1/24 dev priv0; sysctl -q net.ipv4.ip_forward=1 \
             net.ipv4.conf.{all,priv0}.send_redirects=0",
        )
        .ok();
    world
        .shell(
            &nodes[2],
            "ip addr flush dev priv0; ip addr add 10.70.0.13/24 dev priv0; ip route add \
             10.68.48.0/22 via 10.70.0.1",
        )
        .ok();
    for node in nodes[..2].iter() {
        world
            .shell(node, "ip route add 10.70.0.0/24 via 10.68.48.1")
            .ok();
    }
    let cluster = Cluster::of(world, nodes.into());
    let pods = [0, 1, 2].map(|node| cluster.pod(node, &format!("p{node}"), ""));
    for (from, to, family) in pods.iter().flat_map(|from| {
        pods.iter()
            .flat_map(move |to| [(from, to, 0), (from, to, 1)])
    }) {
        eventually(Reply::From(to.name.clone(), from.addresses[family]), || {
            ask(from, (to.addresses[family], POD_PORT).into())
        });
    }
    assert_eq!(
        [1, 2].map(|peer| cluster
            .sh(0, &format!("ip route get {}", pods[peer].ip()))
            .contains("marline-vxlan")),
        [false, true]
    );
}

fn only_known_nodes_may_use_the_tunnel(world: &World) {
    let cluster = Cluster::start(world, 2, "--encapsulation vxlan");
    let [a, b] = pair(&cluster);
    let (arrived, mac) = (
        count(world, &b, "input", "udp dport 9"),
        cluster.sh(1, "ip -br link show marline-vxlan | awk '{print $3}'"),
    );
    let tunnel = format!(
        "ip link add vx up type vxlan id 28012 remote 10.68.48.12 dstport 4789; ip addr add \
         172.31.0.1/32 dev vx; ip route add {0} dev vx; ip neigh add {0} lladdr {mac} dev vx",
        b.ip()
    );
    let newcomer = world.host("n9", 19);
    let send = || {
        world
            .shell(&newcomer, &format!("echo > /dev/udp/{}/9", b.ip()))
            .ok()
    };
    world.shell(&newcomer, &tunnel).ok();
    let seen = count(
        world,
        &cluster.nodes[1],
        "input",
        "ip saddr 10.68.48.19 udp dport 4789 udp length < 70",
    );
    eventually(true, || (send(), seen() > 0).1);
    assert_eq!(arrived(), 0);
    let mut node = object("Node", "n9", json!({}));
    node["metadata"]["annotations"] = json!({"marline.dev/addresses": "10.68.48.19/22"});
    cluster.api.create(&node);
    cluster.sh(1, "sysctl -q net.ipv4.conf.{all,marline-vxlan}.rp_filter=0");
    eventually(true, || (send(), arrived() > 0).1);

    // The same node by the public link, and then a pod by way of its own node.
    cluster.sh(1, "sysctl -q net.ipv4.conf.pub0.rp_filter=0");
    let detour = "ip route add 10.68.48.12 via 203.0.113.12 src 10.68.48.19";
    world.shell(&newcomer, detour).ok();
    world.shell(&a, &tunnel).ok();
    let arrived = count(world, &b, "input", "udp dport 10");
    let relayed = format!("ip saddr {} udp dport 4789", a.ip());
    let relayed = count(world, &cluster.nodes[1], "prerouting", &relayed);
    for (sender, node, link) in [(&newcomer, 1, "pub0"), (&*a, 0, "mln*")] {
        let rule = format!("iifname \"{link}\" udp dport 4789 udp length < 70");
        let seen = count(world, &cluster.nodes[node], "prerouting", &rule);
        let line = format!("echo > /dev/udp/{}/10", b.ip());
        eventually(true, || (world.shell(sender, &line).ok(), seen() > 2).1);
    }
    assert_eq!((arrived(), relayed()), (0, 0));
}

fn routes_return_with_their_link(world: &World) {
    let nodes = ["", "", "--encapsulation vxlan"]
        .into_iter()
        .enumerate()
        .map(|(index, flags)| Node::new(world, index, flags));
    let cluster = Cluster::of(world, nodes.collect());
    let pods = [0, 1, 2].map(|node| cluster.pod(node, &format!("p{node}"), ""));
    await_sync(&cluster, 1);
    let before = cluster.kernel_state(1);
    let addresses = "ip addr replace 10.68.48.12/22 dev priv0; ip addr replace fd68:48::c/64 dev \
                     priv0; ip link set priv0 up";
    cluster.sh(
        1,
        &format!("ip link set priv0 down; sleep 0.3; ip link set priv0 up; {addresses}"),
    );
    eventually([""; 0], || differences(&before, &cluster.kernel_state(1)));
    let mac = cluster.sh(1, "ip -br link show priv0 | awk '{print $3}'");
    world
        .shell(
            &world.switch,
            &format!(
                "ip link del priv0-12; sleep 0.3; ip link add priv0-12 up master priv0 type veth \
                 peer priv0 address {mac} netns n2"
            ),
        )
        .ok();
    cluster.sh(1, addresses);
    eventually([""; 0], || differences(&before, &cluster.kernel_state(1)));
    for peer in [0, 2] {
        eventually(pods[peer].name.as_str(), || {
            ask(&pods[1], pods[peer].port()).name()
        });
    }
}

fn the_mtu_comes_from_the_carrying_link(world: &World) {
    let nodes = [0, 1].map(|index| Node::new(world, index, "--encapsulation vxlan"));
    for node in nodes.iter() {
        world
            .shell(
                node,
                "ip link set priv0 mtu 1450; nft 'add table ip t { chain c { type filter hook \
                     output priority 0; icmp type destination-unreachable drop; }; }'",
            )
            .ok();
    }
    let cluster = Cluster::of(world, nodes.into());
    let [a, b] = pair(&cluster);
    assert_has(
        &world
            .shell(
                &a,
                &format!("ip link show eth0; ping -c1 -W5 -M do -s 1372 {}", b.ip()),
            )
            .ok(),
        &["mtu 1400"],
    );
    assert!(echoes(&connect(&a, b.port()), 1 << 20));
}

fn outer_packets_are_not_translated_and_offload_stays_off(world: &World) {
    let cluster = Cluster::start(
        world,
        2,
        "--encapsulation vxlan --tunnel-checksum-offload false",
    );
    let (_pods, target) = (
        pair(&cluster),
        cluster_port(
            &cluster
                .api
                .create(&service("b", json!({"selector": {"app": "b"}}))),
        ),
    );
    await_sync(&cluster, 0);
    // The kernel's own multicast reports have a number where the mark is, and come at any time.
    let [outer, marked] = ["udp dport 4789", "meta l4proto { tcp, udp } meta mark != 0"]
        .map(|rule| count(world, &cluster.nodes[0], "postrouting", rule));
    assert_eq!(ask(&cluster.nodes[0], target).name(), "b");
    assert_ne!(outer(), 0);
    assert_eq!(marked(), 0);
    assert_eq!(
        cluster.sh(
            0,
            "conntrack -L -p udp --any-nat | grep -c 'port=4789 ' || :"
        ),
        "0"
    );
    cluster.sh(0, "ip link del marline-vxlan");
    eventually(true, || {
        cluster
            .on(0, "ethtool -k marline-vxlan")
            .finished()
            .stdout
            .contains("tx-checksumming: off")
    });
}

/// Commands that each remove or change something of marline's on a node with pod `a`.
fn damages(a: &Pod, target: std::net::SocketAddr) -> Vec<String> {
    vec![
        "nft flush ruleset".to_owned(),
        format!(
            "nft delete element ip marline endpoints '{{ {} . tcp . 80 . 0 }}' || nft flush map \
             ip marline endpoints",
            target.ip()
        ),
        "nft insert rule ip marline prerouting drop".to_owned(),
        "nft 'add table ip marline { flags dormant; }'".to_owned(),
        format!("ip route del {}", a.ip()),
        "ip route flush proto 109".to_owned(),
        "ip rule del priority 10900".to_owned(),
        "ip neigh show dev marline-vxlan nud permanent | while read -r to _; do ip neigh del $to \
         dev marline-vxlan; done"
            .to_owned(),
        "ip neigh show dev marline-vxlan | while read -r to _ mac _; do ip neigh replace $to \
         lladdr $mac dev marline-vxlan nud stale; done"
            .to_owned(),
        "bridge fdb show dev marline-vxlan | while read -r mac _; do bridge fdb del $mac dev \
         marline-vxlan; done"
            .to_owned(),
        "ip link set marline-vxlan address 02:00:00:00:00:01".to_owned(),
        "ip link del marline-vxlan".to_owned(),
        "sysctl -q net.ipv4.ip_forward=0".to_owned(),
    ]
}

fn whatever_is_removed_is_repaired_logged_and_counted(world: &World) {
    let cluster = Cluster::start(world, 2, "--encapsulation vxlan");
    let [a, b] = pair(&cluster);
    let _guarded = cluster.pod_from(
        0,
        &objects::pod("c", "n1", "app=c"),
        json!({"portMappings": [{"hostPort": 8000, "containerPort": POD_PORT}]}),
    );
    cluster.api.create(&object(
        "NetworkPolicy",
        "deny",
        json!({"podSelector": {"matchLabels": {"app": "a"}}}),
    ));
    let target = cluster_port(
        &cluster
            .api
            .create(&service("b", json!({"selector": {"app": "b"}}))),
    );
    await_sync(&cluster, 0);
    let state = || {
        [
            cluster.kernel_state(0),
            vec![cluster.sh(
                0,
                "ip -br link show marline-vxlan 2>&1 || :; cat /proc/sys/net/ipv4/ip_forward",
            )],
        ]
        .concat()
    };
    let before = state();
    let repairs = || world.metric(&cluster.nodes[0], "marline_repairs_total");
    for damage in damages(&a, target) {
        let counted = repairs();
        cluster.sh(0, &damage);
        within(10, (true, Vec::new()), || {
            (repairs() > counted, differences(&before, &state()))
        });
        eventually("b", || ask(&a, target).name());
    }
    assert_eq!(
        (
            ask(&world.outside(), (cluster.nodes[0].public, 8000).into()).name(),
            ask_udp(&b, a.port())
        ),
        ("c".to_owned(), Reply::Silence)
    );
    assert_has(
        &cluster.nodes[0].log(),
        &["repaired the rules", "repaired the routes"],
    );
}

fn a_change_to_one_peer_does_not_read_all_routes(world: &World) {
    let cluster = Cluster::start(world, 2, "--encapsulation vxlan");
    let _pods = pair(&cluster);
    let has_route = |address: &str| cluster.sh(0, "ip route show table 109").contains(address);
    let readings = || {
        await_sync(&cluster, 0);
        world.metric(&cluster.nodes[0], "marline_route_readings_total")
    };
    let before = readings();
    let mut far = object("Node", "far", json!({}));
    for address in ["172.16.0.1", "172.16.0.2"] {
        far["metadata"]["annotations"] = json!({"marline.dev/addresses": format!("{address}/24")});
        cluster.api.put(&far);
        eventually(true, || has_route(address));
    }
    cluster.api.delete("Node", "far");
    eventually(false, || has_route("172.16.0."));
    assert!(before > 0.0);
    assert_eq!(readings(), before);
}

fn damage_is_repaired_though_its_notices_were_lost(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let [a, b] = pair(&cluster);
    await_sync(&cluster, 0);
    let before = cluster.kernel_state(0);
    let doomed = cluster.pod(0, "doomed", "");
    let agent = cluster.nodes[0].daemon.as_ref().unwrap();
    let overrun = || cluster.sh(0, "awk 'NR > 1 && $9 > 0' /proc/net/netlink | wc -l") == "2";
    agent.signal(rustix::process::Signal::STOP);
    within(180, true, || {
        cluster.sh(
            0,
            "printf 'route add blackhole 172.30.0.%s\\n' {1..250} | sed 'p; s/ add / del /' | ip \
             -batch -",
        );
        cluster.sh(
            0,
            "(echo add table ip noise; printf 'add chain ip noise c%s\\n' {1..1000}; echo delete \
             table ip noise) | nft -f -",
        );
        overrun()
    });
    world.shell(&doomed, "ip link del eth0").ok();
    cluster.sh(
        0,
        &format!(
            "nft flush chain ip marline dispatch; ip route del {}",
            a.ip()
        ),
    );
    agent.signal(rustix::process::Signal::CONT);
    eventually([""; 0], || differences(&before, &cluster.kernel_state(0)));
    eventually(1, || crate::cni::leased(&cluster, 0));
    assert_eq!(ask(&a, b.port()).name(), "b");
}

fn pod_traffic_may_use_the_public_link_where_that_is_its_way(world: &World) {
    let flags = format!("{DUAL_STACK} --public-network pub0");
    let mut cluster = Cluster::start(world, 3, &flags);
    let [a, b, c] = [0, 1, 2].map(|node| cluster.pod(node, &format!("p{node}"), ""));
    let guarded = |cluster: &Cluster| {
        ["ip", "ip6"].map(|family| {
            cluster
                .sh(1, &format!("nft list table {family} marline-pods"))
                .contains("to-public")
        })
    };
    assert_eq!(guarded(&cluster), [true, true]);

    a_partner_network_sees_the_pods_address(&cluster, &a);

    // The cluster network's IPv6 is on the public link.
    for node in [1, 2] {
        cluster.nodes[node].flags =
            format!("{flags} --cluster-network 10.68.48.0/22,2001:db8:113::/64");
        cluster.restart(node);
    }
    eventually(true, || {
        cluster
            .sh(1, &format!("ip route get {}", c.addresses[1]))
            .contains("via 2001:db8:113::d")
    });
    eventually("p2", || ask(&b, (c.addresses[1], POD_PORT).into()).name());
    assert_eq!(guarded(&cluster), [true, false]);

    // A peer off the link that has no tunnel.
    let mut peer = object("Node", "n9", json!({}));
    peer["metadata"]["annotations"] =
        json!({"marline.dev/addresses": "10.70.0.9/24", "marline.dev/encapsulation": "none"});
    cluster.api.create(&peer);
    cluster.api.create(&object(
        "AddressBlock",
        "192-168-0-0-26",
        json!({"cidr": "192.168.0.0/26", "node": "n9"}),
    ));
    eventually([false, false], || guarded(&cluster));
    cluster.api.delete("Node", "n9");
    eventually([true, false], || guarded(&cluster));

    // The other way round: it is the public network's IPv6 that is on the cluster link.
    cluster.nodes[1].flags = format!("{DUAL_STACK} --public-network 203.0.113.0/24,fd68:48::/64");
    cluster.nodes[1].flags += " --cluster-network priv0";
    cluster.restart(1);
    assert_eq!(guarded(&cluster), [true, false]);

    // The public network's IPv6 has a link of its own.
    cluster.sh(
        1,
        "ip link add pub1 up type veth peer far; ip link set far up; ip addr add 2001:db8:6::c/64 \
         dev pub1 nodad",
    );
    cluster.nodes[1].flags = (cluster.nodes[1].flags).replace("fd68:48::/64", "2001:db8:6::/64");
    cluster.restart(1);
    assert_has(
        &cluster.sh(1, "nft list table ip6 marline-pods"),
        &[
            "oifname \"pub1\" ip6 daddr",
            "iifname \"pub1\" ip6 daddr fd68:48::c",
        ],
    );
}

/// A disabled pool stands for a network that is to see pods' own addresses.
fn a_partner_network_sees_the_pods_address(cluster: &Cluster, a: &Pod) {
    let world = cluster.world;
    let partner = json!({"cidr": "172.30.0.0/24", "disabled": true});
    cluster
        .api
        .create(&object("AddressPool", "partner", partner));
    let routes = format!(
        "ip addr add 172.30.0.1/32 dev pub0; ip route add {} via 203.0.113.11",
        a.ip()
    );
    world.shell(&world.switch, &routes).ok();
    let _server = serve(&world.switch, 80);
    eventually(Reply::From("switch".into(), a.ip()), || {
        ask(a, ([172, 30, 0, 1], 80).into())
    });
}
