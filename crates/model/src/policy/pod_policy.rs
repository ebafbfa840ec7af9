//! A local pod's policies, flattened into what a packet filter can test.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::ip_sets::{IpSet, Member};
use super::spec::{Direction, Peer, PodSet, Ports, Rule, Scope, port_numbers};
use crate::net::{Frontend, Protocol};
use crate::objects::NamedPort;
use crate::objects::labels::LabelSelector;

/// One kind of packet that a rule admits. An empty field matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Match {
    /// The peer is in this set.
    pub ip_set: Option<Arc<IpSet>>,
    /// The peer is between the first and the last of these, inclusive.
    pub addresses: Option<(IpAddr, IpAddr)>,
    /// The protocol, with the first and the last destination port.
    pub ports: Option<(Protocol, u16, u16)>,
}

/// The matches of one rule. The pods that it selects share them, unless a port's name means
/// something else to each.
pub type PolicyRule = Arc<BTreeSet<Match>>;

/// What an isolated local pod may receive and send.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodPolicy {
    /// `None` if no policy isolates the pod in that direction.
    pub ingress: Option<BTreeSet<PolicyRule>>,
    pub egress: Option<BTreeSet<PolicyRule>>,
    /// Where it may reach the built-in DNS.
    pub dns: Vec<Frontend>,
    /// Its own addresses. A pod can always reach itself, through a Service too.
    pub own: Vec<IpAddr>,
}

impl Match {
    fn of_ip_set(peer: &Peer, named_port: Option<(Protocol, String)>) -> Match {
        let peer = peer.clone();
        Match {
            ip_set: Some(Arc::new(IpSet { peer, named_port })),
            ..Match::default()
        }
    }

    /// The same test that the kernel makes. `is_member` looks into a set.
    pub(super) fn admits(
        &self,
        peer: IpAddr,
        protocol: Protocol,
        port: u16,
        is_member: impl Fn(&IpSet, Member) -> bool,
    ) -> bool {
        let in_ports = |(own, first, last)| own == protocol && (first..=last).contains(&port);
        let in_set = |set: &IpSet| {
            let member = Member {
                address: peer,
                port: set.named_port.as_ref().map(|_| port),
            };
            is_member(set, member)
        };
        self.ports.is_none_or(in_ports)
            && (self.addresses).is_none_or(|(first, last)| (first..=last).contains(&peer))
            && self.ip_set.as_deref().is_none_or(in_set)
    }
}

impl PodPolicy {
    pub fn rules(&self, direction: Direction) -> Option<&BTreeSet<PolicyRule>> {
        match direction {
            Direction::Ingress => self.ingress.as_ref(),
            Direction::Egress => self.egress.as_ref(),
        }
    }

    pub(super) fn matches(&self, direction: Direction) -> impl Iterator<Item = &Match> {
        let rules = self.rules(direction).into_iter().flatten();
        rules.flat_map(|rule| rule.iter())
    }

    /// Each set once for every match that names it.
    pub(super) fn ip_sets(&self) -> impl Iterator<Item = &Arc<IpSet>> {
        let matches = Direction::BOTH.into_iter().flat_map(|it| self.matches(it));
        matches.filter_map(|it| it.ip_set.as_ref())
    }
}

/// The intervals of an ipBlock's `range` between its exceptions, each as its first and last
/// address.
fn intervals(range: IpNet, holes: &[IpNet]) -> Vec<(IpAddr, IpAddr)> {
    let number = |address| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let address = |number: u128| match range {
        IpNet::V4(_) => IpAddr::V4((number as u32).into()),
        IpNet::V6(_) => IpAddr::V6(number.into()),
    };
    let inside = holes.iter().filter(|hole| range.contains(*hole));
    let holes: BTreeSet<_> = inside
        .map(|hole| (number(hole.network()), number(hole.broadcast())))
        .collect();
    let (mut next, end, mut all) = (
        Some(number(range.network())),
        number(range.broadcast()),
        Vec::new(),
    );
    for (first, last) in holes {
        let Some(start) = next else { break };
        if start < first {
            all.push((address(start), address(first - 1)));
        }
        next = last.checked_add(1).map(|after| after.max(start));
    }
    all.extend(
        next.filter(|start| *start <= end)
            .map(|start| (address(start), address(end))),
    );
    all
}

fn on_any_port(peer: Option<&Peer>) -> Vec<Match> {
    let of_interval = |interval| Match {
        addresses: Some(interval),
        ..Match::default()
    };
    match peer {
        None => vec![Match::default()],
        Some(Peer::Block { range, except }) => intervals(*range, except)
            .into_iter()
            .map(of_interval)
            .collect(),
        Some(pods) => vec![Match::of_ip_set(pods, None)],
    }
}

/// `own_ports` are the local pod's, for ingress. For egress a port's name is the peer's to resolve.
pub(super) fn flatten(rule: &Rule, own_ports: Option<&[NamedPort]>) -> PolicyRule {
    let any_pod = Peer::Pods(PodSet {
        scope: Scope::Selected(LabelSelector::default()),
        pods: LabelSelector::default(),
    });
    let peers = match &rule.peers {
        Some(peers) => peers.iter().map(Some).collect(),
        None => vec![None],
    };
    let mut all = BTreeSet::new();
    for peer in peers {
        let bases = on_any_port(peer);
        let Some(ports) = &rule.ports else {
            all.extend(bases);
            continue;
        };
        let on = |ports| {
            bases.iter().map(move |base| Match {
                ports: Some(ports),
                ..base.clone()
            })
        };
        for ports in ports {
            match (ports, own_ports) {
                (Ports::Range(protocol, first, last), _) => {
                    all.extend(on((*protocol, *first, *last)));
                }
                (Ports::Named(protocol, name), Some(own)) => {
                    for port in port_numbers(own, *protocol, name) {
                        all.extend(on((*protocol, port, port)));
                    }
                }
                (Ports::Named(protocol, name), None) => {
                    let named_port = Some((*protocol, name.clone()));
                    all.insert(Match {
                        ports: Some((*protocol, 0, u16::MAX)),
                        ..Match::of_ip_set(peer.unwrap_or(&any_pod), named_port)
                    });
                }
            }
        }
    }
    Arc::new(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::nth;

    #[test]
    fn the_intervals_hold_what_the_block_does() {
        let mut random = fastrand::Rng::with_seed(9);
        let ranges = [
            "0.0.0.0/26",
            "255.255.255.192/26",
            "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffc0/122",
        ];
        for round in 0..900 {
            let range: IpNet = ranges[round % 3].parse().unwrap();
            let hole = |random: &mut fastrand::Rng| {
                let length = range.max_prefix_len() - random.u8(0..6);
                IpNet::new_assert(nth(range, random.u128(0..64)).unwrap(), length).trunc()
            };
            let except: Vec<_> = (0..random.u8(0..6)).map(|_| hole(&mut random)).collect();
            let (found, block) = (intervals(range, &except), Peer::Block { range, except });
            for address in (0..64).filter_map(|offset| nth(range, offset)) {
                let covering = found
                    .iter()
                    .filter(|(first, last)| (*first..=*last).contains(&address));
                assert_eq!(
                    covering.count(),
                    usize::from(block.holds(address, None)),
                    "{block:?}"
                );
            }
        }
    }
}
