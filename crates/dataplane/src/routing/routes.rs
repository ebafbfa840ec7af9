//! Keeps the kernel's routes, rules, neighbour entries and VXLAN device as the plan wants them.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use marline_model::net::{ROUTE_OWNER, TUNNEL_LINK};
use marline_model::node::Network;
use marline_model::routing::Peer;
use marline_netlink::route::{Neighbour, Routing};
use marline_netlink::{Errno, Error};

use super::entries::{self, Entry, Key, Links};
use super::forwarding;
use crate::overlay::vxlan;

/// What an entry is there for. An owner's entries are worked out together.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Owner {
    Node,
    Peer(String),
    /// By the name of its link.
    Pod(String),
}

#[derive(Default)]
pub struct Routes {
    network: Network,
    peers: HashMap<String, Peer>,
    tunnelled_peers: usize,
    pods: HashMap<String, Vec<IpAddr>>,
    dirty: HashSet<Owner>,
    /// As of the last resync.
    links: Links,
    installed: HashMap<Owner, Vec<Entry>>,
    /// The neighbour entries of `installed`, for checking the kernel's notifications.
    neighbours: HashMap<Key, Neighbour>,
    /// The entries of `installed` that the kernel refused in the last `apply`.
    refused: Vec<Entry>,
    /// Whether `installed` and `links` can be trusted. If not, the next `apply` resyncs.
    in_sync: bool,
}

#[derive(Default)]
pub struct Outcome {
    /// Whether anything had to be written.
    pub changed: bool,
    pub resynced: bool,
    pub failures: Vec<String>,
}

impl Outcome {
    /// Records one write, and returns whether it succeeded.
    fn record(&mut self, result: Result<(), Error>) -> bool {
        self.changed = true;
        match result {
            Ok(()) => return true,
            // A pod's link may go at any moment, and the end of its lease then removes its entries.
            Err(error) if error.errno == Errno::NODEV => {}
            Err(error) => self.failures.push(error.to_string()),
        }
        false
    }
}

/// Recording what is wanted.
impl Routes {
    pub fn configure(&mut self, network: Network) {
        let mut old = std::mem::replace(&mut self.network, network);
        // Blocks come and go with pods, and change only the node's own entries. Any other setting
        // may change everyone's.
        if old.own_blocks != self.network.own_blocks {
            old.own_blocks.clone_from(&self.network.own_blocks);
            self.dirty.insert(Owner::Node);
        }
        if old != self.network {
            self.request_resync();
        }
    }

    /// Returns the peer as it was.
    pub fn set_peer(&mut self, name: &str, peer: Option<&Peer>) -> Option<Peer> {
        let old = self.peers.remove(name);
        if old.as_ref() != peer {
            self.dirty.insert(Owner::Peer(name.to_owned()));
        }
        let needed_tunnel = self.needs_tunnel();
        if old.as_ref().and_then(Peer::tunnel_end).is_some() {
            self.tunnelled_peers -= 1;
        }
        if let Some(peer) = peer {
            self.tunnelled_peers += usize::from(peer.tunnel_end().is_some());
            self.peers.insert(name.to_owned(), peer.clone());
        }
        // Only a resync creates or removes the device.
        if needed_tunnel != self.needs_tunnel() {
            self.request_resync();
        }
        old
    }

    pub fn set_pod(&mut self, link: &str, addresses: Option<Vec<IpAddr>>) {
        match addresses {
            Some(addresses) => self.pods.insert(link.to_owned(), addresses),
            None => self.pods.remove(link),
        };
        self.dirty.insert(Owner::Pod(link.to_owned()));
    }

    pub fn needs_tunnel(&self) -> bool {
        self.tunnelled_peers > 0
    }

    /// What a resync would install on a host with these links.
    #[cfg(test)]
    pub fn all_entries(&self, links: &Links) -> Vec<Entry> {
        let mut all = entries::of_node(&self.network, links);
        for (name, peer) in &self.peers {
            all.extend(entries::of_peer(&self.network, links, name, peer));
        }
        for (link, addresses) in &self.pods {
            all.extend(entries::of_pod(links[link], addresses));
        }
        all
    }
}

