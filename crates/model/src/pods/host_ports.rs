//! The `hostPort`s of the local pods.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::leases::{Lease, Leases};
use crate::net::Frontend;

/// Where a host port led, and where it leads now.
#[derive(Debug, PartialEq)]
pub struct HostPortChange {
    pub frontend: Frontend,
    pub before: Option<SocketAddr>,
    pub now: Option<SocketAddr>,
}

#[derive(Default)]
pub(super) struct HostPorts {
    node_addresses: Vec<IpAddr>,
    /// The links whose leases have host ports, the newest last. Two sandboxes have one port while
    /// one replaces the other, and the newer gets its traffic.
    links: Vec<String>,
    targets: BTreeMap<Frontend, SocketAddr>,
    dirty: bool,
}

/// Each of a lease's host ports, with the pod's address and port that it leads to.
fn mappings(lease: &Lease, node_addresses: &[IpAddr]) -> Vec<(Frontend, SocketAddr)> {
    let mut all = Vec::new();
    for pod in &lease.addresses {
        for mapping in &lease.host_ports {
            let addresses = match mapping.address {
                Some(address) if !address.is_unspecified() => &[address][..],
                // 0.0.0.0 and :: each stand for their own family alone.
                Some(any) if any.is_ipv4() != pod.is_ipv4() => &[],
                _ => node_addresses,
            };
            // Loopback has to be asked for by name. The kernel cannot route from ::1 at all.
            let is_usable = |it: &&IpAddr| {
                let is_named = it.is_ipv4() && mapping.address == Some(**it);
                it.is_ipv4() == pod.is_ipv4() && (is_named || !it.is_loopback())
            };
            for address in addresses.iter().filter(is_usable) {
                let frontend = Frontend {
                    address: *address,
                    protocol: mapping.protocol,
                    port: mapping.port,
                };
                all.push((frontend, SocketAddr::new(*pod, mapping.target)));
            }
        }
    }
    all
}

impl HostPorts {
    pub fn target(&self, frontend: &Frontend) -> Option<SocketAddr> {
        self.targets.get(frontend).copied()
    }

    pub fn set_node_addresses(&mut self, addresses: &[IpAddr]) {
        if self.node_addresses != addresses {
            self.node_addresses = addresses.to_vec();
            self.dirty = true;
        }
    }

    pub fn set_lease(&mut self, link: &str, lease: Option<&Lease>) {
        if let Some(place) = self.links.iter().position(|other| other == link) {
            self.links.remove(place);
            self.dirty = true;
        }
        if lease.is_some_and(|lease| !lease.host_ports.is_empty()) {
            self.links.push(link.to_owned());
            self.dirty = true;
        }
    }

    pub fn take_changes(&mut self, leases: &Leases) -> Vec<HostPortChange> {
        let mut changes = Vec::new();
        if !std::mem::take(&mut self.dirty) {
            return changes;
        }
        let mut old = std::mem::take(&mut self.targets);
        for lease in self.links.iter().filter_map(|link| leases.get(link)) {
            self.targets.extend(mappings(lease, &self.node_addresses));
        }
        for (&frontend, &target) in &self.targets {
            let before = old.remove(&frontend);
            if before != Some(target) {
                changes.push(HostPortChange {
                    frontend,
                    before,
                    now: Some(target),
                });
            }
        }
        changes.extend(old.into_iter().map(|(frontend, target)| HostPortChange {
            frontend,
            before: Some(target),
            now: None,
        }));
        changes
    }
}
