//! The kernel's sets for pods.

use std::collections::HashMap;
use std::sync::Arc;

use marline_model::policy::{IpSet, MemberChange};
use marline_netlink::nftables::Field::{self, Destination, Port};
use marline_netlink::nftables::{Set, SetKind};

use super::chains::unused_name;
use crate::nftables::keys::address_key;
use crate::nftables::{Change, Table};

#[derive(Default)]
pub struct Sets {
    of_pods: HashMap<Arc<IpSet>, Set>,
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
            name: unused_name(table, prefix, ip_set).into(),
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
}
