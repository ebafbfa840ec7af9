//! The controllers. They run inside each write's transaction, so no reader sees a write without
//! its consequences, and nothing is left to catch up on after a crash.

mod builtin;
mod cleanup;
mod endpoints;
mod members;
mod slices;

use std::collections::BTreeSet;

pub use builtin::ensure_builtin;

use crate::kind::Kind;
use crate::registry::Registry;
use crate::status::StatusError;
use crate::store::{Change, SERVICE_NAME_LABEL, key};

/// Each round answers the changes of the one before. Deleting a namespace takes the most: four.
const MAX_ROUNDS: usize = 16;
const MAX_EVENTS: usize = 2000;

pub fn reconcile(registry: &mut Registry) -> Result<(), StatusError> {
    for _ in 0..MAX_ROUNDS {
        let changes = registry.store.changes()[registry.reconciled..].to_vec();
        if changes.is_empty() {
            break;
        }
        registry.reconciled += changes.len();
        let services: BTreeSet<_> = changes
            .iter()
            .flat_map(|change| services_touched(registry, change))
            .collect();
        for service in services {
            endpoints::reconcile(registry.store, &service);
        }
        cleanup::reconcile(registry, &changes)?;
        if changes.iter().any(builtin::is_lost) {
            ensure_builtin(registry)?;
        }
        while let Some(oldest) = registry.store.event_beyond(MAX_EVENTS) {
            registry.store.remove(Kind::Event, &oldest);
        }
    }
    Ok(())
}

/// The keys of the Services whose endpoints may be outdated by `change`.
fn services_touched(registry: &Registry, change: &Change) -> Vec<String> {
    let object = change.object();
    let selecting = |pod| {
        registry
            .store
            .services_selecting(pod)
            .map(|service| service.key.to_string())
    };
    match change.kind {
        Kind::Service | Kind::Endpoints => vec![object.key.to_string()],
        Kind::Pod => change.versions().flat_map(|pod| selecting(pod)).collect(),
        Kind::EndpointSlice if change.new.is_none() => object
            .labels
            .get(SERVICE_NAME_LABEL)
            .map(|name| key(object.namespace(), name))
            .into_iter()
            .collect(),
        Kind::Node
            if members::zone_of(change.old.as_deref())
                != members::zone_of(change.new.as_deref()) =>
        {
            let pods = registry
                .store
                .all(Kind::Pod)
                .filter(|pod| members::node_of(pod) == object.name());
            pods.flat_map(|pod| selecting(pod)).collect()
        }
        _ => Vec::new(),
    }
}
