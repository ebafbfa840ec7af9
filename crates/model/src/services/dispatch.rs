//! What a node does with a new connection to each address and port of one Service.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::endpoints::{self, SliceCache};
use super::{Entry, NodeView, Targets};
use crate::net::{Frontend, IpFamily};
use crate::objects::{Name, Service, ServicePort};

/// Where two Services claim one frontend, the earlier type wins.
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

    /// Whether the type of frontend and its traffic policy call for SNAT. The node's `Settings`
    /// have the last word.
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

    /// The endpoints for every client that `external_targets` does not serve.
    pub fn targets(&self) -> Targets {
        self.backends.targets()
    }

    /// The endpoints for clients outside the cluster, where they have their own.
    pub fn external_targets(&self) -> Targets {
        let backends = self.from_outside.as_ref();
        backends.map(Backends::targets).unwrap_or_default()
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
    dispatches_from(&mut SliceCache::default(), name, entry, node)
}

pub(super) fn dispatches_from(
    cache: &mut SliceCache,
    name: &Name,
    entry: &Entry,
    node: &NodeView,
) -> Vec<(Frontend, Dispatch)> {
    let mut all = Vec::new();
    let Some(service) = entry.service.as_ref().filter(|service| !service.foreign) else {
        return all;
    };
    let exposure = service.exposure.as_deref();
    let source_ranges = exposure.and_then(|exposure| exposure.source_ranges.as_ref());
    for cluster_ip in &service.cluster_ips {
        for port in &service.ports {
            let slices = cache.get(entry, port, IpFamily::of(*cluster_ip), node);
            let (wide, local) = (endpoints::cluster_wide(&slices), endpoints::local(&slices));
            let nearby = endpoints::nearby(&slices, &wide, &local);
            let to_local = backends(local, !wide.is_empty());
            let to_wide = backends(wide, false);
            for (frontend_type, frontend) in frontends(service, cluster_ip, port, node) {
                let internal = frontend_type == FrontendType::ClusterIp;
                let stays_local = internal && service.internal_local;
                let dispatch = Dispatch {
                    service: name.clone(),
                    created: service.created,
                    frontend_type,
                    backends: if stays_local { &to_local } else { &to_wide }.clone(),
                    from_outside: (!internal && service.external_local).then(|| to_local.clone()),
                    affinity_seconds: service.affinity_seconds,
                    allowed_sources: source_ranges
                        .filter(|_| frontend_type == FrontendType::LoadBalancer)
                        .map(|ranges| allowed_sources(ranges, frontend.address, node)),
                    nearby: nearby.as_slice().into(),
                };
                all.push((frontend, dispatch));
            }
        }
    }
    all
}

/// Everywhere that one port of a Service answers, in the family of `cluster_ip`.
fn frontends(
    service: &Service,
    cluster_ip: &IpAddr,
    port: &ServicePort,
    node: &NodeView,
) -> Vec<(FrontendType, Frontend)> {
    let mut all = Vec::new();
    let mut add = |frontend_type, addresses: &[IpAddr], number| {
        let of_family = addresses
            .iter()
            .filter(|it| it.is_ipv4() == cluster_ip.is_ipv4());
        for address in of_family {
            let frontend = Frontend {
                address: *address,
                protocol: port.protocol,
                port: number,
            };
            all.push((frontend_type, frontend));
        }
    };
    add(FrontendType::ClusterIp, &[*cluster_ip], port.port);
    if let Some(number) = port.node_port {
        add(FrontendType::NodePort, &node.node_port_addresses, number);
    }
    if let Some(exposure) = &service.exposure {
        add(
            FrontendType::LoadBalancer,
            &exposure.load_balancer_ips,
            port.port,
        );
        add(FrontendType::ExternalIp, &exposure.external_ips, port.port);
    }
    all
}

/// A node that has the load balancer's address on a link uses it as the source of its own
/// connections to it. So where the ranges admit the node, that address is admitted too.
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
