//! Keeps the kernel's routes, rules, neighbours and tunnel as the plan wants them.

mod entries;
mod tunnel;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use entries::{Entry, Links};
use marline_model::net::{ROUTE_OWNER, TUNNEL_LINK};
use marline_netlink::route::{Neighbour, Routing};
use marline_netlink::{Errno, Error, sysctl};

use marline_model::node::Network;
use marline_model::routing::Peer;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Owner {
    Node,
    Peer(String),
    Pod(String),
}

#[derive(Default)]
pub struct Routes {
    pub network: Network,
    peers: HashMap<String, Peer>,
    tunnelled_peers: usize,
    pods: HashMap<String, Vec<IpAddr>>,
    links: Links,
    installed: HashMap<Owner, Vec<Entry>>,
    /// What the kernel refused in the last round.
    refused: Vec<Entry>,
    dirty: HashSet<Owner>,
    /// The tunnel's entries that are wanted, by their places.
    neighbours: HashMap<Entry, Neighbour>,
    /// Whether `installed` can be trusted.
    known: bool,
}

#[derive(Default)]
pub struct Outcome {
    /// How many things had to be written.
    pub written: usize,
    pub read_back: bool,
    pub failures: Vec<String>,
}

impl Routes {
    pub fn doubt(&mut self) {
        self.known = false;
    }

    pub fn is_tunnel(&self, link: u32) -> bool {
        self.links.get(TUNNEL_LINK) == Some(&link)
    }

    /// The kernel does not say who changed a neighbour entry, so our own changes come back too.
    pub fn is_as_planned(
        &self,
        address: Option<IpAddr>,
        entry: Option<Neighbour>,
        removed: bool,
    ) -> bool {
        let wanted = |like: Neighbour| self.neighbours.get(&Entry::Neighbour(like).place());
        match (entry, address) {
            (Some(entry), _) => (wanted(entry) == Some(&entry)) != removed,
            (None, Some(address)) => wanted(Neighbour::Ip {
                address,
                mac: [0; 6],
            })
            .is_none(),
            (None, None) => false,
        }
    }

    pub fn configure(&mut self, network: Network) {
        let old = std::mem::replace(&mut self.network, network);
        if old.own_blocks != self.network.own_blocks {
            self.dirty.insert(Owner::Node);
        }
        self.known &= Network {
            own_blocks: self.network.own_blocks.clone(),
            ..old
        } == self.network;
    }

    /// Returns the peer as it was.
    pub fn set_peer(&mut self, name: &str, peer: Option<Peer>) -> Option<Peer> {
        let (old, had_tunnel) = (self.peers.remove(name), self.tunnelled_peers > 0);
        let tunnels =
            |peer: &Option<Peer>| usize::from(peer.as_ref().and_then(Peer::tunnel_end).is_some());
        self.tunnelled_peers = self.tunnelled_peers + tunnels(&peer) - tunnels(&old);
        self.known &= had_tunnel == (self.tunnelled_peers > 0);
        if old != peer {
            self.dirty.insert(Owner::Peer(name.to_owned()));
        }
        self.peers.extend(peer.map(|peer| (name.to_owned(), peer)));
        old
    }

    pub fn set_pod(&mut self, link: &str, addresses: Option<Vec<IpAddr>>) {
        self.pods.remove(link);
        self.pods
            .extend(addresses.map(|addresses| (link.to_owned(), addresses)));
        self.dirty.insert(Owner::Pod(link.to_owned()));
    }

    /// The kernel drops a link's routes without notice when the link goes down.
    pub fn renew_pod(&mut self, link: &str) {
        if self.pods.contains_key(link) {
            self.installed.remove(&Owner::Pod(link.to_owned()));
            self.dirty.insert(Owner::Pod(link.to_owned()));
        }
    }

    pub fn has_pod(&self, link: &str) -> bool {
        self.installed
            .get(&Owner::Pod(link.to_owned()))
            .is_some_and(|entries| !entries.iter().any(|entry| self.refused.contains(entry)))
    }

    pub fn apply(&mut self, routing: &mut Routing) -> Outcome {
        let mut outcome = Outcome::default();
        let before = if self.known {
            Ok(self
                .dirty
                .iter()
                .filter_map(|owner| self.installed.remove(owner))
                .flatten()
                .collect())
        } else {
            outcome.read_back = true;
            self.read_back(routing, &mut outcome)
        };
        match before {
            Ok(before) => self.write(routing, &before, &mut outcome),
            Err(error) => outcome.failures.push(error.to_string()),
        }
        self.known = outcome.failures.is_empty();
        outcome
    }

