//! The four kinds of PATCH.

mod apply;
mod strategic;

pub use apply::apply;
use serde_json::Value;

use crate::format::Extent;
use crate::kind::Kind;
use crate::schema::Shape;
use crate::status::StatusError;

const MAX_OPERATIONS: usize = 10_000;

pub fn merge(mut object: Value, patch: &Value) -> Value {
    json_patch::merge(&mut object, patch);
    object
}

pub fn strategic(kind: Kind, object: Value, patch: Value) -> Result<Value, StatusError> {
    strategic::merge(Shape::Object(kind.schema()), object, patch).map_err(StatusError::bad_request)
}

pub fn operations(mut object: Value, patch: Value) -> Result<Value, StatusError> {
    use json_patch::PatchOperation as Operation;
    let operations: Vec<Operation> =
        serde_json::from_value(patch).map_err(StatusError::bad_request)?;
    if operations.len() > MAX_OPERATIONS {
        return Err(StatusError::too_large(format_args!(
            "a JSON patch may have {MAX_OPERATIONS} operations"
        )));
    }
    // Each copy can double the object, and each move can deepen it.
    let mut grown = Extent::of(&object);
    for operation in operations {
        let source = |from: &str| object.pointer(from).map(Extent::of).unwrap_or_default();
        let added = match &operation {
            Operation::Add(add) => Extent::of(&add.value),
            Operation::Replace(replace) => Extent::of(&replace.value),
            Operation::Copy(copy) => source(copy.from.as_str()),
            Operation::Move(moved) => source(moved.from.as_str()),
            Operation::Remove(_) | Operation::Test(_) => Extent::default(),
        };
        grown = Extent {
            depth: operation.path().count() + added.depth,
            values: grown.values + added.values,
            bytes: grown.bytes + added.bytes,
        };
        grown.check().map_err(StatusError::too_large)?;
        json_patch::patch_unsafe(&mut object, &[operation]).map_err(StatusError::unprocessable)?;
    }
    Ok(object)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn copies_cannot_blow_an_object_up() {
        let doubling = vec![json!({"op": "copy", "from": "/a", "path": "/a/-"}); 40];
        let error = operations(json!({"a": ["x"]}), doubling.into()).unwrap_err();
        assert_eq!(error.code, 413);
    }
}
