//! The kernel's sets for pods, and for long lists of addresses or ports.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use marline_model::policy::{IpSet, MemberChange};
use marline_netlink::nftables::Field::{self, Destination, Port};
use marline_netlink::nftables::{Datum, Set, SetKind, Value};

use super::chains::unused_name;
use crate::nftables::keys::address_key;
use crate::nftables::{Change, Table};

/// The whole content of an interval set. The kernel is slow to delete intervals one by one, so such
/// a set never changes: other content gets another set.
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Spans {
    Addresses(Vec<(IpAddr, IpAddr)>),
    Ports(Vec<(u16, u16)>),
}

struct SpanSet {
    set: Set,
    references: usize,
}

#[derive(Default)]
pub struct Sets {
    of_pods: HashMap<Arc<IpSet>, Set>,
    of_spans: HashMap<Arc<Spans>, SpanSet>,
}

impl Sets {
    pub fn of_pods(&self, ip_set: &IpSet) -> Option<&Set> {
        self.of_pods.get(ip_set)
    }

    pub fn add_ip_set(&mut self, table: &mut Table, ip_set: &Arc<IpSet>) {
        let (prefix, key): (_, &[Field]) = if ip_set.has_ports() {
            ("ports", &[Destination, Port])
        } else {
            ("pods", &[Destination])
        };
        let set = Set {
            name: unused_name(table, prefix, &ip_set.digest()).into(),
            key,
            kind: SetKind::Plain,
        };
        table.add_set(&set);
        self.of_pods.insert(ip_set.clone(), set);
    }

    pub fn remove_ip_set(&mut self, table: &mut Table, ip_set: &IpSet) {
        if let Some(set) = self.of_pods.remove(ip_set) {
            table.remove_set(&set);
        }
    }

    pub fn change_member(&self, table: &mut Table, change: &MemberChange) {
        let (address, port) = (change.member.address, change.member.port);
        let Some(set) = self
            .of_pods(&change.set)
            .filter(|_| table.family.holds(address))
        else {
            return;
        };
        let key = match port {
            Some(port) => address_key(address).port(port),
            None => address_key(address),
        };
        let change = if change.present {
            Change::Add
        } else {
            Change::Remove
        };
        table.change_set(set, key, change);
    }

    /// The first reference creates the set.
    pub fn acquire_spans(&mut self, table: &mut Table, spans: &Arc<Spans>) -> Set {
        let entry = self.of_spans.entry(spans.clone());
        let shared = entry.or_insert_with(|| SpanSet {
            set: add_span_set(table, spans),
            references: 0,
        });
        shared.references += 1;
        shared.set.clone()
    }

    pub fn release_spans(&mut self, table: &mut Table, spans: &Spans) {
        let Some(shared) = self.of_spans.get_mut(spans) else {
            return;
        };
        shared.references -= 1;
        if shared.references == 0 {
            table.remove_set(&shared.set);
            self.of_spans.remove(spans);
        }
    }
}

fn add_span_set(table: &mut Table, spans: &Spans) -> Set {
    let (prefix, key): (_, &[Field]) = match spans {
        Spans::Addresses(_) => ("blocks", &[Destination]),
        Spans::Ports(_) => ("numbers", &[Port]),
    };
    let set = Set {
        name: unused_name(table, prefix, spans).into(),
        key,
        kind: SetKind::Ranges,
    };
    table.add_set(&set);
    let mut add = |first, last| table.change_map(&set, first, Value::KeyEnd(last), Change::Add);
    match spans {
        Spans::Addresses(all) => {
            for (first, last) in all {
                add(address_key(*first), address_key(*last));
            }
        }
        Spans::Ports(all) => {
            for (first, last) in all {
                add(Datum::lone_port(*first), Datum::lone_port(*last));
            }
        }
    }
    set
}
