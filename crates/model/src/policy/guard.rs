//! A local pod's policies, flattened into what a packet filter can test.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Direction, Peer, PodSet, Ports, Rule, Scope, resolve};
use crate::net::Protocol;
use crate::objects::NamedPort;
use crate::objects::labels::LabelSelector;

/// Pods that some rule names: their addresses, or with a port name, their addresses and ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IpSet {
    pub peer: Peer,
    pub named_port: Option<(Protocol, String)>,
}

/// One way through. An empty field matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Match {
    pub group: Option<Arc<IpSet>>,
    /// The first and the last.
    pub addresses: Option<(IpAddr, IpAddr)>,
    pub ports: Option<(Protocol, u16, u16)>,
}

/// The allowances of one rule. Pods that it selects share them, unless a port's name means
/// something else to each.
pub type PolicyRule = Arc<BTreeSet<Match>>;

/// What a local pod may receive and send. `None` is everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodPolicy {
    pub ingress: Option<BTreeSet<PolicyRule>>,
    pub egress: Option<BTreeSet<PolicyRule>>,
    /// The protocols by which it may reach the built-in DNS.
    pub dns: Vec<Protocol>,
    /// A pod can always reach itself, through a Service too.
    pub own: Vec<IpAddr>,
}

impl PodPolicy {
    pub fn passages(&self, direction: Direction) -> Option<&BTreeSet<PolicyRule>> {
        if direction == Direction::Ingress {
            self.ingress.as_ref()
        } else {
            self.egress.as_ref()
        }
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &Arc<IpSet>> {
        self.ingress
            .iter()
            .chain(&self.egress)
            .flatten()
            .flat_map(|passage| passage.iter())
            .filter_map(|allowance| allowance.group.as_ref())
    }
}

/// The stretches of `range` between its holes.
fn stretches(range: IpNet, holes: &[IpNet]) -> Vec<(IpAddr, IpAddr)> {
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
        all.extend((start < first).then(|| (address(start), address(first - 1))));
        next = last.checked_add(1).map(|after| after.max(start));
    }
    all.extend(
        next.filter(|start| *start <= end)
            .map(|start| (address(start), address(end))),
    );
    all
}

fn group(peer: &Peer, named_port: Option<(Protocol, String)>) -> Match {
    let peer = peer.clone();
    Match {
        group: Some(Arc::new(IpSet { peer, named_port })),
        ..Match::default()
    }
}

fn on_any_port(peer: Option<&Peer>) -> Vec<Match> {
    match peer {
        None => vec![Match::default()],
        Some(Peer::Block { range, except }) => stretches(*range, except)
            .into_iter()
            .map(|stretch| Match {
                addresses: Some(stretch),
                ..Match::default()
            })
            .collect(),
        Some(pods) => vec![group(pods, None)],
    }
}

/// `own_ports` are the local pod's, for ingress. For egress a port's name is the peer's to resolve.
pub fn passage(rule: &Rule, own_ports: Option<&[NamedPort]>) -> PolicyRule {
    let any_pod = Peer::Pods(PodSet {
        scope: Scope::Selected(LabelSelector::default()),
        pods: LabelSelector::default(),
    });
    let peers: Vec<_> = rule
        .peers
        .as_ref()
        .map_or(vec![None], |peers| peers.iter().map(Some).collect());
    let mut all = BTreeSet::new();
    for peer in peers {
        let bases = on_any_port(peer);
        let on = |ports| {
            bases.iter().map(move |base| Match {
                ports: Some(ports),
                ..base.clone()
            })
        };
        if rule.ports.is_none() {
            all.extend(bases.clone());
        }
        for ports in rule.ports.iter().flatten() {
            match (ports, own_ports) {
                (Ports::Range(protocol, first, last), _) => {
                    all.extend(on((*protocol, *first, *last)))
                }
                (Ports::Named(protocol, name), Some(own)) => all.extend(
                    resolve(own, *protocol, name).flat_map(|port| on((*protocol, port, port))),
                ),
                (Ports::Named(protocol, name), None) => all.extend([Match {
                    ports: Some((*protocol, 0, u16::MAX)),
                    ..group(peer.unwrap_or(&any_pod), Some((*protocol, name.clone())))
                }]),
            }
        }
    }
    Arc::new(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::nth;
    use crate::policy::Party;

    #[test]
    fn the_stretches_hold_what_the_block_does() {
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
            let (found, block) = (stretches(range, &except), Peer::Block { range, except });
            for address in (0..64).filter_map(|offset| nth(range, offset)) {
                let covering = found
                    .iter()
                    .filter(|(first, last)| (*first..=*last).contains(&address));
                assert_eq!(
                    covering.count(),
                    usize::from(block.holds(&Party { address, pod: None })),
                    "{block:?}"
                );
            }
        }
    }
}
