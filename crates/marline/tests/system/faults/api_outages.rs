//! The API as an agent meets it when its address has moved, and when it has just started.

use std::time::Duration;

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::object;
use marline_testbed::starting_api::StartingApi;
use marline_testbed::traffic::{Reply, ask};
use marline_testbed::{Run, eventually};
use serde_json::json;

use super::episodes::{isolate, start_pod};
use super::lookups::{CLUSTER_NAME, resolves_over_udp};
use crate::convergence::await_sync;

/// New connections work. The agent must notice, and start no pod by the policies that it last saw.
pub fn silence_the_open_connections(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    let node = random.usize(1..3);
    let neighbour = start_pod(cluster, node, "neighbour");
    await_sync(cluster, node);
    let list = "ss -Htn state established dport = :6443 | awk '{print $3}' | cut -d: -f2";
    let ports = cluster.sh(node, list).replace('\n', ", ");
    let address = cluster.nodes[node].private;
    let rules = format!(
        "table ip silence {{
            chain in {{
                type filter hook input priority 0; ip saddr {address} tcp sport {{ {ports} }} drop
            }}
            chain out {{
                type filter hook output priority 0; ip daddr {address} tcp dport {{ {ports} }} drop
            }}
        }}"
    );
    cluster.sh(0, &format!("nft -f - <<< '{rules}'"));

    isolate(cluster, "late");
    let late = start_pod(cluster, node, "late");
    let reply = ask(&neighbour, late.port());
    assert_eq!(reply, Reply::Silence, "a pod started without its policy");
    await_sync(cluster, node);
    cluster.api.delete("NetworkPolicy", "late");
    eventually("late", || ask(&neighbour, late.port()).name());

    cluster.sh(0, "nft delete table ip silence");
    for pod in [neighbour, late] {
        cluster.remove(node, pod);
    }
}

/// n2's agent runs throughout, and n3's starts in the middle. Neither may take the 403 as final.
pub fn forbid_all_while_the_api_starts(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    let [api, running, starting] = [0, 1, 2].map(|node| cluster.nodes[node].private);
    let (world, host) = (cluster.world, cluster.nodes[0].host.clone());
    let stand_in = StartingApi::listen(&host, api, &world.path("n1/api/credentials.json"));
    await_sync(cluster, 1);
    cluster.kill(2);
    let redirect = format!(
        "nft 'table ip starting {{ chain c {{ type nat hook prerouting priority -150; \
         ip daddr {api} tcp dport 6443 dnat to {api}:{}; }}; }}'",
        stand_in.port
    );
    cluster.sh(0, &redirect);
    cluster.restart(0);
    eventually(true, || stand_in.has_refused(running, "servicecidrs"));
    let is_answered = resolves_over_udp(&cluster.nodes[1], CLUSTER_NAME);
    assert!(is_answered, "a passing error took DNS away");

    let rest = Duration::from_millis(random.u64(200..1500));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually(true, || stand_in.has_refused(starting, ""));
            std::thread::sleep(rest);
            world.shell(&host, "nft delete table ip starting").ok();
        });
        cluster.restart(2);
    });
    assert_all_is_followed_again(cluster);
}

fn assert_all_is_followed_again(cluster: &Cluster) {
    const RANGE: &str = "172.30.0.0/24";
    for node in &cluster.nodes {
        eventually((&node.name, true), || {
            (&node.name, resolves_over_udp(node, CLUSTER_NAME))
        });
    }
    let know_the_range = || [1, 2].map(|node| cluster.sh(node, "nft list ruleset").contains(RANGE));
    let range = object("ServiceCIDR", "more", json!({"cidrs": [RANGE]}));
    cluster.api.create(&range);
    eventually([true; 2], know_the_range);
    cluster.api.delete("ServiceCIDR", "more");
    eventually([false; 2], know_the_range);
    for node in 1..3 {
        eventually(false, || {
            let findings = cluster.status(node)["findings"].to_string();
            findings.contains("forbidden")
        });
    }
}
