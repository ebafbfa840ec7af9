//! Deletes what belonged to a deleted namespace or owner, and keeps addresses and ranges while
//! Services use them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::allocation::{address, number, usable};
use crate::kind::Kind;
use crate::registry::{DeleteOptions, Registry, Subresource, is_permanent, timestamp};
use crate::schema::Zeroed;
use crate::status::StatusError;
use crate::store::{Change, Object, key};

const RANGE_FINALIZER: &str = "networking.k8s.io/service-cidr-finalizer";

pub fn reconcile(registry: &mut Registry, changes: &[Change]) -> Result<(), StatusError> {
    let mut namespaces = BTreeSet::new();
    let mut ranges_touched = false;
    for change in changes {
        let (object, removed) = (change.object(), change.new.is_none());
        if removed {
            delete_dependents(registry, object)?;
        }
        match change.kind {
            Kind::Namespace => {
                namespaces.insert(object.name());
            }
            Kind::ServiceCidr => ranges_touched = true,
            Kind::IpAddress if removed => {
                restore_if_in_use(registry, object);
                ranges_touched = true;
            }
            _ if removed => {
                namespaces.insert(object.namespace());
            }
            _ => {}
        }
    }
    for name in namespaces {
        if let Some(namespace) = registry
            .store
            .get(Kind::Namespace, name)
            .filter(|namespace| namespace.terminating)
        {
            empty_namespace(registry, &namespace)?;
        }
    }
    if ranges_touched {
        for range in registry
            .store
            .all(Kind::ServiceCidr)
            .cloned()
            .collect::<Vec<_>>()
        {
            reconcile_service_cidr(registry, &range)?;
        }
    }
    Ok(())
}

/// A dependent that has another owner stays until that one is deleted too.
fn delete_dependents(registry: &mut Registry, owner: &Object) -> Result<(), StatusError> {
    let value = owner.value();
    let uid = value["metadata"]["uid"].text();
    for (kind, dependent) in registry.store.dependents_of(uid) {
        // A namespace that may not be deleted must not hold up its owner's deletion.
        if dependent.owners.len() == 1 && !is_permanent(kind, &dependent.key) {
            registry.delete(kind, &dependent.key, &DeleteOptions::default())?;
        }
    }
    registry.orphan_dependents(uid);
    Ok(())
}

/// Without its IPAddress, a Service's address would be given out a second time.
fn restore_if_in_use(registry: &mut Registry, record: &Object) {
    let value = record.value();
    let parent = &value["spec"]["parentRef"];
    let service = registry.get(
        Kind::Service,
        &key(parent["namespace"].text(), parent["name"].text()),
    );
    let is_this =
        |text: &Value| crate::allocation::parse_lenient(text.text()) == record.name().parse().ok();
    if service.is_some_and(|service| service["spec"]["clusterIPs"].items().iter().any(is_this))
        && registry.store.get(Kind::IpAddress, &record.key).is_none()
    {
        registry.store.put(Kind::IpAddress, value);
    }
}

fn empty_namespace(registry: &mut Registry, namespace: &Object) -> Result<(), StatusError> {
    let prefix = format!("{}/", namespace.name());
    let mut empty = true;
    for kind in registry
        .store
        .kinds
        .iter()
        .filter(|kind| kind.resource().namespaced)
    {
        for object in registry
            .store
            .objects(kind)
            .scan(&prefix, "")
            .cloned()
            .collect::<Vec<_>>()
        {
            empty &= !object.terminating
                && registry
                    .delete(kind, &object.key, &DeleteOptions::default())?
                    .is_gone;
        }
    }
    let mut value = namespace.value();
    if empty && value["metadata"]["finalizers"].is_null() {
        registry.store.remove(Kind::Namespace, &namespace.key);
    } else if empty && value["spec"].unset("finalizers").is_some() {
        registry.store.put(Kind::Namespace, value);
    }
    Ok(())
}

fn reconcile_service_cidr(registry: &mut Registry, range: &Object) -> Result<(), StatusError> {
    let old = range.value();
    let mut new = old.clone();
    let mut finalizers = old["metadata"]["finalizers"].items().to_vec();
    let needed = !range.terminating || is_relied_on(registry, range);
    if !needed {
        finalizers.retain(|finalizer| finalizer != RANGE_FINALIZER);
    } else if !range.terminating && !finalizers.contains(&RANGE_FINALIZER.into()) {
        finalizers.push(RANGE_FINALIZER.into());
    }
    new["metadata"].set(
        "finalizers",
        if finalizers.is_empty() {
            Value::Null
        } else {
            finalizers.into()
        },
    );
    let (status, reason, message) = if range.terminating {
        (
            "False",
            "Terminating",
            "Services still have addresses in this range",
        )
    } else {
        ("True", "", "The range is ready")
    };
    if old["status"]["conditions"][0]["status"] != status {
        new["status"]["conditions"] = json!([{
            "type": "Ready",
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": timestamp(0),
        }]);
    }
    registry
        .update(Kind::ServiceCidr, Subresource::Status, new, &old)
        .map(drop)
}

fn is_relied_on(registry: &Registry, range: &Object) -> bool {
    let others: Vec<_> = registry
        .store
        .all(Kind::ServiceCidr)
        .filter(|other| !other.terminating)
        .flat_map(|other| other.ranges())
        .collect();
    let mut taken = range
        .ranges()
        .iter()
        .flat_map(|net| registry.store.addresses.within(usable(*net)))
        .map(address);
    taken.any(|taken| {
        !others
            .iter()
            .any(|other| usable(**other).contains(&number(taken)))
    })
}
