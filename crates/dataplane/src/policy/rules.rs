//! The nftables rules for the matches of a NetworkPolicy, and for what no policy can forbid.

use std::collections::HashMap;
use std::sync::Arc;

use marline_model::policy::{Direction, IpSet, Match, PodPolicy};
use marline_netlink::nftables::Field::{self, Destination, Port, Source};
use marline_netlink::nftables::{Rule, Set, Verdict};

use crate::nftables::Table;

/// The kernel's set for each IP set.
pub type IpSets = HashMap<Arc<IpSet>, Set>;

/// The field that has the address of the pod's peer.
fn peer_field(direction: Direction) -> Field {
    match direction {
        Direction::Ingress => Source,
        Direction::Egress => Destination,
    }
}

/// Returns `None` if no packet of the table's family can match.
pub fn accept_match(
    table: &Table,
    ip_sets: &IpSets,
    direction: Direction,
    wanted: &Match,
) -> Option<Rule> {
    let peer = peer_field(direction);
    let mut rule = table.rule();
    if let Some((protocol, first, last)) = wanted.ports {
        rule = rule.protocol(protocol.number()).ports(first, last);
    }
    if let Some((first, last)) = wanted.addresses {
        if !table.family.holds(first) {
            return None;
        }
        rule = rule.between(peer, first, last);
    }
    if let Some(ip_set) = &wanted.ip_set {
        let key: &[Field] = match ip_set.named_port {
            Some(_) => &[peer, Port],
            None => &[peer],
        };
        rule = rule.in_set(key, ip_sets.get(ip_set)?);
    }
    Some(rule.then(Verdict::Accept))
}

/// Accepts a pod's traffic with itself, and its queries to the built-in DNS where the plan allows.
pub fn accept_implicit(table: &Table, direction: Direction, policy: &PodPolicy) -> Vec<Rule> {
    let mut rules = Vec::new();
    for own in &policy.own {
        if table.family.holds(*own) {
            let itself = table.rule().within(peer_field(direction), (*own).into());
            rules.push(itself.then(Verdict::Accept));
        }
    }
    for dns in &policy.dns {
        if direction == Direction::Egress && table.family.holds(dns.address) {
            let query = table
                .rule()
                .within(Destination, dns.address.into())
                .protocol(dns.protocol.number())
                .port(dns.port);
            rules.push(query.then(Verdict::Accept));
        }
    }
    rules
}
