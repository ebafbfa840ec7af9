//! Strategic merge patch: a merge patch in which some lists merge by a key.

use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::schema::{Merge, Shape, Zeroed};

const ORDER: &str = "$setElementOrder/";
const REMOVE: &str = "$deleteFromPrimitiveList/";

pub fn merge(shape: Shape, target: Value, patch: Value) -> Result<Value, String> {
    match (shape, patch) {
        (_, Value::Object(patch)) => merge_map(shape, target, patch),
        (Shape::List(item, Merge::ByKeys(keys)), Value::Array(patch)) => {
            merge_list(*item, Some(keys[0]), into_items(target), patch)
        }
        (Shape::List(item, Merge::Set), Value::Array(patch)) => {
            merge_list(*item, None, into_items(target), patch)
        }
        (_, patch) => Ok(patch),
    }
}

fn into_items(value: Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items,
        _ => Vec::new(),
    }
}

fn identity(key: Option<&str>, item: &Value) -> String {
    key.map_or(item, |key| &item[key]).to_string()
}

fn merge_map(shape: Shape, target: Value, mut patch: Map<String, Value>) -> Result<Value, String> {
    let mut map = match (patch.remove("$patch").as_ref().map(Zeroed::text), target) {
        (None, Value::Object(map)) => map,
        (None | Some("replace"), _) => Map::new(),
        (Some("delete"), _) => return Ok(Map::new().into()),
        (Some(other), _) => return Err(format!("unknown patch type: {other}")),
    };
    if let Some(kept) = patch.remove("$retainKeys") {
        let kept: std::collections::HashSet<_> = kept.items().iter().map(Zeroed::text).collect();
        map.retain(|name, _| kept.contains(name.as_str()));
    }
    let mut orders = Vec::new();
    for (name, value) in patch {
        if let Some(list) = name.strip_prefix(ORDER) {
            orders.push((list.to_owned(), value));
        } else if let Some(list) = name.strip_prefix(REMOVE) {
            let removed = positions(None, value.items());
            if let Some(Value::Array(items)) = map.get_mut(list) {
                items.retain(|item| !removed.contains_key(&identity(None, item)));
            }
        } else if let (old, false) = (map.remove(&name), value.is_null()) {
            let merged = merge(shape.member(&name), old.unwrap_or_default(), value)?;
            map.insert(name, merged);
        }
    }
    for (list, order) in orders {
        let key = match shape.member(&list) {
            Shape::List(_, Merge::ByKeys(keys)) => Some(keys[0]),
            _ => None,
        };
        if let Some(Value::Array(items)) = map.get_mut(&list) {
            let order = positions(key, order.items());
            items.sort_by_cached_key(|item| {
                order
                    .get(&identity(key, item))
                    .copied()
                    .unwrap_or(usize::MAX)
            });
        }
    }
    Ok(map.into())
}

fn positions(key: Option<&str>, items: &[Value]) -> HashMap<String, usize> {
    items
        .iter()
        .enumerate()
        .rev()
        .map(|(index, item)| (identity(key, item), index))
        .collect()
}

/// The patch's items keep the patch's order. The others keep their place before the items
/// that followed them, and otherwise come last.
fn merge_list(
    shape: Shape,
    key: Option<&str>,
    mut target: Vec<Value>,
    patch: Vec<Value>,
) -> Result<Value, String> {
    let (directives, patch): (Vec<_>, Vec<_>) = patch
        .into_iter()
        .partition(|item| !item["$patch"].is_null());
    if let Some(unknown) = directives
        .iter()
        .find(|item| !matches!(item["$patch"].text(), "replace" | "delete"))
    {
        return Err(format!("unknown patch type: {}", unknown["$patch"]));
    }
    if directives.iter().any(|item| item["$patch"] == "replace") {
        return Ok(patch.into());
    }
    let deleted = positions(key, &directives);
    target.retain(|item| !deleted.contains_key(&identity(key, item)));
    if target.is_empty() && key.is_some() {
        return Ok(patch.into());
    }
    if let Some(key) = key.filter(|key| patch.iter().any(|item| item[key].is_null())) {
        return Err(format!("an item of the patch lacks its merge key, {key}"));
    }
    let (earlier, patched) = (positions(key, &target), positions(key, &patch));
    let mut slots: Vec<_> = target.into_iter().map(Some).collect();
    let (mut merged, mut passed) = (Vec::<Value>::new(), 0);
    let mut placed = HashMap::<String, usize>::new();
    for item in patch {
        let id = identity(key, &item);
        if let Some(index) = placed.get(&id) {
            merged[*index] = merge(shape, merged[*index].take(), item)?;
            continue;
        }
        let position = earlier.get(&id).copied();
        while position.is_some_and(|position| passed < position) {
            let unpatched =
                slots[passed].take_if(|other| !patched.contains_key(&identity(key, other)));
            if let Some(other) = unpatched {
                merged.push(other);
            }
            passed += 1;
        }
        placed.insert(id, merged.len());
        merged.push(merge(
            shape,
            position
                .and_then(|position| slots[position].take())
                .unwrap_or_default(),
            item,
        )?);
    }
    merged.extend(slots.into_iter().flatten());
    Ok(merged.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kind::Kind;

    #[test]
    fn ports_merge_by_number() {
        let service = json!({"spec": {"ports": [{"port": 80, "nodePort": 30000}, {"port": 81}]}});
        for (patch, expected) in [
            (
                json!({"ports": [{"port": 80, "name": "a"}]}),
                json!([{"port": 80, "nodePort": 30000, "name": "a"}, {"port": 81}]),
            ),
            (
                json!({"ports": [{"port": 80, "$patch": "delete"}]}),
                json!([{"port": 81}]),
            ),
            (
                json!({"ports": [{"port": 82}]}),
                json!([{"port": 82}, {"port": 80, "nodePort": 30000}, {"port": 81}]),
            ),
            (
                json!({"ports": [{"port": 82}, {"$patch": "replace"}]}),
                json!([{"port": 82}]),
            ),
            (
                json!({"$setElementOrder/ports": [{"port": 81}, {"port": 80}]}),
                json!([{"port": 81}, {"port": 80, "nodePort": 30000}]),
            ),
        ] {
            let merged = merge(
                Shape::Object(Kind::Service.schema()),
                service.clone(),
                json!({"spec": patch}),
            )
            .unwrap();
            assert_eq!(merged["spec"]["ports"], expected, "{patch}");
        }
    }
}
