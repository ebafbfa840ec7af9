//! How frontends have changed since the last delayed pass.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use marline_model::services::{Dispatch, Frontend, Targets};

pub type Changes = HashMap<Frontend, FrontendChange>;

/// The sum of one frontend's changes.
#[derive(Default)]
pub struct FrontendChange {
    /// `None` if the frontend is gone.
    pub now: Option<Arc<Dispatch>>,
    /// A client may have an affinity that it must lose. Finding out reads the whole affinity map.
    pub may_have_stale_affinity: bool,
    /// Nothing is known of the connections that it has had so far, so they may lead anywhere.
    pub is_new: bool,
    /// It has changed to `externalTrafficPolicy: Local`, so external clients may have an affinity
    /// for endpoints on other nodes.
    pub became_local: bool,
    pub removed_endpoints: Vec<IpAddr>,
}

impl FrontendChange {
    pub fn record(&mut self, before: Option<&Dispatch>, now: Option<Arc<Dispatch>>) {
        let is_local = |dispatch: &Dispatch| dispatch.from_outside.is_some();
        self.is_new |= before.is_none();
        self.became_local |= now.as_deref().is_some_and(is_local) && !before.is_some_and(is_local);
        if let Some(before) = before {
            for targets in [Dispatch::targets, Dispatch::external_targets] {
                let remaining = now.as_deref().map(targets).unwrap_or_default();
                self.record_removed(&targets(before), &remaining);
            }
            let keeps_affinity = now.as_ref().is_some_and(|it| it.affinity_seconds.is_some());
            self.may_have_stale_affinity |= before.affinity_seconds.is_some()
                && (!keeps_affinity || self.became_local || !self.removed_endpoints.is_empty());
        }
        self.now = now;
    }

    fn record_removed(&mut self, before: &Targets, now: &Targets) {
        for (endpoint, change) in now.changes_since(before) {
            if change < 0 {
                self.removed_endpoints.push(endpoint.ip());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use marline_model::services::{Backends, FrontendType};

    use super::*;

    fn sticky(endpoints: &[u8]) -> Dispatch {
        let target = |last: &u8| SocketAddr::from(([10, 0, 0, *last], 80));
        Dispatch {
            service: Default::default(),
            created: 0,
            frontend_type: FrontendType::NodePort,
            backends: Backends::To(endpoints.iter().map(target).collect()),
            from_outside: None,
            affinity_seconds: Some(60),
            allowed_sources: None,
            nearby: Targets::default(),
            is_one_of_many: false,
        }
    }

    #[test]
    fn the_affinity_map_is_read_only_when_a_client_may_have_to_move() {
        let without_affinity = Dispatch {
            affinity_seconds: None,
            ..sticky(&[1, 2])
        };
        let local = Dispatch {
            from_outside: Some(Backends::Drop),
            ..sticky(&[1, 2])
        };
        for (now, is_read) in [
            (Some(sticky(&[1, 2, 3])), false),
            (Some(sticky(&[1, 3])), true),
            (Some(without_affinity), true),
            (Some(local), true),
            (None, true),
        ] {
            let mut change = FrontendChange::default();
            change.record(Some(&sticky(&[1, 2])), now.clone().map(Arc::new));
            assert_eq!(change.may_have_stale_affinity, is_read, "{now:?}");
        }
    }
}
