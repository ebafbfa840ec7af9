//! What happens when a host's addresses change.

use marline_testbed::cluster::{Cluster, Node};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Load, ask};
use marline_testbed::{Run, World, eventually};
use serde_json::json;

use crate::node_address::published;

tests! {
    "" => [
        a_renumbered_node_is_followed_without_a_restart,
        up_follows_its_own_address,
        a_configured_address_outlasts_a_renumbering,
        two_nodes_can_swap_addresses,
        neither_a_second_ipv6_address_nor_a_lost_default_route_moves_a_node,
        a_second_ipv6_address_becomes_no_external_ip,
    ],
}

fn a_renumbered_node_is_followed_without_a_restart(world: &World) {
    let nodes = [0, 1].map(|index| {
        Node::new(
            world,
            index,
            "--pod-cidr 192.168.0.0/16,fd00:1::/56 --cluster-network six0",
        )
    });
    world
        .shell(
            &nodes[0],
            "ip link add six0 up type veth peer six0 netns n2; ip addr add 2001:db8:1::1/64 dev \
             six0; ip route add 2001:db8:2::/64 dev six0",
        )
        .ok();
    world
        .shell(
            &nodes[1],
            "ip link set six0 up; ip addr add 2001:db8:1::2/64 dev six0",
        )
        .ok();
    let cluster = Cluster::of(world, nodes.into());
    let pods = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    let reached = || {
        pods[1]
            .addresses
            .iter()
            .map(|address| ask(&pods[0], (*address, 8080).into()).name())
            .collect::<Vec<_>>()
    };
    eventually(vec!["b"; 2], reached);
    cluster.sh(
        1,
        "ip addr add 2001:db8:2::2/64 dev six0; ip addr del 2001:db8:1::2/64 dev six0; ip route \
         add 2001:db8:1::/64 dev six0 metric 5",
    );
    eventually("2001:db8:2::2/64", || published(&cluster, "n2"));
    eventually(true, || {
        cluster
            .sh(0, "bridge fdb show")
            .contains("dst 2001:db8:2::2")
    });
    eventually(vec!["b"; 2], reached);
}

fn up_follows_its_own_address(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = cluster.pod(0, "a", "");
    cluster.sh(
        0,
        "ip addr del 10.68.48.11/22 dev priv0; ip addr add 10.68.49.11/22 dev priv0",
    );
    eventually(json!("10.68.49.11"), || {
        cluster.api.get("Endpoints", "kubernetes")["subsets"][0]["addresses"][0]["ip"].take()
    });
    eventually(true, || {
        pod.namespace
            .run(|| {
                std::net::TcpStream::connect_timeout(
                    &([10, 96, 0, 1], 443).into(),
                    std::time::Duration::from_secs(1),
                )
                .is_ok()
            })
            .unwrap()
    });
    eventually(json!("10.68.49.11"), || {
        cluster.api.get("Node", "n1")["status"]["addresses"][0]["address"].take()
    });
}

fn a_configured_address_outlasts_a_renumbering(world: &World) {
    let flags = "--pod-cidr fd00:1::/56 --encapsulation vxlan --cluster-network fd68:48::/64";
    let nodes = [0, 1].map(|index| Node::new(world, index, flags));
    world
        .shell(&nodes[1], "ip addr add 2001:db8:1::2/64 dev priv0")
        .ok();
    let cluster = Cluster::of(world, nodes.into());
    let pods = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    eventually("b", || ask(&pods[0], pods[1].port()).name());
    let load = Load::start(&pods[0], pods[1].port(), 100);
    cluster.sh(
        1,
        "ip addr add 2001:db8:2::2/64 dev priv0; ip addr del 2001:db8:1::2/64 dev priv0",
    );
    load.go_on(100);
    load.assert_none_lost();
    assert!(published(&cluster, "n2").starts_with("fd68:48::c/64"));
}

