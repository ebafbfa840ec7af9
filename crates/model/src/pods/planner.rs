//! Turns the leases that began or ended into links to route and host ports to forward.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::host_ports::{HostPortChange, HostPorts};
use super::leases::Leases;
use super::store::Changes;
use crate::net::Frontend;

#[derive(Debug, Default)]
pub struct Update {
    /// By the host's end of the veth: the addresses behind it, or `None` if its lease has ended.
    pub links: BTreeMap<String, Option<Vec<IpAddr>>>,
    pub host_ports: Vec<HostPortChange>,
    /// Addresses that have lost their pods. Their tracked connections must not pass to the next.
    pub released: Vec<IpAddr>,
}

#[derive(Default)]
pub struct Planner {
    host_ports: HostPorts,
}

impl Planner {
    pub fn host_port(&self, frontend: &Frontend) -> Option<SocketAddr> {
        self.host_ports.target(frontend)
    }

    pub fn set_port_addresses(&mut self, addresses: &[IpAddr]) {
        self.host_ports.set_node_addresses(addresses);
    }

    pub fn take_update(&mut self, leases: &Leases, changes: &Changes) -> Update {
        let mut links = BTreeMap::new();
        for link in &changes.leases {
            let lease = leases.get(link);
            self.host_ports.set_lease(link, lease);
            links.insert(link.clone(), lease.map(|lease| lease.addresses.clone()));
        }
        Update {
            links,
            host_ports: self.host_ports.take_changes(leases),
            released: changes.released.clone(),
        }
    }
}
