//! `systemctl reload nftables`, whose file begins by flushing everyone's rules.

use std::net::TcpStream;
use std::time::Duration;

use marline_testbed::cluster::Cluster;
use marline_testbed::eventually;
use marline_testbed::traffic::{Load, Reply, ask, connect, connect_here, echoes};
use rustix::process::Signal;

use super::episodes::{isolate, start_pod};
use crate::convergence::await_sync;

/// n3, since nothing that must stay healthy depends on its rules.
const NODE: usize = 2;

/// The new firewall keeps conntrack on, so that what slips in counts as established.
const RELOAD: &str = "nft -f - <<< 'flush ruleset
    table inet firewall {
        chain forward { type filter hook forward priority 0; ct state established accept; }
    }'";

/// Nothing can guard a pod while its rules are gone. Once they are back, no connection may remain
/// that they forbid, and none that they allow may be cut.
pub fn flush_under_forbidden_traffic(cluster: &mut Cluster, _: &mut fastrand::Rng) {
    isolate(cluster, "vault");
    let [vault, denied] = ["vault", "denied"].map(|name| start_pod(cluster, NODE, name));
    eventually(Reply::Silence, || ask(&denied, vault.port()));
    let allowed = connect(&vault, denied.port());
    let dialling = Load::start(&denied, vault.port(), 100);
    dialling.go_on(1);

    // The agent is held up, so that one connection is sure to fall into the gap.
    let agent = cluster.nodes[NODE].daemon.as_ref().unwrap();
    agent.signal(Signal::STOP);
    cluster.sh(NODE, RELOAD);
    let dial = || connect_here(vault.port(), Duration::from_secs(5)).1;
    let slipped_in = denied.namespace.run(dial).unwrap();
    agent.signal(Signal::CONT);

    eventually(Reply::Silence, || ask(&denied, vault.port()));
    dialling.finish();
    await_sync(cluster, NODE);
    let is_open = |stream: &TcpStream| {
        let patience = Duration::from_secs(2);
        stream.set_read_timeout(Some(patience)).unwrap();
        echoes(stream, 1)
    };
    assert!(
        !slipped_in.as_ref().is_some_and(is_open),
        "a forbidden connection outlasted the repair"
    );
    assert!(echoes(&allowed, 1), "the repair cut an allowed connection");

    cluster.sh(NODE, "nft delete table inet firewall");
    cluster.api.delete("NetworkPolicy", "vault");
    for pod in [vault, denied] {
        cluster.remove(NODE, pod);
    }
}
