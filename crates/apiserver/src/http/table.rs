//! Objects as the `Table` that `kubectl get` prints.

use serde_json::{Value, json};

use super::columns::{built_in, plain, since};
use super::request::RequestInfo;
use crate::crd::{Crd, PrinterColumn};
use crate::kind::Kind;

pub fn columns(kind: Kind) -> Value {
    let define = |name: &str, priority: i32| {
        json!({
            "name": name,
            "type": "string",
            "format": if name == "Name" {"name"} else {""},
            "description": "",
            "priority": priority,
        })
    };
    let mut definitions: Vec<_> = built_in(kind)
        .iter()
        .map(|column| define(column.name, column.priority))
        .collect();
    if let Kind::Custom(crd) = kind {
        definitions.extend(
            crd.columns
                .iter()
                .map(|column| define(&column.name, column.priority)),
        );
    }
    definitions.into()
}

fn printer_cell(crd: &Crd, column: &PrinterColumn, object: &Value) -> String {
    let value = column.value(object, crd.schema);
    if column.is_date() {
        since(value)
    } else {
        plain(value)
    }
}

pub struct Rows {
    kind: Kind,
    whole_objects: bool,
}

impl Rows {
    pub fn new(request: &RequestInfo) -> Self {
        Rows {
            kind: request.kind,
            whole_objects: request.text("includeObject") == "Object",
        }
    }

    pub fn row(&self, object: &Value) -> Value {
        let mut cells: Vec<_> = built_in(self.kind)
            .iter()
            .map(|column| (column.cell)(object))
            .collect();
        if let Kind::Custom(crd) = self.kind {
            cells.extend(
                crd.columns
                    .iter()
                    .map(|column| printer_cell(crd, column, object)),
            );
        }
        let partial = || {
            json!({
                "kind": "PartialObjectMetadata",
                "apiVersion": "meta.k8s.io/v1",
                "metadata": object["metadata"],
            })
        };
        json!({"cells": cells, "object": if self.whole_objects {object.clone()} else {partial()}})
    }
}

pub fn of_one(request: &RequestInfo, object: &Value) -> Value {
    json!({
        "kind": "Table",
        "apiVersion": "meta.k8s.io/v1",
        "metadata": {"resourceVersion": object["metadata"]["resourceVersion"]},
        "columnDefinitions": columns(request.kind),
        "rows": [Rows::new(request).row(object)],
    })
}
