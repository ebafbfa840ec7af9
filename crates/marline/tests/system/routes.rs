//! Packets go only where they are routed on purpose, and a bad object costs only its own routes.

use std::net::{IpAddr, SocketAddr};

use marline_model::ipam::pool::block_name;
use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::objects::object;
use marline_testbed::traffic::{Reply, ask, connect, count, serve, udp_socket};
use marline_testbed::{PUBLIC, Run, World, eventually};
use serde_json::{Value, json};

use crate::convergence::await_sync;
use crate::services::DUAL_STACK;

tests! {
    "" => [
        a_pod_address_that_no_node_has_is_not_sent_to_the_router,
        the_site_may_use_the_default_range_too,
        another_nodes_block_for_a_pods_address_is_refused,
        a_node_with_the_address_of_a_pod_or_a_peer_takes_no_route,
    ],
    "conntrack" => [a_late_fin_does_not_leave_with_the_pods_address],
    "curl" => [only_the_route_that_the_kernel_refuses_is_retried],
}

fn node_at(name: &str, address: &str) -> Value {
    let mut node = object("Node", name, json!({}));
    node["metadata"]["annotations"] = json!({"marline.dev/addresses": address});
    node
}

fn block(range: &str, node: &str) -> Value {
    let name = block_name(range.parse().unwrap());
    object("AddressBlock", &name, json!({"cidr": range, "node": node}))
}

fn a_late_fin_does_not_leave_with_the_pods_address(world: &World) {
    let cluster = Cluster::start(world, 1, DUAL_STACK);
    let (pod, outside) = (cluster.pod(0, "a", ""), world.outside());
    let _server = serve(&outside, 80);
    for (family, word, server) in [(0, "ip", PUBLIC.v4(250)), (1, "ip6", PUBLIC.v6(250))] {
        let from_pod = format!("{word} saddr {}", pod.addresses[family]);
        let fins = format!("{from_pod} tcp flags & fin == fin");
        let sent = count(world, &cluster.nodes[0], "forward", &fins);
        let leaked = count(world, &outside, "prerouting", &from_pod);
        let stream = connect(&pod, (server, 80).into());
        cluster.sh(0, "conntrack -F");
        drop(stream);
        eventually(true, || sent() > 1 || leaked() > 0);
        assert_eq!(leaked(), 0);
    }
}

fn a_pod_address_that_no_node_has_is_not_sent_to_the_router(world: &World) {
    let cluster = Cluster::start(world, 1, &DUAL_STACK.replace("192.168.", "10.244."));
    let (node, pod) = (&cluster.nodes[0], cluster.pod(0, "a", ""));
    for (word, address) in [("ip", "10.244.200.9"), ("ip6", "fd00:1:0:ff::9")] {
        let target = SocketAddr::new(address.parse().unwrap(), 9);
        let rule = format!("{word} daddr {address}");
        let sent = count(world, node, "postrouting", &rule);
        let leaked = count(world, &world.switch, "prerouting", &rule);
        let send = || {
            for from in [&pod.host, &node.host] {
                // The node's own socket is told of the drop.
                let _ = udp_socket(from, target).send(b"?");
            }
        };
        // The router's MAC is known after this, so no packet waits for it.
        let router = if target.is_ipv4() {
            PUBLIC.v4(1)
        } else {
            PUBLIC.v6(1)
        };
        eventually(Reply::Refused, || ask(&pod, (router, 9).into()));
        send();
        eventually(2, &sent);
        assert_eq!(leaked(), 0);
        let explained = cluster
            .on(0, &format!("marline explain {target} -o json"))
            .finished();
        assert_eq!(explained.json()["findings"][0]["code"], "unrouted-address");
        cluster.sh(0, &format!("ip route add {address} via {router}"));
        eventually(true, || (send(), leaked() >= 2).1);
    }
}

