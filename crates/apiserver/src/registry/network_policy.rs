//! Defaults and validation for NetworkPolicies, and for the label selectors in them.

use serde_json::{Value, json};

use super::metadata::validate_labels;
use super::syntax;
use crate::schema::Zeroed;
use crate::status::FieldErrors;

pub fn prepare(policy: &mut Value, errors: &mut FieldErrors) {
    let spec = &mut policy["spec"];
    let implied = if spec["egress"].is_null() {
        json!(["Ingress"])
    } else {
        json!(["Ingress", "Egress"])
    };
    spec.default_to("policyTypes", implied);
    validate_selector("spec.podSelector", &spec["podSelector"], errors);
    for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
        for (index, rule) in spec.items_mut(direction).iter_mut().enumerate() {
            let path = format!("spec.{direction}[{index}]");
            for (index, port) in rule.items_mut("ports").iter_mut().enumerate() {
                port.default_to("protocol", "TCP");
                validate_port(&format!("{path}.ports[{index}]"), port, errors);
            }
            for (index, peer) in rule[peers].items().iter().enumerate() {
                validate_peer(&format!("{path}.{peers}[{index}]"), peer, errors);
            }
        }
    }
    let types = spec["policyTypes"].items();
    if types.len() > 2 {
        return errors.invalid(
            "spec.policyTypes",
            types,
            "may not specify more than two policyTypes",
        );
    }
    for (index, name) in types.iter().enumerate() {
        errors.one_of(
            format_args!("spec.policyTypes[{index}]"),
            name.text(),
            &["Ingress", "Egress"],
        );
    }
}

fn validate_port(path: &str, port: &Value, errors: &mut FieldErrors) {
    errors.one_of(
        format_args!("{path}.protocol"),
        port["protocol"].text(),
        syntax::PROTOCOLS,
    );
    match &port["port"] {
        Value::Null => {}
        Value::String(name) => errors.check(format_args!("{path}.port"), name, syntax::port_name),
        number => errors.port_number(format_args!("{path}.port"), number.int()),
    }
    let field = format!("{path}.endPort");
    match (port["port"].as_i64(), port["endPort"].as_i64()) {
        (Some(first), Some(last)) if last < first => {
            errors.invalid(field, last, "must be greater than or equal to `port`")
        }
        (Some(_), Some(last)) => errors.port_number(field, last),
        (None, Some(last)) => {
            errors.invalid(field, last, "may only be specified when `port` is a number")
        }
        (_, None) => {}
    }
}

fn validate_peer(path: &str, peer: &Value, errors: &mut FieldErrors) {
    let selectors: Vec<_> = ["podSelector", "namespaceSelector"]
        .into_iter()
        .filter(|field| !peer[field].is_null())
        .collect();
    for field in &selectors {
        validate_selector(&format!("{path}.{field}"), &peer[field], errors);
    }
    let block = &peer["ipBlock"];
    match (block.is_null(), selectors.is_empty()) {
        (true, true) => return errors.required(path, "must specify a peer"),
        (true, false) => return,
        (false, false) => errors.forbidden(path, "may not specify both ipBlock and another peer"),
        (false, true) => {}
    }
    if block["cidr"] == "" {
        return errors.required(format_args!("{path}.ipBlock.cidr"), "");
    }
    let Some(range) = errors.cidr(format_args!("{path}.ipBlock.cidr"), block["cidr"].text()) else {
        return;
    };
    for (index, text) in block["except"].items().iter().map(Zeroed::text).enumerate() {
        let field = format!("{path}.ipBlock.except[{index}]");
        if errors.cidr(&field, text).is_some_and(|except| {
            !range.contains(&except) || except.prefix_len() == range.prefix_len()
        }) {
            errors.invalid(field, text, "must be a strict subset of `cidr`");
        }
    }
}

pub fn validate_selector(path: &str, selector: &Value, errors: &mut FieldErrors) {
    validate_labels(
        &format!("{path}.matchLabels"),
        &selector["matchLabels"],
        errors,
    );
    for (index, requirement) in selector["matchExpressions"].items().iter().enumerate() {
        let field = |name: &str| format!("{path}.matchExpressions[{index}].{name}");
        let values = requirement["values"].items();
        match (requirement["operator"].text(), values.is_empty()) {
            ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true) => {}
            ("In" | "NotIn", true) => errors.required(
                field("values"),
                "must be specified when `operator` is 'In' or 'NotIn'",
            ),
            ("Exists" | "DoesNotExist", false) => errors.forbidden(
                field("values"),
                "may not be specified when `operator` is 'Exists' or 'DoesNotExist'",
            ),
            (operator, _) => {
                errors.invalid(field("operator"), operator, "not a valid selector operator")
            }
        }
        errors.check(
            field("key"),
            requirement["key"].text(),
            syntax::qualified_name,
        );
        for (index, value) in values.iter().enumerate() {
            errors.check(
                field(&format!("values[{index}]")),
                value.text(),
                syntax::label_value,
            );
        }
    }
}
