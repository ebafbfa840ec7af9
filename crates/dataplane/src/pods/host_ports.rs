//! `hostPort`: DNAT from a port of the node to a pod.
//!
//! A host port on a loopback address needs `route_localnet` on its pod's link. The rules here keep
//! that from opening the node's loopback to the pod, and the port to anyone but the node.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use marline_model::net::{IpFamily, POD_LINK_PREFIX};
use marline_model::node::DnatExemption;
use marline_model::pods::HostPortChange;
use marline_netlink::nftables::Field::{Destination, OutputLink, Source};
use marline_netlink::nftables::{Datum, HookPoint, Rule, Set, SetKind, Value, Verdict};

use crate::nftables::hooks::{DNAT_PRIORITY, nat};
use crate::nftables::keys::{FRONTEND, SOURCE_AND_DESTINATION, frontend_key, hairpin_key};
use crate::nftables::rules::{from_local_pod, skip_dnat};
use crate::nftables::{Change, Table};

pub(super) static HOST_PORTS: Set = Set::new("host-ports", FRONTEND, SetKind::DnatMap);
static HAIRPIN: Set = Set::new("hairpin", SOURCE_AND_DESTINATION, SetKind::Plain);

/// A Service wins over a host port with the same address and port.
const PRIORITY: i32 = DNAT_PRIORITY + 1;

const LOOPBACK: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8));

/// Only IPv4 can route loopback addresses.
fn loopback(table: &Table) -> Option<IpNet> {
    (table.family == IpFamily::V4).then_some(LOOPBACK)
}

pub fn add_sets(table: &mut Table) {
    table.add_set(&HOST_PORTS);
    table.add_set(&HAIRPIN);
}

pub fn set_chains(table: &mut Table, dnat_exemptions: &[DnatExemption]) {
    let dnat = table.rule().dnat_from(FRONTEND, &HOST_PORTS);
    let mut prerouting = skip_dnat(table, dnat_exemptions);
    // DNAT comes before the check by which the kernel drops a neighbour's packet for 127.0.0.1.
    if let Some(range) = loopback(table) {
        prerouting.push(
            table
                .rule()
                .within(Destination, range)
                .then(Verdict::Accept),
        );
    }
    prerouting.push(dnat.clone());
    table.set_chain(
        "prerouting",
        nat(HookPoint::Prerouting, PRIORITY),
        prerouting,
    );
    table.set_chain("output", nat(HookPoint::Output, PRIORITY), vec![dnat]);
}

/// A reply still has the node's address here, since this comes before NAT.
pub fn raw_prerouting_rule(table: &Table) -> Option<Rule> {
    let to_loopback = from_local_pod(table).within(Destination, loopback(table)?);
    Some(to_loopback.then(Verdict::Drop))
}

/// A pod would drop a packet that came from its own address, or from a loopback address.
pub fn postrouting_rules(table: &Table) -> Vec<Rule> {
    let hairpin = table.rule().in_set(SOURCE_AND_DESTINATION, &HAIRPIN);
    let mut rules = vec![hairpin.masquerade()];
    if let Some(range) = loopback(table) {
        let to_pod = table.rule().link_starts_with(OutputLink, POD_LINK_PREFIX);
        rules.push(to_pod.within(Source, range).masquerade());
    }
    rules
}

pub fn change(table: &mut Table, port: &HostPortChange) {
    for (target, change) in [(port.before, Change::Remove), (port.now, Change::Add)] {
        if let Some(target) = target {
            let value = Value::Data(Datum::target(target));
            table.change_map(&HOST_PORTS, frontend_key(&port.frontend), value, change);
            table.change_set(&HAIRPIN, hairpin_key(target.ip()), change);
        }
    }
}
