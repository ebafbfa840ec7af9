//! What a node does with a new connection to each address and port of one Service.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::endpoints::{self, Offers};
use super::{Entry, Targets};
use crate::net::{IpFamily, Protocol};
use crate::objects::Name;

/// What about the node matters to Services.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub zone: Option<String>,
    pub node_port_addresses: Vec<IpAddr>,
}

/// How traffic from pods is told from the rest.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum PodSources {
    #[default]
    Unknown,
    Ranges(Vec<IpNet>),
    Link(String),
    LinkPrefix(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frontend {
    pub address: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}",
            SocketAddr::new(self.address, self.port),
            self.protocol
        )
    }
}

/// The kind of a frontend. Where two Services claim one, the earlier kind wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendType {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Backends {
    /// The Service has no endpoint anywhere.
    Refuse,
    /// It has some, but its policy wants one on this node. A balancer will try another node.
    Drop,
    /// Never empty.
    To(Targets),
}

impl Backends {
    pub fn targets(&self) -> Targets {
        match self {
            Backends::To(targets) => targets.clone(),
            _ => Targets::default(),
        }
    }

    pub fn contains(&self, backend: SocketAddr) -> bool {
        matches!(self, Backends::To(targets) if targets.contains(backend))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Pod,
    ThisNode,
    Outside,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    pub service: Name,
    pub created: i64,
    pub frontend_type: FrontendType,
    pub backends: Backends,
    /// For clients outside the cluster, under `externalTrafficPolicy: Local`.
    pub from_outside: Option<Backends>,
    pub affinity_seconds: Option<u32>,
    /// In order, and none within another.
    pub allowed_sources: Option<Box<[IpNet]>>,
    /// The backends that may be pods of this node, and so may be their own clients.
    pub nearby: Box<[IpAddr]>,
}

impl Dispatch {
    pub fn backends_for(&self, source: Source) -> &Backends {
        self.from_outside
            .as_ref()
            .filter(|_| source == Source::Outside)
            .unwrap_or(&self.backends)
    }

    /// Whether the backend sees the node's address, so that its replies come back this way.
    pub fn masquerades(&self, source: Source) -> bool {
        match (self.frontend_type, &self.from_outside) {
            (FrontendType::ClusterIp, _) => source != Source::Pod,
            (_, None) => true,
            (_, Some(_)) => source == Source::ThisNode,
        }
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        self.allowed_sources
            .as_ref()
            .is_none_or(|ranges| ranges.iter().any(|range| range.contains(&client)))
    }

    /// The targets for most clients, and those for clients outside where they have their own.
    pub fn lanes(&self) -> [Targets; 2] {
        let outside = self.from_outside.as_ref().map(Backends::targets);
        [self.backends.targets(), outside.unwrap_or_default()]
    }

    pub fn leads_to(&self, backend: SocketAddr) -> bool {
        self.backends.contains(backend) || self.backends_for(Source::Outside).contains(backend)
    }
}

fn backends(chosen: Targets, any_at_all: bool) -> Backends {
    match (chosen.is_empty(), any_at_all) {
        (false, _) => Backends::To(chosen),
        (true, true) => Backends::Drop,
        (true, false) => Backends::Refuse,
    }
}

pub fn dispatches(name: &Name, entry: &Entry, node: &NodeView) -> Vec<(Frontend, Dispatch)> {
    dispatches_from(&mut Offers::default(), name, entry, node)
}

pub(super) fn dispatches_from(
    known: &mut Offers,
    name: &Name,
    entry: &Entry,
    node: &NodeView,
) -> Vec<(Frontend, Dispatch)> {
    let mut all = Vec::new();
    let Some(service) = entry.service.as_ref().filter(|service| !service.foreign) else {
        return all;
    };
    let exposure = service.exposure.as_deref().cloned().unwrap_or_default();
    for (cluster_ip, port) in service
        .cluster_ips
        .iter()
        .flat_map(|address| service.ports.iter().map(move |port| (*address, port)))
    {
        let family = IpFamily::of(cluster_ip);
        let offers = known.get(entry, port, family, node);
        let (wide, local) = (endpoints::cluster_wide(&offers), endpoints::local(&offers));
        let nearby = endpoints::nearby(&offers, &wide, &local);
        let to_local = backends(local, !wide.is_empty());
        let to_wide = backends(wide, false);

        let frontend_types = [
            (FrontendType::ClusterIp, &[cluster_ip][..], Some(port.port)),
            (
                FrontendType::NodePort,
                &node.node_port_addresses,
                port.node_port,
            ),
            (
                FrontendType::LoadBalancer,
                &exposure.load_balancer_ips,
                Some(port.port),
            ),
            (
                FrontendType::ExternalIp,
                &exposure.external_ips,
                Some(port.port),
            ),
        ];
        for (frontend_type, addresses, number) in frontend_types {
            for (address, number) in addresses
                .iter()
                .filter(|address| family.holds(**address))
                .filter_map(|address| Some((*address, number?)))
            {
                let internal = frontend_type == FrontendType::ClusterIp;
                let ranges = exposure
                    .source_ranges
                    .as_ref()
                    .filter(|_| frontend_type == FrontendType::LoadBalancer);
                let dispatch = Dispatch {
                    service: name.clone(),
                    created: service.created,
                    frontend_type,
                    backends: if internal && service.internal_local {
                        &to_local
                    } else {
                        &to_wide
                    }
                    .clone(),
                    from_outside: (!internal && service.external_local).then(|| to_local.clone()),
                    affinity_seconds: service.affinity_seconds,
                    allowed_sources: ranges.map(|ranges| allowed_sources(ranges, address, node)),
                    nearby: nearby.as_slice().into(),
                };
                all.push((
                    Frontend {
                        address,
                        protocol: port.protocol,
                        port: number,
                    },
                    dispatch,
                ));
            }
        }
    }
    all
}

/// A node that holds the balancer's address sends from that address, so it counts as the node's.
fn allowed_sources(ranges: &[IpNet], balancer: IpAddr, node: &NodeView) -> Box<[IpNet]> {
    let family = IpFamily::of(balancer);
    let mut ranges: Vec<_> = ranges
        .iter()
        .filter(|range| family.holds(range.addr()))
        .copied()
        .collect();
    if node
        .node_port_addresses
        .iter()
        .any(|own| ranges.iter().any(|range| range.contains(own)))
    {
        ranges.push(balancer.into());
    }
    IpNet::aggregate(&ranges).into()
}
