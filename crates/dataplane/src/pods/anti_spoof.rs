//! Keeps a pod from sending with an address that is not its own.

use marline_netlink::nftables::{Rule, Verdict};

use crate::nftables::Table;
use crate::nftables::rules::from_local_pod;

/// A strict reverse path check. Only a pod's own addresses are routed to its link, so the rule
/// needs no list of them. It runs before conntrack, so that a spoofed packet leaves no entry.
pub fn raw_prerouting_rule(table: &Table) -> Rule {
    from_local_pod(table)
        .fails_reverse_path()
        .then(Verdict::Drop)
}
