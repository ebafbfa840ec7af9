//! Keeps one Service's Endpoints and EndpointSlices in step with its members.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::members::{self, Member};
use super::slices::{self, Manager};
use crate::allocation::family;
use crate::kind::Kind;
use crate::registry::fill_system_fields;
use crate::schema::Zeroed;
use crate::store::Transaction;

/// Kubernetes truncates Endpoints here; slices hold the rest.
const MAX_ADDRESSES: usize = 1000;
const MANAGED_BY: &str = "endpoints.kubernetes.io/managed-by";

pub fn reconcile(store: &mut Transaction, key: &str) {
    let endpoints = store.get(Kind::Endpoints, key);
    let Some(object) = store.get(Kind::Service, key) else {
        // Endpoints may be written before their Service, so only its deletion removes them.
        let deleted = |change: &crate::store::Change| {
            change.kind == Kind::Service && *change.object().key == *key
        };
        if endpoints.is_some() && store.changes().iter().any(deleted) {
            store.remove(Kind::Endpoints, key);
        }
        return slices::remove(store, key, &[Manager::Selector, Manager::Mirror]);
    };
    let mirrored = endpoints.as_ref().filter(|endpoints| {
        endpoints
            .labels
            .get("endpointslice.kubernetes.io/skip-mirror")
            != Some("true")
    });
    if object.selector().is_none() && mirrored.is_none() {
        return slices::remove(store, key, &[Manager::Selector, Manager::Mirror]);
    }
    let service = object.value();
    if service["spec"]["type"] == "ExternalName" {
        slices::remove(store, key, &[Manager::Selector, Manager::Mirror]);
    } else if let Some(selector) = object.selector() {
        let members = members::selected(store, &service, selector);
        write_endpoints(
            store,
            &service,
            endpoints.map(|endpoints| endpoints.value()),
            &members,
        );
        slices::remove(store, key, &[Manager::Mirror]);
        slices::write(store, Manager::Selector, &service, members);
    } else if let Some(endpoints) = mirrored.map(|endpoints| endpoints.value()) {
        slices::remove(store, key, &[Manager::Selector]);
        slices::write(
            store,
            Manager::Mirror,
            &endpoints,
            members::listed(&endpoints),
        );
    }
}

fn write_endpoints(
    store: &mut Transaction,
    service: &Value,
    old: Option<Value>,
    members: &[Member],
) {
    let spec = &service["spec"];
    let belongs = |member: &&Member| {
        let conditions = &member.endpoint["conditions"];
        spec["ipFamilies"][0] == family(member.address)
            && (conditions["terminating"] != true || conditions["ready"] == true)
            && (!member.ports.is_empty() || spec["ports"].is_null())
    };
    let mut members: Vec<_> = members.iter().filter(belongs).collect();
    members.sort_by_key(|member| {
        (
            member.endpoint["conditions"]["ready"] != true,
            member.address,
        )
    });
    let mut subsets = BTreeMap::<String, Value>::new();
    for member in members.into_iter().take(MAX_ADDRESSES) {
        let subset = subsets
            .entry(json!(member.ports).to_string())
            .or_insert_with(|| new_subset(&member.ports));
        let list = if member.endpoint["conditions"]["ready"] == true {
            "addresses"
        } else {
            "notReadyAddresses"
        };
        let mut entry = json!({"ip": member.address});
        members::copy_identity(&member.endpoint, &mut entry);
        match subset[list].as_array_mut() {
            Some(entries) => entries.push(entry),
            None => subset[list] = json!([entry]),
        }
    }
    let mut new = old.clone().unwrap_or_else(|| {
        let mut new = json!({
            "metadata": {
                "namespace": service["metadata"]["namespace"],
                "name": service["metadata"]["name"],
            },
        });
        fill_system_fields(Kind::Endpoints, &mut new);
        new
    });
    new["metadata"]["labels"] = slices::inherited_labels(service);
    new["metadata"]["labels"][MANAGED_BY] = "endpoint-controller".into();
    new.set(
        "subsets",
        if subsets.is_empty() {
            Value::Null
        } else {
            subsets.into_values().collect()
        },
    );
    if old.as_ref() != Some(&new) {
        store.put(Kind::Endpoints, new);
    }
}

fn new_subset(ports: &[Value]) -> Value {
    let mut subset = if ports.is_empty() {
        json!({})
    } else {
        json!({"ports": ports})
    };
    for port in subset
        .items_mut("ports")
        .iter_mut()
        .filter(|port| port["name"] == "")
    {
        port.unset("name");
    }
    subset
}
