//! SNAT to the node's address for what pods send out of the cluster.

use ipnet::IpNet;
use marline_netlink::nftables::Field::{Destination, Source};
use marline_netlink::nftables::{Rule, Verdict};

use crate::nftables::Table;
use crate::nftables::nodes::NODES;
use crate::nftables::rules::goto;

const LEAVING: &str = "leaving";

/// For a pool that wants masquerade.
pub fn postrouting_rule(table: &Table, pool: IpNet) -> Rule {
    table.rule().within(Source, pool).then(goto(LEAVING))
}

/// Traffic to any of the `pools`, or to another node, stays in the cluster and keeps its source.
pub fn set_chain(table: &mut Table, pools: &[IpNet]) {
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
    rules.push(table.rule().masquerade());
    table.set_chain(LEAVING, None, rules);
}
