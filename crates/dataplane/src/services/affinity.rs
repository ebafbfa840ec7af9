//! `sessionAffinity: ClientIP`: a client returns to the endpoint that it had last.

use std::time::Duration;

use marline_netlink::nftables::Field::{
    self, OriginalDestination, OriginalPort, OriginalSource, ReplyPort, ReplySource,
};
use marline_netlink::nftables::Rule;

use super::sets::{AFFINITY, CLIENT_AND_FRONTEND, ORIGINAL_FRONTEND, STICKY};
use crate::nftables::Table;
use crate::nftables::rules::each_protocol;

const ORIGINAL_CLIENT_AND_FRONTEND: &[Field] = &[
    OriginalSource,
    OriginalDestination,
    Field::Protocol,
    OriginalPort,
];
/// The endpoint that DNAT chose is the one from which conntrack expects replies.
const ENDPOINT: &[Field] = &[ReplySource, ReplyPort];

/// Sends a known client to its endpoint, and does nothing for any other.
pub fn dnat_rule(table: &Table) -> Rule {
    table.rule().dnat_from(CLIENT_AND_FRONTEND, &AFFINITY)
}

/// For after DNAT. They jump to the chain for the frontend's timeout, if it has affinity.
pub fn record_rules(table: &Table) -> [Rule; 3] {
    each_protocol(table).map(|rule| rule.vmap(ORIGINAL_FRONTEND, &STICKY))
}

/// A timeout is a constant of the rule that adds an element, so each timeout needs a chain.
pub fn timeout_chain(seconds: u32) -> String {
    format!("remember-{seconds}")
}

pub fn timeout_rules(table: &Table, seconds: u32) -> Vec<Rule> {
    let timeout = Duration::from_secs(seconds.into());
    each_protocol(table)
        .map(|rule| rule.update_set(ORIGINAL_CLIENT_AND_FRONTEND, ENDPOINT, &AFFINITY, timeout))
        .into()
}