fn the_site_may_use_the_default_range_too(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (node, pod) = (&cluster.nodes[0], cluster.pod(0, "a", ""));
    let client = "ip addr add 192.168.201.9 dev lo; ip route add 203.0.113.11 dev pub0 src \
                  192.168.201.9";
    world.shell(&world.switch, client).ok();
    let _ssh = serve(node, 22);
    assert_eq!(
        ask(&world.switch, (node.public, 22).into()),
        Reply::From("n1".into(), IpAddr::from([192, 168, 201, 9]))
    );
    let _file_server = serve(&world.switch, 2049);
    let target = "192.168.201.9:2049".parse().unwrap();
    assert_eq!(ask(node, target).name(), "switch");
    let leaked = count(
        world,
        &world.switch,
        "prerouting",
        "tcp dport 2049 tcp flags syn",
    );
    assert_eq!((ask(&pod, target), leaked()), (Reply::Silence, 0));
}

fn only_the_route_that_the_kernel_refuses_is_retried(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let readings = || world.metric(&cluster.nodes[0], "marline_route_readings_total");
    let has_route = |range: &str| cluster.sh(0, "ip route").contains(range);
    // The kernel finds no way to this gateway, and the agent ignores routes of this type.
    cluster.sh(0, "ip route add unreachable 10.68.48.99 scope link");
    await_sync(&cluster, 0);
    let before = readings();
    cluster.api.create(&node_at("bad", "10.68.48.99/22"));
    cluster.api.create(&block("192.168.99.0/26", "bad"));
    eventually(vec!["rules-missing"], || cluster.errors(0));
    cluster.api.create(&node_at("good", "10.68.48.98/22"));
    for third in 100..105 {
        let range = format!("192.168.{third}.0/26");
        cluster.api.create(&block(&range, "good"));
        eventually(true, || has_route(&range));
    }
    assert_eq!(cluster.errors(0), ["rules-missing"]);
    cluster.sh(0, "ip route del unreachable 10.68.48.99 scope link");
    eventually(true, || has_route("192.168.99.0/26"));
    eventually([""; 0], || cluster.errors(0));
    assert_eq!(readings(), before);
}

/// Once every agent has caught up.
#[track_caller]
fn assert_all_reach(cluster: &Cluster, pods: &[&Pod]) {
    for node in 0..cluster.nodes.len() {
        await_sync(cluster, node);
    }
    crate::pools::assert_all_connected(cluster, pods);
}

fn another_nodes_block_for_a_pods_address_is_refused(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let [a, b] = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    cluster.api.create(&node_at("n9", "10.68.48.19/22"));
    for loan in [Value::Null, json!("Granted")] {
        let mut wrong = block(&format!("{}/32", a.ip()), "n9");
        wrong["spec"]["loan"] = loan;
        let stored = cluster.api.create(&wrong)["metadata"].take();
        assert_all_reach(&cluster, &[&a, &b]);
        let explained = cluster.sh(1, &format!("marline explain {}", a.ip()));
        assert!(!explained.contains("n9"), "{explained}");
        eventually(true, || {
            cluster.api.list("Event", "default").iter().any(|event| {
                event["reason"] == "BlockRefused" && event["involvedObject"]["uid"] == stored["uid"]
            })
        });
        cluster
            .api
            .delete("AddressBlock", stored["name"].as_str().unwrap());
        assert_all_reach(&cluster, &[&a, &b]);
    }
}

fn a_node_with_the_address_of_a_pod_or_a_peer_takes_no_route(world: &World) {
    let cluster = Cluster::start(world, 2, "--encapsulation vxlan");
    let [a, b] = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    assert_all_reach(&cluster, &[&a, &b]);
    let before = cluster.kernel_state(0);
    for address in [a.ip(), cluster.nodes[1].private] {
        cluster.api.create(&node_at("n9", &format!("{address}/22")));
        assert_all_reach(&cluster, &[&a, &b]);
        cluster.api.delete("Node", "n9");
        eventually([""; 0], || {
            crate::convergence::differences(&before, &cluster.kernel_state(0))
        });
    }
}
