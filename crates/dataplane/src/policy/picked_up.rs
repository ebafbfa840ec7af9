//! Connections whose beginning conntrack has not seen, or has forgotten.
//!
//! A flushed ruleset turns conntrack off. Afterwards it takes whichever end sends first for the
//! client. If that is an isolated server whose egress is free, a denied client's packets would pass
//! as replies. So such a connection gets a mark, which takes away the rights of replies: each of
//! its packets meets the policies. One that they allow goes on, whichever end sent first.

use std::net::IpAddr;
use std::time::Duration;

use marline_model::net::{POD_LINK_PREFIX, Protocol};
use marline_netlink::nftables::Field::{self, CtState, Destination, Source};
use marline_netlink::nftables::{Batch, Rule, Set, SetKind, Verdict};

use crate::nftables::Table;
use crate::nftables::keys::address_key;
use crate::nftables::rules::{NF_CT_STATE_NEW_BIT, NF_CT_STATE_RELATED_BIT, established, jump};

/// From here up, Linux takes the ports of clients unless it is told otherwise.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// A bit of the conntrack mark that is outside the masks of Istio, Tailscale and kube-proxy.
const PICKED_UP_MARK: u32 = 1 << 28;
const CHAIN: &str = "picked-up";

/// The isolated pods, for a while after their policies were not enforced. Only TCP shows whether a
/// packet is the first of its connection, so in other protocols the ports have to tell. They can be
/// wrong, and are believed only for this time.
static LAPSED: Set = Set::new(
    "lapsed",
    &[Destination],
    SetKind::Dynamic { capacity: 1 << 16 },
);
const LAPSED_TIME: Duration = Duration::from_secs(5);

pub fn add_to(table: &mut Table) {
    let low = FIRST_EPHEMERAL_PORT - 1;
    let from_client = (table.rule())
        .source_ports(FIRST_EPHEMERAL_PORT, u16::MAX)
        .ports(0, low);
    let mut rules = vec![
        from_client.then(Verdict::Return),
        table
            .rule()
            .tcp_without_syn()
            .add_to_ct_mark(PICKED_UP_MARK),
    ];
    for protocol in [Protocol::Udp, Protocol::Sctp] {
        for end in [Source, Destination] {
            let from_server = (table.rule().protocol(protocol.number()))
                .source_ports(0, low)
                .ports(FIRST_EPHEMERAL_PORT, u16::MAX);
            let lapsed = from_server.in_set(&[end], &LAPSED);
            rules.push(lapsed.add_to_ct_mark(PICKED_UP_MARK));
        }
    }
    table.add_set(&LAPSED);
    table.set_chain(CHAIN, None, rules);
}

pub fn accept_established(table: &Table) -> Rule {
    let unmarked = established(table).ct_mark_lacks(PICKED_UP_MARK);
    unmarked.then(Verdict::Accept)
}

/// An ICMP error has the mark of its connection, which needs it to find the path's MTU.
pub fn accept_related(table: &Table) -> Rule {
    let related = table.rule().has_bits(CtState, NF_CT_STATE_RELATED_BIT);
    related.then(Verdict::Accept)
}

/// Marks what is picked up on a pod's `link`.
pub fn mark_rule(table: &Table, link: Field) -> Rule {
    let new = table.rule().has_bits(CtState, NF_CT_STATE_NEW_BIT);
    new.link_starts_with(link, POD_LINK_PREFIX)
        .then(jump(CHAIN))
}

pub fn write_lapse(table: &Table, pod: IpAddr, batch: &mut Batch) {
    batch.add_expiring(&table.id, &LAPSED.name, &address_key(pod), LAPSED_TIME);
}
