//! Server-side apply. Only appliers own fields: an update or a patch takes none, and so never
//! causes a conflict.

use std::collections::{BTreeMap, HashMap};

use http::StatusCode;
use serde_json::{Map, Value, json};

use crate::kind::Kind;
use crate::registry::{Subresource, timestamp};
use crate::schema::{Merge, Shape, Zeroed};
use crate::status::{Cause, StatusError};

/// Steps in the notation of `fieldsV1`: `f:name`, `k:{"port":80}` or `v:"value"`.
type Path = Vec<String>;

const UNOWNED: [&str; 7] = [
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "creationTimestamp",
    "generation",
    "managedFields",
];

/// Merges `applied` into `live`, and removes what `manager` applied before and no longer does.
pub fn apply(
    kind: Kind,
    mut live: Value,
    applied: Value,
    manager: &str,
    subresource: Subresource,
    force: bool,
) -> Result<Value, StatusError> {
    let applier = Applier {
        manager: manager.to_owned(),
        of_status: subresource == Subresource::Status,
    };
    let shape = Shape::Object(kind.schema());
    let (wanted, current) = (leaves(shape, &applied), leaves(shape, &live));
    let mut owners: BTreeMap<_, _> = apply_entries(&live)
        .map(|entry| (Applier::of(entry), paths(&entry["fieldsV1"])))
        .collect();
    let before = owners.remove(&applier).unwrap_or_default();

    let changes = |path: &mut Path| match (wanted.get(path), current.get(path)) {
        (Some(wanted), Some(current)) => wanted != current,
        _ => false,
    };
    let mut conflicts = Vec::new();
    for (other, owned) in &mut owners {
        for path in owned.extract_if(.., changes) {
            conflicts.push(conflict(&other.manager, &path));
        }
    }
    if !conflicts.is_empty() && !force {
        return Err(conflict_error(conflicts));
    }
    owners.insert(applier, wanted.into_keys().collect());
    let managed: Vec<_> = owners
        .iter()
        .filter(|(_, owned)| !owned.is_empty())
        .map(|(applier, owned)| applier.entry(kind, owned, &live))
        .collect();
    prune(
        shape,
        &mut live,
        &tree(&before),
        &tree(&owners.into_values().flatten().collect::<Vec<_>>()),
    );
    let mut merged = merge(shape, live, applied);
    if let Some(metadata) = merged
        .get_mut("metadata")
        .filter(|metadata| metadata.is_object())
    {
        metadata["managedFields"] = managed.into();
    }
    Ok(merged)
}

/// A manager that writes to the status counts as a second applier.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Applier {
    manager: String,
    of_status: bool,
}

impl Applier {
    fn of(entry: &Value) -> Self {
        Applier {
            manager: entry["manager"].text().to_owned(),
            of_status: entry["subresource"] == "status",
        }
    }

    /// Its item of `managedFields`, which keeps its time while it owns the same fields.
    fn entry(&self, kind: Kind, owned: &[Path], live: &Value) -> Value {
        let fields = tree(owned);
        let unchanged = apply_entries(live)
            .find(|entry| Applier::of(entry) == *self && entry["fieldsV1"] == fields);
        json!({
            "manager": self.manager,
            "operation": "Apply",
            "apiVersion": kind.resource().api_version,
            "time": unchanged.map_or_else(|| timestamp(0), |entry| entry["time"].clone()),
            "fieldsType": "FieldsV1",
            "fieldsV1": fields,
            "subresource": self.of_status.then_some("status"),
        })
    }
}

fn apply_entries(object: &Value) -> impl Iterator<Item = &Value> {
    let entries = object["metadata"]["managedFields"].items().iter();
    entries.filter(|entry| entry["operation"] == "Apply")
}

fn conflict_error(conflicts: Vec<Cause>) -> StatusError {
    let list: Vec<_> = conflicts
        .iter()
        .map(|cause| format!("{}: {}", cause.message, cause.field))
        .collect();
    let message = format!(
        "Apply failed with {} conflict(s): {}",
        list.len(),
        list.join(", ")
    );
    StatusError::new(StatusCode::CONFLICT, "Conflict", message).because(conflicts)
}

fn conflict(manager: &str, path: &Path) -> Cause {
    let step = |step: &String| {
        step.strip_prefix("f:").map_or_else(
            || format!("[{}]", step.get(2..).unwrap_or(step)),
            |name| format!(".{name}"),
        )
    };
    Cause {
        reason: "FieldManagerConflict",
        message: format!("conflict with {manager:?}"),
        field: path.iter().map(step).collect(),
    }
}

fn step(merge: Merge, item: &Value) -> String {
    let Merge::ByKeys(keys) = merge else {
        return format!("v:{item}");
    };
    let member = |key: &&str| match &item[key] {
        Value::Null if *key == "protocol" => (key.to_string(), "TCP".into()),
        value => (key.to_string(), value.clone()),
    };
    format!("k:{}", Value::Object(keys.iter().map(member).collect()))
}

/// The separately owned parts of a value, or none if it is owned as a whole.
fn parts(shape: Shape, value: &Value) -> Option<Vec<(String, Shape, &Value)>> {
    match (shape, value) {
        (Shape::AtomicTextMap, _) | (Shape::List(_, Merge::Replace), _) => None,
        (_, Value::Object(map)) => Some(
            map.iter()
                .map(|(name, member)| (format!("f:{name}"), shape.member(name), member))
                .collect(),
        ),
        (Shape::List(item, merge), Value::Array(items)) => Some(
            items
                .iter()
                .map(|value| (step(merge, value), *item, value))
                .collect(),
        ),
        _ => None,
    }
}