fn two_nodes_can_swap_addresses(world: &World) {
    let mut cluster = Cluster::start(world, 3, "");
    let renumber = |cluster: &Cluster, node: usize, old: u8, new: u8| {
        let line = format!(
            "ip addr del 10.68.48.{old}/22 dev priv0; ip addr add 10.68.48.{new}/22 dev priv0"
        );
        cluster.sh(node, &line);
        cluster.sh(0, "ip neigh flush dev priv0");
    };
    let both = |cluster: &Cluster| {
        ["n2", "n3"].map(|node| {
            published(cluster, node)
                .split('/')
                .next()
                .unwrap()
                .to_owned()
        })
    };
    eventually(["10.68.48.12", "10.68.48.13"], || both(&cluster));

    // Both are off, as when a DHCP server has dealt anew after a power cut.
    for node in 1..3 {
        cluster.kill(node);
    }
    renumber(&cluster, 1, 12, 13);
    renumber(&cluster, 2, 13, 12);
    cluster
        .on(
            1,
            "marline agent --register-node --kubeconfig n1/kubeconfig-peers",
        )
        .fails_with(&["node n3 already has the address 10.68.48.13"]);
    cluster.restart(2);
    eventually(["", "10.68.48.12"], || both(&cluster));
    cluster.restart(1);
    eventually(["10.68.48.13", "10.68.48.12"], || both(&cluster));

    // Both run, and swap on a link that does not carry their watches.
    for (node, last) in [(1, 12), (2, 13)] {
        cluster.nodes[node].flags = "--cluster-network 203.0.113.0/24".to_owned();
        cluster.restart(node);
        eventually(format!("203.0.113.{last}"), || {
            both(&cluster)[node - 1].clone()
        });
    }
    for (node, last) in [(1, 13), (2, 12)] {
        cluster.sh(
            node,
            &format!("ip -4 addr flush dev pub0; ip addr add 203.0.113.{last}/24 dev pub0"),
        );
    }
    eventually(["203.0.113.13", "203.0.113.12"], || both(&cluster));
}

fn neither_a_second_ipv6_address_nor_a_lost_default_route_moves_a_node(world: &World) {
    let mut cluster = Cluster::start(world, 2, "");
    // As beside a kubelet, which reports the default route's address.
    cluster.kill(1);
    let reported = json!([{"type": "InternalIP", "address": cluster.nodes[1].public}]);
    cluster
        .api
        .patch("Node", "n2", json!({"status": {"addresses": reported}}));
    let before = published(&cluster, "n2");
    assert_eq!(before, "10.68.48.12/22,fd68:48::c/64");
    let line =
        "exec marline agent --kubeconfig n1/kubeconfig-peers --cni-bin-dir cni --cni-conf-dir cni";
    let start = |log| {
        let agent = world.start(log, world.shell(&cluster.nodes[1], line));
        eventually(true, || agent.log().contains("is ready"));
        agent
    };
    let uses =
        |agent: &marline_testbed::Daemon| agent.log().matches("cluster traffic uses").count();
    let agent = start("first");
    // The overlap shows that the agent has looked at the host again.
    cluster.sh(
        1,
        "ip addr add fd68:48::100/64 dev priv0; ip route del default; ip route add 10.96.7.0/24 \
         dev pub0",
    );
    eventually(vec!["ranges-overlap"], || cluster.errors(1));
    assert_eq!(
        (uses(&agent), published(&cluster, "n2")),
        (1, before.clone())
    );
    drop(agent);
    cluster.sh(
        1,
        "ip route del 10.96.7.0/24; ip route add default via 203.0.113.1",
    );
    let _agent = start("second");
    assert_has(&cluster.sh(1, "marline explain node"), &["floating"]);
    assert_eq!(published(&cluster, "n2"), before);
}

fn a_second_ipv6_address_becomes_no_external_ip(world: &World) {
    let flags = ["", "", "--public-network pub0"];
    let nodes = (0..3).map(|index| Node::new(world, index, flags[index]));
    let mut cluster = Cluster::of(world, nodes.collect());
    for (node, name) in [(1, "n2"), (2, "n3")] {
        // The agent writes the annotation again, and with it any addresses that it thinks wrong.
        let addresses = |cluster: &Cluster| {
            let erased = json!({"metadata": {"annotations": {"marline.dev/addresses": null}}});
            cluster.api.patch("Node", name, erased);
            eventually(false, || published(cluster, name).is_empty());
            cluster.api.get("Node", name)["status"]["addresses"].to_string()
        };
        let before = addresses(&cluster);
        assert_has(&before, &[&format!("2001:db8:113::{:x}", 11 + node)]);

        // The overlap shows that the agent has looked at the host again.
        cluster.sh(
            node,
            &format!(
                "ip addr add 2001:db8:113::10{node}/64 dev pub0 nodad; ip route add 10.96.7.0/24 \
                 dev pub0"
            ),
        );
        eventually(vec!["ranges-overlap"], || cluster.errors(node));
        assert_eq!(addresses(&cluster), before);
        cluster.sh(node, "ip route del 10.96.7.0/24");
        cluster.restart(node);
        assert_eq!(addresses(&cluster), before);
    }
}
