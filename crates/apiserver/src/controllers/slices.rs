//! Spreads a Service's members over EndpointSlices, rewriting as few of them as it can.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::members::Member;
use crate::allocation::family;
use crate::kind::Kind;
use crate::registry::{fill_system_fields, generate_name};
use crate::schema::Zeroed;
use crate::store::{SERVICE_NAME_LABEL, Transaction, key, split_key};

const MAX_ENDPOINTS: usize = 100;
const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";

#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    Selector,
    Mirror,
}

impl Manager {
    fn name(self) -> &'static str {
        match self {
            Manager::Selector => "endpointslice-controller.k8s.io",
            Manager::Mirror => "endpointslicemirroring-controller.k8s.io",
        }
    }
}

pub fn remove(store: &mut Transaction, service: &str, managers: &[Manager]) {
    let (namespace, name) = split_key(service);
    let managed = store.slices_of(namespace, name).filter(|slice| {
        managers
            .iter()
            .any(|manager| slice.labels.get(MANAGED_BY) == Some(manager.name()))
    });
    for slice in managed.cloned().collect::<Vec<_>>() {
        store.remove(Kind::EndpointSlice, &slice.key);
    }
}

pub fn inherited_labels(owner: &Value) -> Value {
    let mut labels = owner["metadata"]["labels"].clone();
    if owner["spec"]["clusterIP"] == "None" {
        labels["service.kubernetes.io/headless"] = "".into();
    }
    labels
}

/// What all endpoints of one slice have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    address_type: String,
    /// As JSON text, since values have no order.
    ports: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EndpointKey {
    address: String,
    pod: String,
}

impl EndpointKey {
    fn of(endpoint: &Value) -> Self {
        EndpointKey {
            address: endpoint["addresses"][0].text().to_owned(),
            pod: endpoint["targetRef"]["name"].text().to_owned(),
        }
    }
}

/// The members that can share a slice.
#[derive(Default)]
struct Group {
    ports: Vec<Value>,
    unplaced: BTreeMap<EndpointKey, Value>,
    slices: Vec<PlannedSlice>,
}

struct PlannedSlice {
    /// The stored slice that this one replaces.
    old: Option<Value>,
    endpoints: Vec<Value>,
}

impl Group {
    /// Takes those of a stored slice's endpoints that still belong, so that they stay in it.
    fn take_listed(&mut self, slice: &Value) -> Vec<Value> {
        let listed = slice["endpoints"].items().iter();
        listed
            .filter_map(|endpoint| self.unplaced.remove(&EndpointKey::of(endpoint)))
            .collect()
    }

    /// Fills up the slices that are kept, then reuses `spare` ones, and only then adds new ones.
    fn place_the_rest(&mut self, address_type: &str, spare: &mut Vec<Value>) {
        let mut unplaced = std::mem::take(&mut self.unplaced).into_values().peekable();
        for slice in &mut self.slices {
            let room = MAX_ENDPOINTS.saturating_sub(slice.endpoints.len());
            slice.endpoints.extend(unplaced.by_ref().take(room));
        }
        while unplaced.peek().is_some() || self.slices.is_empty() {
            let reusable = spare
                .iter()
                .position(|slice| slice["addressType"] == address_type);
            self.slices.push(PlannedSlice {
                old: reusable.map(|index| spare.swap_remove(index)),
                endpoints: unplaced.by_ref().take(MAX_ENDPOINTS).collect(),
            });
        }
    }
}

fn group_members(owner: &Value, members: Vec<Member>) -> BTreeMap<GroupKey, Group> {
    let mut groups = BTreeMap::<GroupKey, Group>::new();
    for member in members {
        let key = GroupKey {
            address_type: family(member.address).to_owned(),
            ports: json!(member.ports).to_string(),
        };
        let group = groups.entry(key).or_default();
        group.ports = member.ports;
        group
            .unplaced
            .insert(EndpointKey::of(&member.endpoint), member.endpoint);
    }
    // A family without members gets an empty slice, which shows that the controller has run.
    for family in owner["spec"]["ipFamilies"].items().iter().map(Zeroed::text) {
        if !groups.keys().any(|key| key.address_type == family) {
            let key = GroupKey {
                address_type: family.to_owned(),
                ports: "[]".to_owned(),
            };
            groups.insert(key, Group::default());
        }
    }
    groups
}

pub fn write(store: &mut Transaction, manager: Manager, owner: &Value, members: Vec<Member>) {
    let namespace = owner["metadata"]["namespace"].text();
    let mut groups = group_members(owner, members);
    let managed = store
        .slices_of(namespace, owner["metadata"]["name"].text())
        .filter(|slice| slice.labels.get(MANAGED_BY) == Some(manager.name()));
    let mut spare = Vec::new();
    for slice in managed.map(|slice| slice.value()) {
        let key = GroupKey {
            address_type: slice["addressType"].text().to_owned(),
            ports: slice["ports"].to_string(),
        };
        let Some(group) = groups.get_mut(&key) else {
            spare.push(slice);
            continue;
        };
        let endpoints = group.take_listed(&slice);
        if endpoints.is_empty() {
            spare.push(slice);
        } else {
            group.slices.push(PlannedSlice {
                old: Some(slice),
                endpoints,
            });
        }
    }
    for (GroupKey { address_type, .. }, mut group) in groups {
        group.place_the_rest(&address_type, &mut spare);
        for PlannedSlice { old, endpoints } in group.slices {
            let content =
                json!({"addressType": address_type, "ports": group.ports, "endpoints": endpoints});
            put(store, manager, owner, old, content);
        }
    }
    for slice in spare {
        store.remove(
            Kind::EndpointSlice,
            &key(namespace, slice["metadata"]["name"].text()),
        );
    }
}

fn put(
    store: &mut Transaction,
    manager: Manager,
    owner: &Value,
    old: Option<Value>,
    mut slice: Value,
) {
    let (namespace, name) = (
        owner["metadata"]["namespace"].text(),
        owner["metadata"]["name"].text(),
    );
    match &old {
        Some(old) => {
            for field in ["apiVersion", "kind", "metadata"] {
                slice[field] = old[field].clone();
            }
        }
        None => {
            slice["metadata"] = json!({"namespace": namespace, "generateName": format!("{name}-")});
            fill_system_fields(Kind::EndpointSlice, &mut slice);
            generate_name(&mut slice, |slice| {
                store
                    .get(
                        Kind::EndpointSlice,
                        &key(namespace, slice["metadata"]["name"].text()),
                    )
                    .is_none()
            });
        }
    }
    let metadata = &mut slice["metadata"];
    metadata["labels"] = inherited_labels(owner);
    metadata["labels"][SERVICE_NAME_LABEL] = name.into();
    metadata["labels"][MANAGED_BY] = manager.name().into();
    metadata["ownerReferences"] = json!([{
        "apiVersion": "v1", "kind": owner["kind"], "name": name, "uid": owner["metadata"]["uid"],
        "controller": true, "blockOwnerDeletion": true,
    }]);
    if old.as_ref() != Some(&slice) {
        slice["metadata"]["generation"] =
            (old.map_or(0, |old| old["metadata"]["generation"].int()) + 1).into();
        store.put(Kind::EndpointSlice, slice);
    }
}
