//! SNAT to the node's address for what pods send out of the cluster.

use ipnet::IpNet;
use marline_netlink::nftables::Field::{CtState, Destination, Source};
use marline_netlink::nftables::{Rule, Verdict};

use crate::nftables::Table;
use crate::nftables::nodes::NODES;
use crate::nftables::rules::{NF_CT_STATE_INVALID_BIT, from_local_pod, goto};

const LEAVING: &str = "leaving";
const LEAVING_INVALID: &str = "leaving-invalid";

/// For a pool that wants masquerade.
pub fn postrouting_rule(table: &Table, pool: IpNet) -> Rule {
    table.rule().within(Source, pool).then(goto(LEAVING))
}

/// For a pool that wants masquerade. NAT skips a packet that conntrack finds invalid, such as the
/// FIN of a connection that it has forgotten, which would so leave with the pod's address.
pub fn forward_rule(table: &Table, pool: IpNet) -> Rule {
    from_local_pod(table)
        .has_bits(CtState, NF_CT_STATE_INVALID_BIT)
        .within(Source, pool)
        .then(goto(LEAVING_INVALID))
}

/// Traffic to any of the `pools`, or to another node, stays in the cluster and keeps its source.
pub fn set_chains(table: &mut Table, pools: &[IpNet]) {
    let mut rules = Vec::new();
    for pool in pools {
        rules.push(
            table
                .rule()
                .within(Destination, *pool)
                .then(Verdict::Return),
        );
    }
    rules.push(
        table
            .rule()
            .in_set(&[Destination], &NODES)
            .then(Verdict::Return),
    );
    for (chain, last) in [
        (LEAVING, table.rule().masquerade()),
        (LEAVING_INVALID, table.rule().then(Verdict::Drop)),
    ] {
        table.set_chain(chain, None, [&rules[..], &[last]].concat());
    }
}
