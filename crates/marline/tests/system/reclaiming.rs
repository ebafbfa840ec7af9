//! When addresses and blocks go back, and when they must not.

use std::collections::HashSet;
use std::time::Duration;

use marline_model::ipam::pool::block_name;
use marline_testbed::cluster::{Cluster, Node};
use marline_testbed::cni::{addresses, sandbox};
use marline_testbed::objects::{self, cluster_port, object, service};
use marline_testbed::traffic::{ask_udp, connect_here, count};
use marline_testbed::{Run, World, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cni::leased;
use crate::pools::{assert_all_connected, blocks_of};

tests! {
    "" => [
        a_reboot_frees_every_lease_and_a_restart_none,
        a_recreated_node_keeps_its_addresses,
        a_late_collector_spares_a_recreated_node,
        a_deleted_nodes_blocks_are_collected,
        an_empty_block_is_given_back,
        a_pod_that_outlives_its_block_gets_it_back_or_is_reported,
    ],
    "conntrack" => [
        a_reused_address_inherits_no_connections,
        an_unanswered_connection_never_reaches_the_next_owner,
    ],
}

fn a_reboot_frees_every_lease_and_a_restart_none(world: &World) {
    let mut cluster = Cluster::start(world, 1, "--pod-cidr 10.244.0.0/28");
    for round in 0..5 {
        let pods: Vec<_> = (0..8)
            .map(|number| sandbox(&format!("r{round}p{number}")))
            .collect();
        for pod in pods.iter() {
            addresses(&cluster.cni(0, "ADD", pod));
        }
        cluster.restart(0);
        assert_eq!(leased(&cluster, 0), 8);
        cluster.kill(0);
        drop(pods);
        eventually("0", || cluster.sh(0, "ip -o link | grep -c mln || :"));
        cluster.restart(0);
    }
}

fn a_recreated_node_keeps_its_addresses(world: &World) {
    let mut cluster = Cluster::start(
        world,
        2,
        "--pod-cidr 10.244.0.0/25,fd00:1::/120 --block-grace 3s",
    );
    let first = cluster.pod(1, "first", "");
    cluster
        .api
        .patch("Pod", "first", objects::running(&first.addresses[..1]));
    cluster.kill(1);
    cluster.api.delete("Node", "n2");
    cluster.restart(1);
    let uid = cluster.api.get("Node", "n2")["metadata"]["uid"].take();
    eventually(true, || {
        blocks_of(&cluster, "n2")
            .iter()
            .all(|block| block["nodeUID"] == uid)
    });
    let rest: Vec<_> = (0..100)
        .map(|number| cluster.pod(number % 2, &format!("p{number}"), ""))
        .collect();
    let all: HashSet<_> = rest
        .iter()
        .chain([&first])
        .flat_map(|pod| &pod.addresses)
        .collect();
    assert_eq!(all.len(), 202);
    assert_all_connected(&cluster, &[&first, &rest[0]]);
}

fn a_deleted_nodes_blocks_are_collected(world: &World) {
    let mut cluster = Cluster::start(world, 2, "--pod-cidr 10.244.0.0/24 --block-grace 200ms");
    let _stays = cluster.pod(1, "stays", "");
    cluster.kill(1);
    for round in 0..20 {
        let name = format!("n{}", round + 3);
        cluster.nodes.push(Node::new(world, round + 2, ""));
        cluster.restart(round + 2);
        let pod = cluster.pod(round + 2, &name, "");
        assert_eq!(blocks_of(&cluster, &name)[0]["loan"], Value::Null);
        cluster.kill(round + 2);
        drop(pod);
        cluster.api.delete("Node", &name);
        if round % 5 == 0 {
            cluster.restart(0);
        }
        eventually(0, || blocks_of(&cluster, &name).len());
    }
    assert_eq!(
        (
            blocks_of(&cluster, "n2").len(),
            cluster.sh(0, "ip route | grep -c '^10.244.* via'")
        ),
        (1, "1".to_owned())
    );
}

fn an_empty_block_is_given_back(world: &World) {
    let cluster = Cluster::start(world, 1, "--block-grace 200ms");
    let mut pods: Vec<_> = (0..65)
        .map(|number| cluster.pod(0, &format!("p{number}"), ""))
        .collect();
    assert_eq!(blocks_of(&cluster, "n1").len(), 2);
    cluster.remove(0, pods.pop().unwrap());
    eventually(1, || blocks_of(&cluster, "n1").len());
    assert_all_connected(&cluster, &[&pods[0], &pods[63]]);
}

fn a_reused_address_inherits_no_connections(world: &World) {
    let mut cluster = Cluster::start(world, 1, "--pod-cidr 10.244.0.0/29");
    let mut pods: Vec<_> = (0..5)
        .map(|number| cluster.pod(0, &format!("p{number}"), ""))
        .collect();
    let gone = pods.remove(1);
    let address = gone.ip();
    assert_eq!(ask_udp(&pods[0], gone.port()).name(), "p1");
    cluster.kill(0);
    assert_eq!(cluster.cni(0, "DEL", &gone).code, 0);
    assert!(
        cluster
            .sh(0, "conntrack -L")
            .contains(&format!("{address} "))
    );
    cluster.restart(0);
    cluster.restart(0);
    let (fresh, reused) = (cluster.pod(0, "fresh", ""), cluster.pod(0, "reused", ""));
    assert!(
        fresh.ip() != address
            && reused.ip() == address
            && !cluster
                .on(0, "conntrack -L")
                .ok()
                .contains(&format!("{address} "))
    );
}

/// n3 sees n2 deleted and is then paused. It resumes after the grace period, before it has read
/// that there is a new n2.
fn a_late_collector_spares_a_recreated_node(world: &World) {
    let mut cluster = Cluster::start(world, 3, "--block-grace 1s");
    let first = cluster.pod(1, "first", "");
    let signal =
        |cluster: &Cluster, signal| cluster.nodes[2].daemon.as_ref().unwrap().signal(signal);
    cluster.kill(1);
    cluster.api.delete("Node", "n2");
    eventually(false, || {
        cluster
            .sh(2, "nft list set ip marline-pods nodes")
            .contains("10.68.48.12")
    });
    signal(&cluster, Signal::STOP);
    cluster.restart(1);
    let second = cluster.pod(1, "second", "");
    let uid = cluster.api.get("Node", "n2")["metadata"]["uid"].take();
    eventually(true, || {
        blocks_of(&cluster, "n2")
            .iter()
            .all(|block| block["nodeUID"] == uid)
    });
    let before = blocks_of(&cluster, "n2");
    std::thread::sleep(Duration::from_secs(2));
    signal(&cluster, Signal::CONT);
    let third = cluster.pod(2, "third", "");
    assert_all_connected(&cluster, &[&second, &third]);
    assert_eq!(blocks_of(&cluster, "n2"), before);
    assert!(![second.ip(), third.ip()].contains(&first.ip()));
}

fn an_unanswered_connection_never_reaches_the_next_owner(world: &World) {
    let mut cluster = Cluster::start(world, 2, "");
    let (client, old) = (
        cluster.pod(0, "client", ""),
        cluster.pod(1, "old", "app=web"),
    );
    let target = cluster_port(
        &cluster
            .api
            .create(&service("web", json!({"selector": {"app": "web"}}))),
    );
    crate::convergence::await_sync(&cluster, 0);
    world
        .shell(
            &old,
            "nft 'add table ip t { chain c { type filter hook input priority 0; drop; }; }'",
        )
        .ok();
    let namespace = client.namespace.clone();
    let waiting = std::thread::spawn(move || {
        namespace
            .run(|| connect_here(target, Duration::from_secs(30)).0)
            .unwrap()
    });
    let is_waiting = |cluster: &Cluster| cluster.sh(0, "conntrack -L").contains("SYN_SENT");
    eventually(true, || is_waiting(&cluster));

    let mut heir = objects::pod("heir", "n2", "");
    heir["metadata"]["annotations"] = json!({"marline.dev/address": old.ip()});
    cluster.remove(1, old);
    eventually(false, || is_waiting(&cluster));
    cluster.restart(1);
    let heir = cluster.pod_from(1, &heir, Value::Null);
    let arrived = count(world, &heir, "input", "meta l4proto tcp");
    assert_eq!(
        (waiting.join().unwrap().name(), arrived()),
        ("Refused".to_owned(), 0)
    );
}

fn a_pod_that_outlives_its_block_gets_it_back_or_is_reported(world: &World) {
    let mut cluster = Cluster::start(world, 2, "");
    let [a, b] = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    let range = blocks_of(&cluster, "n2")[0]["cidr"].take();
    let name = block_name(range.as_str().unwrap().parse().unwrap());

    cluster.kill(1);
    cluster.api.delete("AddressBlock", &name);
    cluster.restart(1);
    eventually(true, || {
        (blocks_of(&cluster, "n2").iter()).any(|block| block["cidr"] == range)
    });
    assert_all_connected(&cluster, &[&a, &b]);

    // This time another node has claimed it.
    cluster.kill(1);
    cluster.api.delete("AddressBlock", &name);
    cluster.api.create(&object("Node", "n9", json!({})));
    let taken = json!({"cidr": range, "node": "n9"});
    cluster.api.create(&object("AddressBlock", &name, taken));
    cluster.restart(1);
    let report = format!("a pod here has {}, which is in none", b.ip());
    let is_reported = || cluster.status(1).to_string().contains(&report);
    eventually(true, is_reported);
    assert_eq!(cluster.api.get("AddressBlock", &name)["spec"]["node"], "n9");
    cluster.remove(1, b);
    eventually(false, is_reported);
}
