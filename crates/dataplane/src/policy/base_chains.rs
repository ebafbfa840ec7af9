//! The part of the policy table that never changes.

use std::net::Ipv6Addr;

use ipnet::Ipv6Net;
use marline_model::net::IpFamily;
use marline_model::policy::Direction;
use marline_netlink::nftables::Field::{Destination, InputLink, OutputLink};
use marline_netlink::nftables::{HookPoint, Rule, Set, SetKind, Verdict};

use crate::nftables::Table;
use crate::nftables::hooks::{FILTER_PRIORITY, filter};
use crate::nftables::rules::accept_established;

static INGRESS: Set = Set::new("ingress", &[OutputLink], SetKind::VerdictMap);
static EGRESS: Set = Set::new("egress", &[InputLink], SetKind::VerdictMap);

const IPPROTO_ICMPV6: u8 = 58;
const LINK_LOCAL_UNICAST: Ipv6Net =
    Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);
const LINK_LOCAL_MULTICAST: Ipv6Net =
    Ipv6Net::new_assert(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0), 16);

/// The map from the link of a pod that is isolated in this direction to its chain.
pub fn isolated_pods(direction: Direction) -> &'static Set {
    match direction {
        Direction::Ingress => &INGRESS,
        Direction::Egress => &EGRESS,
    }
}

/// All drops of a direction go through this chain, whose counter outlives the pods' chains.
pub fn denied_chain(direction: Direction) -> String {
    format!("denied-{direction}")
}

pub fn add_to(table: &mut Table) {
    for direction in Direction::BOTH {
        table.add_set(isolated_pods(direction));
        let drop = table.rule().counter().then(Verdict::Drop);
        table.set_chain(&denied_chain(direction), None, vec![drop]);
    }
    // A packet between two local pods must pass both policies. `accept` ends only the base chain
    // that it is reached from, so each direction has its own.
    let egress = filter(HookPoint::Forward, FILTER_PRIORITY + 1);
    let ingress = filter(HookPoint::Forward, FILTER_PRIORITY + 2);
    table.set_chain("forward-egress", egress, enforce(table, Direction::Egress));
    table.set_chain(
        "forward-ingress",
        ingress,
        enforce(table, Direction::Ingress),
    );

    let mut to_host = accept_neighbour_discovery(table);
    to_host.extend(enforce(table, Direction::Egress));
    let input = filter(HookPoint::Input, FILTER_PRIORITY + 1);
    table.set_chain("input-egress", input, to_host);
}

fn enforce(table: &Table, direction: Direction) -> Vec<Rule> {
    let map = isolated_pods(direction);
    vec![accept_established(table), table.rule().vmap(map.key, map)]
}

/// However isolated a pod is, it has to find the node's MAC address.
fn accept_neighbour_discovery(table: &Table) -> Vec<Rule> {
    let mut rules = Vec::new();
    if table.family == IpFamily::V6 {
        for range in [LINK_LOCAL_UNICAST, LINK_LOCAL_MULTICAST] {
            let icmp = table.rule().protocol(IPPROTO_ICMPV6);
            rules.push(icmp.within(Destination, range.into()).then(Verdict::Accept));
        }
    }
    rules
}