/// Following what happens in the kernel.
impl Routes {
    pub fn request_resync(&mut self) {
        self.in_sync = false;
    }

    /// Has a pod's routes written again. The kernel drops them without a notification when their
    /// link goes down.
    pub fn resync_pod(&mut self, link: &str) {
        if self.pods.contains_key(link) {
            self.installed.remove(&Owner::Pod(link.to_owned()));
            self.dirty.insert(Owner::Pod(link.to_owned()));
        }
    }

    /// Whether the kernel has taken all routes to the pod behind this link.
    pub fn has_pod(&self, link: &str) -> bool {
        let entries = self.installed.get(&Owner::Pod(link.to_owned()));
        entries.is_some_and(|entries| !entries.iter().any(|entry| self.refused.contains(entry)))
    }

    pub fn is_tunnel(&self, link: u32) -> bool {
        self.links.get(TUNNEL_LINK) == Some(&link)
    }

    /// Whether a notification about a neighbour entry of the tunnel agrees with the plan. The
    /// kernel does not say who changed an entry, so marline's own changes come back too.
    pub fn expects_neighbour(
        &self,
        address: Option<IpAddr>,
        permanent: Option<Neighbour>,
        removed: bool,
    ) -> bool {
        match (permanent, address) {
            (Some(entry), _) => {
                let is_wanted = self.neighbours.get(&Entry::Neighbour(entry).key()) == Some(&entry);
                is_wanted != removed
            }
            (None, Some(address)) => !self.neighbours.contains_key(&Key::Neighbour(address)),
            (None, None) => false,
        }
    }
}

/// Writing the difference.
impl Routes {
    pub fn apply(&mut self, routing: &mut Routing) -> Outcome {
        let mut outcome = Outcome {
            resynced: !self.in_sync,
            ..Outcome::default()
        };
        let before = if self.in_sync {
            Ok(self.take_entries_of_dirty())
        } else {
            self.resync(routing, &mut outcome)
        };
        match before {
            Ok(before) => {
                let wanted = self.plan_dirty(routing, &mut outcome);
                self.index_neighbours(&before, &wanted);
                self.write(routing, &before, &wanted, &mut outcome);
            }
            Err(error) => outcome.failures.push(error.to_string()),
        }
        self.in_sync = outcome.failures.is_empty();
        outcome
    }

    fn take_entries_of_dirty(&mut self) -> HashSet<Entry> {
        let owners = self.dirty.iter();
        owners
            .filter_map(|owner| self.installed.remove(owner))
            .flatten()
            .collect()
    }

    /// Puts forwarding and the VXLAN device right, marks every owner dirty, and returns all of
    /// marline's entries that the kernel has.
    fn resync(
        &mut self,
        routing: &mut Routing,
        outcome: &mut Outcome,
    ) -> Result<HashSet<Entry>, Error> {
        let links = routing.links()?.into_iter();
        self.links = links.map(|link| (link.name, link.index)).collect();
        match forwarding::ensure(&self.network, &self.links) {
            Ok(changed) => outcome.changed |= changed,
            Err(error) => outcome.failures.push(error.to_string()),
        }
        match self.ensure_tunnel(routing) {
            Ok(changed) => outcome.changed |= changed,
            Err(error) => outcome.failures.push(error.to_string()),
        }
        let found = self.read_entries(routing)?;

        self.installed.clear();
        self.neighbours.clear();
        let peers = self.peers.keys().cloned().map(Owner::Peer);
        let pods = self.pods.keys().cloned().map(Owner::Pod);
        self.dirty = peers.chain(pods).chain([Owner::Node]).collect();
        Ok(found)
    }

    /// Returns whether the device had to be changed.
    fn ensure_tunnel(&mut self, routing: &mut Routing) -> Result<bool, Error> {
        let wanted =
            vxlan::device::settings(&self.network, &self.links).filter(|_| self.needs_tunnel());
        self.links.remove(TUNNEL_LINK);
        let Some(device) = vxlan::device::ensure(routing, &self.network, wanted)? else {
            return Ok(false);
        };
        self.links.insert(TUNNEL_LINK.to_owned(), device.index);
        Ok(device.changed)
    }