    fn read_back(
        &mut self,
        routing: &mut Routing,
        outcome: &mut Outcome,
    ) -> Result<HashSet<Entry>, Error> {
        self.links = routing
            .links()?
            .into_iter()
            .map(|link| (link.name, link.index))
            .collect();
        match forward(&self.network, &self.links) {
            Ok(written) => outcome.written += usize::from(written),
            Err(error) => outcome.failures.push(error.to_string()),
        }
        match tunnel::ensure(
            routing,
            &self.network,
            self.tunnelled_peers > 0,
            &mut self.links,
        ) {
            Ok(written) => outcome.written += usize::from(written),
            Err(error) => outcome.failures.push(error.to_string()),
        }
        let mut found: HashSet<_> = routing
            .routes()?
            .into_iter()
            .filter(|route| route.protocol == ROUTE_OWNER)
            .map(Entry::Route)
            .collect();
        found.extend(
            routing
                .source_rules()?
                .into_iter()
                .filter(|rule| rule.protocol == ROUTE_OWNER)
                .map(Entry::Rule),
        );
        if let Some(tunnel) = self.links.get(TUNNEL_LINK) {
            found.extend(
                routing
                    .neighbours(*tunnel)?
                    .into_iter()
                    .map(Entry::Neighbour),
            );
        }
        self.installed.clear();
        self.neighbours.clear();
        self.dirty = self
            .peers
            .keys()
            .cloned()
            .map(Owner::Peer)
            .chain(self.pods.keys().cloned().map(Owner::Pod))
            .chain([Owner::Node])
            .collect();
        Ok(found)
    }

    fn entries(&self, routing: &mut Routing, owner: &Owner) -> Result<Vec<Entry>, Error> {
        Ok(match owner {
            Owner::Node => entries::of_node(&self.network, &self.links),
            Owner::Peer(name) => self
                .peers
                .get(name)
                .map(|peer| entries::of_peer(&self.network, &self.links, name, peer))
                .unwrap_or_default(),
            Owner::Pod(name) => match self.pods.get(name) {
                Some(addresses) => routing
                    .link_if_present(name)?
                    .filter(|link| link.up)
                    .map(|link| entries::of_pod(link.index, addresses))
                    .unwrap_or_default(),
                None => Vec::new(),
            },
        })
    }

    /// One entry that the kernel refuses does not hold back the others.
    fn write(&mut self, routing: &mut Routing, before: &HashSet<Entry>, outcome: &mut Outcome) {
        let (mut wanted, mut results) = (Vec::new(), Vec::new());
        for owner in std::mem::take(&mut self.dirty) {
            match self.entries(routing, &owner) {
                Ok(entries) if entries.is_empty() => {}
                Ok(entries) => {
                    wanted.extend(&entries);
                    self.installed.insert(owner, entries);
                }
                Err(error) => results.push(Err(error)),
            }
        }
        self.refused.clear();
        let tunnel = self.links.get(TUNNEL_LINK).copied().unwrap_or_default();
        let neighbour = |entry: &Entry| {
            if let Entry::Neighbour(neighbour) = entry {
                Some((entry.place(), *neighbour))
            } else {
                None
            }
        };
        before
            .iter()
            .filter_map(neighbour)
            .for_each(|(place, _)| _ = self.neighbours.remove(&place));
        self.neighbours.extend(wanted.iter().filter_map(neighbour));
        let places: HashSet<_> = wanted.iter().map(Entry::place).collect();
        for entry in before
            .iter()
            .filter(|entry| !places.contains(&entry.place()))
        {
            results.push(match entry {
                Entry::Neighbour(neighbour) => routing.delete_neighbour(tunnel, neighbour),
                Entry::Route(route) => routing.delete_route(route),
                Entry::Rule(rule) => routing.delete_source_rule(rule),
            });
        }
        for entry in wanted.iter().filter(|entry| !before.contains(entry)) {
            results.push(match entry {
                Entry::Neighbour(neighbour) => routing.set_neighbour(tunnel, neighbour),
                Entry::Route(route) => routing.set_route(route),
                Entry::Rule(rule) => routing.add_source_rule(rule),
            });
            self.refused
                .extend(results.last().is_some_and(Result::is_err).then_some(*entry));
        }
        outcome.written += results.len();
        // A pod's link may go at any moment, and its lease follows.
        outcome.failures.extend(
            results
                .into_iter()
                .filter_map(Result::err)
                .filter(|error| error.errno != Errno::NODEV)
                .map(|error| error.to_string()),
        );
    }
}

/// Turns forwarding on for the families that have a pool. Returns whether it was off.
fn forward(network: &Network, links: &Links) -> Result<bool, sysctl::Error> {
    const V6: &str = "net/ipv6/conf/all/forwarding";
    let has_pool = |v4: bool| {
        network
            .pools
            .iter()
            .any(|(range, _)| range.addr().is_ipv4() == v4)
    };
    let mut written = has_pool(true) && sysctl::ensure("net/ipv4/ip_forward", "1")?;
    if has_pool(false) && sysctl::get(V6).as_deref() != Some("1") {
        // A router ignores advertisements unless told otherwise, and would lose its default route.
        for setting in links
            .keys()
            .map(|link| format!("net/ipv6/conf/{link}/accept_ra"))
        {
            if sysctl::get(&setting).as_deref() == Some("1") {
                sysctl::ensure(&setting, "2")?;
            }
        }
        written |= sysctl::ensure(V6, "1")?;
    }
    Ok(written)
}
