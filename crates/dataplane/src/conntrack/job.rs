//! What the conntrack thread is asked to do.

use std::net::IpAddr;
use std::sync::Arc;

use marline_model::net::Protocol;
use marline_model::objects::Name;
use marline_model::pods::HostPortChange;
use marline_model::policy::Snapshot;
use marline_model::services::{Backends, Dispatch, Frontend, FrontendType, Targets};

pub enum Job {
    /// Delete the entries of a frontend that lead to where it no longer does.
    Frontend {
        frontend: Frontend,
        /// `None` if the frontend is gone.
        now: Option<Arc<Dispatch>>,
        /// `None` if the frontend is new, or what it did before is not known.
        before: Option<Arc<Dispatch>>,
    },
    /// Check every affinity entry against the frontends sent so far, and delete those of any other.
    ResyncAffinity,
    /// Delete every connection from or to these addresses.
    FlushAddresses(Vec<IpAddr>),
    /// Delete every connection that these policies deny.
    FlushDenied(Box<Snapshot>),
    /// Call this once the urgent part of all earlier jobs is done.
    Notify(Box<dyn FnOnce() + Send>),
}

impl Job {
    /// To conntrack, a host port is a node port with one endpoint. Without this job, a UDP flow
    /// that began before the pod did would keep missing it.
    pub fn for_host_port(port: &HostPortChange) -> Job {
        let dispatch = |target| Dispatch {
            service: Name::default(),
            created: 0,
            frontend_type: FrontendType::NodePort,
            backends: Backends::To([target].into_iter().collect()),
            from_outside: None,
            affinity_seconds: None,
            allowed_sources: None,
            nearby: Targets::default(),
            is_one_of_many: false,
        };
        Job::Frontend {
            frontend: port.frontend,
            now: port.now.map(dispatch).map(Arc::new),
            before: None,
        }
    }

    /// A stale UDP flow or affinity entry misleads traffic for as long as it exists. A frontend
    /// with neither has only unanswered connections to delete, which wait for the delayed pass.
    pub(super) fn is_urgent(&self) -> bool {
        let Job::Frontend {
            frontend, before, ..
        } = self
        else {
            return true;
        };
        let had_affinity = before
            .as_ref()
            .is_some_and(|before| before.affinity_seconds.is_some());
        frontend.protocol == Protocol::Udp || had_affinity
    }
}
