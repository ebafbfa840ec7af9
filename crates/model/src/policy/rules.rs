//! A policy's rules, in the form that a packet filter can test.
//!
//! However long a rule's lists are, it has a few matches for its peers and a few for its ports.
//! Nothing in it depends on the pod that it guards, so all the pods of a policy share its rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::intervals::{self, Intervals};
use super::ip_sets::{IpSet, Member, Selection};
use super::spec::{Direction, Peer, PodSet, Ports, Rule, Scope};
use crate::net::{Frontend, Protocol};
use crate::objects::labels::LabelSelector;

/// Up to this many selectors of a rule have an IP set each, which other rules can share. More get
/// one set together, so that a packet takes one look-up.
const MAX_SEPARATE_SELECTORS: usize = 4;

/// One direction of one policy.
pub type PolicyRules = Arc<[PolicyRule]>;

/// Admits a packet that has any of the peers and any of the ports.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyRule {
    /// The place, in the policy's `ingress` or `egress`, of the rule that this comes from.
    pub index: usize,
    pub peers: Vec<PeerMatch>,
    pub ports: Vec<PortMatch>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PeerMatch {
    Any,
    Addresses(Arc<Intervals<IpAddr>>),
    Pods(Arc<IpSet>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum PortMatch {
    /// Every protocol, with ports or without.
    Any,
    Numbers(Protocol, Intervals<u16>),
    /// The set has the destination's address and port.
    Named(Protocol, Arc<IpSet>),
}

/// Looks into an IP set.
pub(super) type IsMember<'a> = &'a dyn Fn(&IpSet, Member) -> bool;

impl PolicyRule {
    /// The same test that the kernel makes. `server` is `None` for any other protocol than those
    /// that a policy can name.
    pub(super) fn admits(
        &self,
        peer: IpAddr,
        server: Option<Frontend>,
        is_member: IsMember,
    ) -> bool {
        let member = |address, port| Member { address, port };
        let has_peer = |wanted: &PeerMatch| match wanted {
            PeerMatch::Any => true,
            PeerMatch::Addresses(addresses) => addresses.contains(peer),
            PeerMatch::Pods(set) => is_member(set, member(peer, None)),
        };
        let has_port = |wanted: &PortMatch| match (wanted, server) {
            (PortMatch::Any, _) => true,
            (_, None) => false,
            (PortMatch::Numbers(protocol, ports), Some(server)) => {
                *protocol == server.protocol && ports.contains(server.port)
            }
            (PortMatch::Named(protocol, set), Some(server)) => {
                *protocol == server.protocol
                    && is_member(set, member(server.address, Some(server.port)))
            }
        };
        self.ports.iter().any(has_port) && self.peers.iter().any(has_peer)
    }

    pub fn ip_sets(&self) -> impl Iterator<Item = &Arc<IpSet>> {
        let of_peers = self.peers.iter().filter_map(|peer| match peer {
            PeerMatch::Pods(set) => Some(set),
            _ => None,
        });
        of_peers.chain(self.ports.iter().filter_map(|port| match port {
            PortMatch::Named(_, set) => Some(set),
            _ => None,
        }))
    }

    pub(super) fn ip_sets_mut(&mut self) -> impl Iterator<Item = &mut Arc<IpSet>> {
        let of_peers = self.peers.iter_mut().filter_map(|peer| match peer {
            PeerMatch::Pods(set) => Some(set),
            _ => None,
        });
        of_peers.chain(self.ports.iter_mut().filter_map(|port| match port {
            PortMatch::Named(_, set) => Some(set),
            _ => None,
        }))
    }
}

/// A rule's peers, sorted by kind.
struct Peers {
    selectors: BTreeSet<PodSet>,
    addresses: Arc<Intervals<IpAddr>>,
}

impl Peers {
    fn of(peers: &[Peer]) -> Self {
        let (mut selectors, mut addresses) = (BTreeSet::new(), Vec::new());
        for peer in peers {
            match peer {
                Peer::Pods(selector) => _ = selectors.insert(selector.clone()),
                Peer::Block { range, except } => {
                    addresses.extend(intervals::of_block(*range, except));
                }
            }
        }
        Peers {
            selectors,
            addresses: Arc::new(addresses.into_iter().collect()),
        }
    }

    fn every_pod() -> Self {
        Peers::of(&[Peer::Pods(PodSet {
            scope: Scope::Selected(LabelSelector::default()),
            pods: LabelSelector::default(),
        })])
    }

    fn selection(&self) -> Selection {
        Selection::Peers(self.selectors.clone(), self.addresses.clone())
    }

    fn matches(&self) -> Vec<PeerMatch> {
        let pods = |selectors| {
            PeerMatch::Pods(IpSet::new(
                Selection::Peers(selectors, Arc::default()),
                None,
            ))
        };
        let mut all = if self.selectors.len() > MAX_SEPARATE_SELECTORS {
            vec![pods(self.selectors.clone())]
        } else {
            let each = self.selectors.iter();
            each.map(|it| pods([it.clone()].into())).collect()
        };
        if !self.addresses.is_empty() {
            all.push(PeerMatch::Addresses(self.addresses.clone()));
        }
        all
    }
}

fn numbered_ports(ports: &[Ports]) -> Vec<PortMatch> {
    let mut by_protocol = BTreeMap::<_, Vec<_>>::new();
    for port in ports {
        if let Ports::Range(protocol, first, last) = port {
            let ranges = by_protocol.entry(*protocol).or_default();
            ranges.push((*first, *last));
        }
    }
    let each = by_protocol.into_iter();
    each.map(|(protocol, ranges)| PortMatch::Numbers(protocol, ranges.into_iter().collect()))
        .collect()
}

/// `servers` gives the pods whose containers say what the names mean.
fn named_ports(ports: &[Ports], servers: impl Fn() -> Selection) -> Vec<PortMatch> {
    let mut by_protocol = BTreeMap::<_, BTreeSet<_>>::new();
    for port in ports {
        if let Ports::Named(protocol, name) = port {
            let names = by_protocol.entry(*protocol).or_default();
            names.insert(name.clone());
        }
    }
    let each = by_protocol.into_iter();
    each.map(|names| PortMatch::Named(names.0, IpSet::new(servers(), Some(names))))
        .collect()
}

/// `rules` are those of a policy in `namespace`.
pub(super) fn compile(namespace: &str, direction: Direction, rules: &[Rule]) -> Vec<PolicyRule> {
    let mut all = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        let mut add = |peers: Vec<_>, ports: Vec<_>| {
            if !peers.is_empty() && !ports.is_empty() {
                all.push(PolicyRule {
                    index,
                    peers,
                    ports,
                });
            }
        };
        let peers = rule.peers.as_deref().map(Peers::of);
        let matches = peers.as_ref().map_or(vec![PeerMatch::Any], Peers::matches);
        match (&rule.ports, direction) {
            (None, _) => add(matches, vec![PortMatch::Any]),
            (Some(ports), Direction::Ingress) => {
                let named = named_ports(ports, || Selection::Local(namespace.to_owned()));
                add(matches, [numbered_ports(ports), named].concat());
            }
            // The peer is the server, so a set of its ports has tested the peer as well.
            (Some(ports), Direction::Egress) => {
                add(matches, numbered_ports(ports));
                let servers = peers.unwrap_or_else(Peers::every_pod);
                let named = named_ports(ports, || servers.selection());
                add(vec![PeerMatch::Any], named);
            }
        }
    }
    all
}
