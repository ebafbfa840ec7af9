//! What a node does with a new connection to one address and port of a Service.

use std::net::{IpAddr, SocketAddr};

use super::{SourceRanges, Targets};
use crate::objects::Name;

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
    pub allowed_sources: Option<SourceRanges>,
    /// The backends that may be pods of this node, and so may be their own clients.
    pub nearby: Targets,
    /// The Service has so many frontends that what an endpoint's change costs each of them counts.
    pub is_one_of_many: bool,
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
            .is_none_or(|ranges| ranges.admits(client))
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
