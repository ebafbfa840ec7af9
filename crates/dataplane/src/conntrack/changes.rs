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
    pub had_affinity: bool,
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
            self.had_affinity |= before.affinity_seconds.is_some();
            for targets in [Dispatch::targets, Dispatch::external_targets] {
                let remaining = now.as_deref().map(targets).unwrap_or_default();
                self.record_removed(&targets(before), &remaining);
            }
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
