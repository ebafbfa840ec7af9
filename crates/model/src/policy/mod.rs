//! NetworkPolicy: which policies bind a pod, and what they let through.

mod guard;
mod planner;

use std::fmt;
use std::net::IpAddr;

pub use guard::{IpSet, Match, PodPolicy, PolicyRule};
use ipnet::IpNet;
pub use planner::{Member, Planner, Update};

use crate::net::Protocol;
use crate::objects::labels::{LabelSelector, Labels};
use crate::objects::{Name, NamedPort};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ingress {
            "ingress"
        } else {
            "egress"
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub subjects: LabelSelector,
    /// `None` leaves the direction alone; no rules deny all of it.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// `None` is everyone.
    pub peers: Option<Vec<Peer>>,
    /// `None` is every port of every protocol.
    pub ports: Option<Vec<Ports>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Peer {
    Pods(PodSet),
    Block { range: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PodSet {
    pub scope: Scope,
    pub pods: LabelSelector,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    Namespace(String),
    Selected(LabelSelector),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ports {
    Range(Protocol, u16, u16),
    Named(Protocol, String),
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Party<'a> {
    pub address: IpAddr,
    pub pod: Option<Identity<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Identity<'a> {
    pub namespace: &'a str,
    pub namespace_labels: &'a Labels,
    pub labels: &'a Labels,
    pub named_ports: &'a [NamedPort],
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }
}

impl PodSet {
    pub fn holds(&self, pod: &Identity) -> bool {
        let in_scope = match &self.scope {
            Scope::Namespace(name) => name == pod.namespace,
            Scope::Selected(selector) => selector.matches(pod.namespace_labels),
        };
        in_scope && self.pods.matches(pod.labels)
    }
}

impl Peer {
    pub fn holds(&self, party: &Party) -> bool {
        match self {
            Peer::Pods(set) => party.pod.is_some_and(|pod| set.holds(&pod)),
            Peer::Block { range, except } => {
                range.contains(&party.address)
                    && !except.iter().any(|hole| hole.contains(&party.address))
            }
        }
    }
}

fn resolve<'a>(
    ports: &'a [NamedPort],
    protocol: Protocol,
    name: &'a str,
) -> impl Iterator<Item = u16> + 'a {
    ports
        .iter()
        .filter(move |port| port.protocol == protocol && *port.name == *name)
        .map(|port| port.port)
}

impl Rule {
    /// `server` is the end that listens, whose names the ports are.
    pub fn allows(&self, peer: &Party, server: &Party, protocol: Protocol, port: u16) -> bool {
        let covers = |ports: &Ports| match ports {
            Ports::Range(own, first, last) => *own == protocol && (*first..=*last).contains(&port),
            Ports::Named(own, name) => {
                *own == protocol
                    && server.pod.is_some_and(|pod| {
                        resolve(pod.named_ports, protocol, name).any(|number| number == port)
                    })
            }
        };
        self.peers
            .as_ref()
            .is_none_or(|peers| peers.iter().any(|candidate| candidate.holds(peer)))
            && self
                .ports
                .as_ref()
                .is_none_or(|ports| ports.iter().any(covers))
    }
}

/// The policies that isolate a pod of `namespace` with `labels` in one direction.
pub fn isolating<'a>(
    policies: impl IntoIterator<Item = (&'a Name, &'a Policy)>,
    namespace: &'a str,
    labels: &'a Labels,
    direction: Direction,
) -> impl Iterator<Item = (&'a Name, &'a [Rule])> {
    let binding = policies.into_iter().filter(move |(name, policy)| {
        name.namespace() == namespace && policy.subjects.matches(labels)
    });
    binding.filter_map(move |(name, policy)| Some((name, policy.rules(direction)?)))
}

/// The built-in DNS passes for a pod of the usual DNS Deployment, so that the usual rule admits it.
pub fn dns_pod() -> (Labels, [NamedPort; 2]) {
    let port = |name: &str, protocol| NamedPort {
        name: name.into(),
        protocol,
        port: 53,
    };
    (
        Labels::from([("k8s-app".to_owned(), "kube-dns".to_owned())]),
        [port("dns", Protocol::Udp), port("dns-tcp", Protocol::Tcp)],
    )
}
