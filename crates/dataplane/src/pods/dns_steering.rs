//! Steers queries for the cluster's DNS address to the agent on this node.
//!
//! That address is also a ClusterIP. While the agent listens on it, queries skip conntrack, and so
//! the Service's DNAT. While it does not, the Service sends them to its endpoints.
//! The agent's sockets are told from a DNS server of the host's by their `IP_TRANSPARENT`.
//!
//! `server` is that address, or `None` in the table of a family that does not have it.

use std::net::IpAddr;
use std::time::Duration;

use marline_model::net::{POD_LINK_PREFIX, Protocol};
use marline_netlink::nftables::Field::{Destination, InputLink, Source};
use marline_netlink::nftables::{Rule, Set, SetKind, Verdict};

use crate::nftables::Table;
use crate::nftables::rules::{DNS_PORT, LOOPBACK_LINK, accept_established, from_local_pod, goto};

const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];

const TO_DNS: &str = "to-dns";
const FROM_POD: &str = "from-pod";
const FROM_HOST: &str = "from-host";
const INPUT_FILTER: &str = "dns";

/// Holds the DNS address for a moment after one of the host's own queries found no one listening.
static DNS_AWAY: Set = Set::new(
    "dns-away",
    &[Destination],
    SetKind::Dynamic { capacity: 16 },
);
const DNS_AWAY_TIME: Duration = Duration::from_secs(2);

pub fn add_set(table: &mut Table) {
    table.add_set(&DNS_AWAY);
}

/// Every packet passes the base chain, so the rest of the steering is behind this one comparison.
pub fn raw_prerouting_rule(table: &Table, server: IpAddr) -> Rule {
    table
        .rule()
        .within(Destination, server.into())
        .then(goto(TO_DNS))
}

/// The host's own queries skip conntrack unless the agent was lately found away. The agent's
/// answers always do.
pub fn raw_output_rules(table: &Table, server: IpAddr) -> Vec<Rule> {
    let mut rules = Vec::new();
    for query in queries(table, server) {
        rules.push(query.not_in_set(&[Destination], &DNS_AWAY).notrack());
    }
    for protocol in PROTOCOLS {
        let from_server = table
            .rule()
            .protocol(protocol.number())
            .within(Source, server.into());
        rules.push(from_server.source_port(DNS_PORT).notrack());
    }
    rules
}

pub fn input_rule(table: &Table, server: IpAddr) -> Rule {
    table
        .rule()
        .within(Destination, server.into())
        .then(goto(INPUT_FILTER))
}

pub fn set_chains(table: &mut Table, server: Option<IpAddr>) {
    let by_sender = vec![
        from_local_pod(table).then(goto(FROM_POD)),
        table
            .rule()
            .link_is(InputLink, LOOPBACK_LINK)
            .then(goto(FROM_HOST)),
    ];
    let from_pod = server.map(|server| from_pod_rules(table, server));
    let from_host = server.map(|server| from_host_rules(table, server));
    table.set_chain(TO_DNS, None, by_sender);
    table.set_chain(FROM_POD, None, from_pod.unwrap_or_default());
    table.set_chain(FROM_HOST, None, from_host.unwrap_or_default());
    table.set_chain(INPUT_FILTER, None, input_filter_rules(table, server));
}

/// The start of a rule for each protocol's queries.
fn queries(table: &Table, server: IpAddr) -> [Rule; 2] {
    PROTOCOLS.map(|protocol| {
        table
            .rule()
            .protocol(protocol.number())
            .within(Destination, server.into())
            .port(DNS_PORT)
    })
}

fn from_pod_rules(table: &Table, server: IpAddr) -> Vec<Rule> {
    queries(table, server)
        .map(|query| query.has_transparent_socket().notrack())
        .into()
}

/// nftables can look for a socket only when a packet arrives. For the host's own query that is on
/// the loopback link, after the output hook has already exempted it from conntrack. So a query that
/// finds no socket is refused, and fills `dns-away`, which sends the retry to the Service.
fn from_host_rules(table: &Table, server: IpAddr) -> Vec<Rule> {
    let mut rules = Vec::new();
    for query in queries(table, server) {
        rules.push(query.has_transparent_socket().then(Verdict::Accept));
    }
    for query in queries(table, server) {
        rules.push(query.update_set(&[Destination], &[], &DNS_AWAY, DNS_AWAY_TIME));
    }
    rules
}

/// Only pods and the host may ask. Established connections pass too, because the host's queries to
/// the Service have the DNS address as their source, and the answers come back to it.
fn input_filter_rules(table: &Table, server: Option<IpAddr>) -> Vec<Rule> {
    let mut rules = Vec::new();
    if server.is_some() {
        for protocol in PROTOCOLS {
            let query = table.rule().protocol(protocol.number()).port(DNS_PORT);
            rules.push(
                query
                    .link_starts_with(InputLink, POD_LINK_PREFIX)
                    .then(Verdict::Accept),
            );
        }
    }
    rules.extend([
        table
            .rule()
            .link_is(InputLink, LOOPBACK_LINK)
            .then(Verdict::Accept),
        accept_established(table),
        table.rule().then(Verdict::Drop),
    ]);
    rules
}
