//! Judges a connection from the API's objects, for `explain`.

use std::net::IpAddr;

use super::spec::{Direction, Policy, Ports, Rule, port_numbers};
use crate::net::Protocol;
use crate::objects::labels::Labels;
use crate::objects::{Name, NamedPort};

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

impl Rule {
    /// `server` is the end that listens, whose names the ports are.
    pub fn allows(&self, peer: &Party, server: &Party, protocol: Protocol, port: u16) -> bool {
        let pod = peer.pod.map(|pod| crate::pods::Identity {
            namespace: pod.namespace,
            namespace_labels: Some(pod.namespace_labels),
            labels: pod.labels,
            named_ports: pod.named_ports,
        });
        let covers = |ports: &Ports| match ports {
            Ports::Range(own, first, last) => *own == protocol && (*first..=*last).contains(&port),
            Ports::Named(own, name) => {
                *own == protocol
                    && server.pod.is_some_and(|pod| {
                        port_numbers(pod.named_ports, protocol, name).any(|number| number == port)
                    })
            }
        };
        self.peers.as_ref().is_none_or(|peers| {
            peers
                .iter()
                .any(|candidate| candidate.holds(peer.address, pod.as_ref()))
        }) && self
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