fn leaves(shape: Shape, object: &Value) -> BTreeMap<Path, Value> {
    let mut found = BTreeMap::new();
    let mut open = vec![(Path::new(), shape, object)];
    while let Some((path, shape, value)) = open.pop() {
        let unowned = match &path.iter().map(|step| &step[2..]).collect::<Vec<_>>()[..] {
            ["apiVersion" | "kind"] => true,
            ["metadata", name] => UNOWNED.contains(name),
            _ => value.is_null(),
        };
        match parts(shape, value) {
            _ if unowned => {}
            Some(parts) => open.extend(
                parts
                    .into_iter()
                    .map(|(step, shape, part)| ([&path[..], &[step]].concat(), shape, part)),
            ),
            None => {
                found.insert(path, value.clone());
            }
        }
    }
    found
}

fn paths(tree: &Value) -> Vec<Path> {
    let below = |(step, branch): (&String, &Value)| {
        let rests = Some(paths(branch))
            .filter(|rests| !rests.is_empty())
            .unwrap_or(vec![Path::new()]);
        rests
            .into_iter()
            .map(|rest| [vec![step.clone()], rest].concat())
            .collect::<Vec<_>>()
    };
    tree.as_object()
        .into_iter()
        .flatten()
        .filter(|(step, _)| *step != ".")
        .flat_map(below)
        .collect()
}

fn tree(paths: &[Path]) -> Value {
    let mut root = json!({});
    for path in paths {
        path.iter().fold(&mut root, |node, step| {
            node.default_to(step, Map::new());
            &mut node[step]
        });
    }
    root
}

/// Removes the parts that are in the tree `before` and not in `now`.
fn prune(shape: Shape, value: &mut Value, before: &Value, now: &Value) {
    let keeps = |step: &str, shape: Shape, part: &mut Value| {
        if before[step].is_null() {
            return true;
        }
        // A map or list may hold what others wrote; an item or a single value goes whole.
        let shared = step.starts_with("f:") && parts(shape, part).is_some();
        prune(shape, part, &before[step], &now[step]);
        shared || !now[step].is_null()
    };
    match (shape, value) {
        (_, Value::Object(map)) => {
            map.retain(|name, member| keeps(&format!("f:{name}"), shape.member(name), member))
        }
        (Shape::List(item, merge), Value::Array(items)) => {
            items.retain_mut(|value| keeps(&step(merge, value), *item, value))
        }
        _ => {}
    }
}

fn merge(shape: Shape, live: Value, applied: Value) -> Value {
    match (shape, live, applied) {
        (_, live, Value::Null) => live,
        (Shape::AtomicTextMap | Shape::List(_, Merge::Replace), _, applied) => applied,
        (_, Value::Object(mut map), Value::Object(applied)) => {
            for (name, member) in applied {
                let merged = merge(
                    shape.member(&name),
                    map.remove(&name).unwrap_or_default(),
                    member,
                );
                map.insert(name, merged);
            }
            map.into()
        }
        (Shape::List(item, how), Value::Array(mut items), Value::Array(applied)) => {
            let positions: HashMap<_, _> = items
                .iter()
                .enumerate()
                .map(|(index, value)| (step(how, value), index))
                .collect();
            let mut take = |value: &Value| {
                positions
                    .get(&step(how, value))
                    .map(|index| items[*index].take())
                    .unwrap_or_default()
            };
            let merged: Vec<_> = applied
                .into_iter()
                .map(|value| merge(*item, take(&value), value))
                .collect();
            merged
                .into_iter()
                .chain(items.into_iter().filter(|value| !value.is_null()))
                .collect()
        }
        (_, _, applied) => applied,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by(manager: &str, live: Value, spec: Value, force: bool) -> Result<Value, StatusError> {
        apply(
            Kind::Service,
            live,
            json!({"metadata": {"name": "a"}, "spec": spec}),
            manager,
            Subresource::None,
            force,
        )
    }

    #[test]
    fn what_an_applier_stops_stating_goes_and_the_rest_stays() {
        let mut live = by(
            "a",
            Value::Null,
            json!({"type": "NodePort", "ports": [{"port": 80}, {"port": 81}]}),
            false,
        )
        .unwrap();
        live["spec"]["ports"][0]["nodePort"] = 30000.into();
        live["spec"]["ports"][1]["nodePort"] = 30001.into();
        let live = by("a", live, json!({"ports": [{"port": 80}]}), false).unwrap();
        assert_eq!(
            live["spec"],
            json!({"ports": [{"port": 80, "nodePort": 30000}]})
        );
    }

    #[test]
    fn another_applier_needs_force_to_change_a_field() {
        let live = by("a", Value::Null, json!({"type": "NodePort"}), false).unwrap();
        assert!(by("b", live.clone(), json!({"type": "NodePort"}), false).is_ok());
        assert_eq!(
            by("b", live.clone(), json!({"type": "ClusterIP"}), false)
                .unwrap_err()
                .field(),
            Some(".spec.type")
        );
        let taken = by("b", live, json!({"type": "ClusterIP"}), true).unwrap();
        assert_eq!(
            by("a", taken, json!({}), false).unwrap()["spec"]["type"],
            "ClusterIP"
        );
    }
}