    fn read_entries(&self, routing: &mut Routing) -> Result<HashSet<Entry>, Error> {
        let mut found = HashSet::new();
        for route in routing.routes()? {
            if route.protocol == ROUTE_OWNER {
                found.insert(Entry::Route(route));
            }
        }
        for rule in routing.source_rules()? {
            if rule.protocol == ROUTE_OWNER {
                found.insert(Entry::Rule(rule));
            }
        }
        if let Some(tunnel) = self.links.get(TUNNEL_LINK) {
            let neighbours = routing.neighbours(*tunnel)?;
            found.extend(neighbours.into_iter().map(Entry::Neighbour));
        }
        Ok(found)
    }

    /// Returns the entries that the dirty owners call for, and counts them as installed.
    fn plan_dirty(&mut self, routing: &mut Routing, outcome: &mut Outcome) -> Vec<Entry> {
        let mut wanted = Vec::new();
        for owner in std::mem::take(&mut self.dirty) {
            match self.entries_of(routing, &owner) {
                Ok(entries) if entries.is_empty() => {}
                Ok(entries) => {
                    wanted.extend(&entries);
                    self.installed.insert(owner, entries);
                }
                Err(error) => {
                    outcome.record(Err(error));
                }
            }
        }
        wanted
    }

    fn entries_of(&self, routing: &mut Routing, owner: &Owner) -> Result<Vec<Entry>, Error> {
        match owner {
            Owner::Node => Ok(entries::of_node(&self.network, &self.links)),
            Owner::Peer(name) => match self.peers.get(name) {
                Some(peer) => Ok(entries::of_peer(&self.network, &self.links, name, peer)),
                None => Ok(Vec::new()),
            },
            Owner::Pod(name) => {
                let Some(addresses) = self.pods.get(name) else {
                    return Ok(Vec::new());
                };
                match routing.link_if_present(name)? {
                    Some(link) if link.up => Ok(entries::of_pod(link.index, addresses)),
                    _ => Ok(Vec::new()),
                }
            }
        }
    }

    fn index_neighbours(&mut self, before: &HashSet<Entry>, wanted: &[Entry]) {
        for entry in before {
            if let Entry::Neighbour(_) = entry {
                self.neighbours.remove(&entry.key());
            }
        }
        for entry in wanted {
            if let Entry::Neighbour(neighbour) = entry {
                self.neighbours.insert(entry.key(), *neighbour);
            }
        }
    }

    /// One entry that the kernel refuses does not hold back the others.
    fn write(
        &mut self,
        routing: &mut Routing,
        before: &HashSet<Entry>,
        wanted: &[Entry],
        outcome: &mut Outcome,
    ) {
        let tunnel = self.links.get(TUNNEL_LINK).copied().unwrap_or_default();
        // An entry that is about to be replaced is not deleted first, which would lose packets.
        let wanted_keys: HashSet<_> = wanted.iter().map(Entry::key).collect();
        for entry in before {
            if !wanted_keys.contains(&entry.key()) {
                outcome.record(delete_entry(routing, tunnel, entry));
            }
        }
        self.refused.clear();
        for entry in wanted {
            if !before.contains(entry) && !outcome.record(set_entry(routing, tunnel, entry)) {
                self.refused.push(*entry);
            }
        }
    }
}

fn set_entry(routing: &mut Routing, tunnel: u32, entry: &Entry) -> Result<(), Error> {
    match entry {
        Entry::Neighbour(neighbour) => routing.set_neighbour(tunnel, neighbour),
        Entry::Route(route) => routing.set_route(route),
        Entry::Rule(rule) => routing.add_source_rule(rule),
    }
}

fn delete_entry(routing: &mut Routing, tunnel: u32, entry: &Entry) -> Result<(), Error> {
    match entry {
        Entry::Neighbour(neighbour) => routing.delete_neighbour(tunnel, neighbour),
        Entry::Route(route) => routing.delete_route(route),
        Entry::Rule(rule) => routing.delete_source_rule(rule),
    }
}
