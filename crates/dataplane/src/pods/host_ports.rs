//! `hostPort`: DNAT from a port of the node to a pod.

use marline_model::node::DnatExemption;
use marline_model::pods::HostPortChange;
use marline_netlink::nftables::{Datum, HookPoint, Rule, Set, SetKind, Value};

use crate::nftables::hooks::{DNAT_PRIORITY, nat};
use crate::nftables::keys::{FRONTEND, SOURCE_AND_DESTINATION, frontend_key, hairpin_key};
use crate::nftables::rules::skip_dnat;
use crate::nftables::{Change, Table};

static HOST_PORTS: Set = Set::new("host-ports", FRONTEND, SetKind::DnatMap);
static HAIRPIN: Set = Set::new("hairpin", SOURCE_AND_DESTINATION, SetKind::Plain);

/// A Service wins over a host port with the same address and port.
const PRIORITY: i32 = DNAT_PRIORITY + 1;

pub fn add_sets(table: &mut Table) {
    table.add_set(&HOST_PORTS);
    table.add_set(&HAIRPIN);
}

pub fn set_chains(table: &mut Table, dnat_exemptions: &[DnatExemption]) {
    let dnat = table.rule().dnat_from(FRONTEND, &HOST_PORTS);
    let mut prerouting = skip_dnat(table, dnat_exemptions);
    prerouting.push(dnat.clone());
    table.set_chain(
        "prerouting",
        nat(HookPoint::Prerouting, PRIORITY),
        prerouting,
    );
    table.set_chain("output", nat(HookPoint::Output, PRIORITY), vec![dnat]);
}

/// A pod that connects to its own host port would drop a packet that came from its own address.
pub fn postrouting_rule(table: &Table) -> Rule {
    table
        .rule()
        .in_set(SOURCE_AND_DESTINATION, &HAIRPIN)
        .masquerade()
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
