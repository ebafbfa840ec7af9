//! Defaults and validation for Endpoints and EndpointSlices.

use std::collections::HashSet;

use serde_json::Value;

use super::syntax;
use crate::allocation::family;
use crate::schema::Zeroed;
use crate::status::FieldErrors;

const MAX_SLICE_ENDPOINTS: usize = 1000;
const MAX_ENDPOINT_ADDRESSES: usize = 100;

pub fn prepare_endpoints(endpoints: &mut Value, errors: &mut FieldErrors) {
    for (index, subset) in endpoints.items_mut("subsets").iter_mut().enumerate() {
        let path = format!("subsets[{index}]");
        if subset["addresses"].is_null() && subset["notReadyAddresses"].is_null() {
            errors.required(&path, "must specify `addresses` or `notReadyAddresses`");
        }
        for list in ["addresses", "notReadyAddresses"] {
            for (index, address) in subset[list].items().iter().enumerate() {
                let path = format!("{path}.{list}[{index}]");
                errors.endpoint_address(format_args!("{path}.ip"), address["ip"].text());
                validate_names(&path, address, errors);
            }
        }
        let several = subset["ports"].items().len() > 1;
        for (index, port) in subset.items_mut("ports").iter_mut().enumerate() {
            let path = format!("{path}.ports[{index}]");
            if several && port["name"].is_null() {
                errors.required(format_args!("{path}.name"), "");
            }
            prepare_port(&path, port, errors);
            errors.port_number(format_args!("{path}.port"), port["port"].int());
        }
    }
}

pub fn prepare_slice(slice: &mut Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let address_type = slice["addressType"].text().to_owned();
    match address_type.as_str() {
        "" => errors.required("addressType", ""),
        stated => errors.one_of("addressType", stated, &["FQDN", "IPv4", "IPv6"]),
    }
    if let Some(old) = old {
        errors.immutable("addressType", &slice["addressType"], &old["addressType"]);
    }
    match slice["endpoints"].items() {
        endpoints if endpoints.len() > MAX_SLICE_ENDPOINTS => {
            errors.too_many("endpoints", endpoints.len(), MAX_SLICE_ENDPOINTS)
        }
        endpoints => {
            for (index, endpoint) in endpoints.iter().enumerate() {
                validate_endpoint(
                    &format!("endpoints[{index}]"),
                    endpoint,
                    &address_type,
                    errors,
                );
            }
        }
    }
    let mut names = HashSet::new();
    for (index, port) in slice.items_mut("ports").iter_mut().enumerate() {
        let path = format!("ports[{index}]");
        port.default_to("name", "");
        prepare_port(&path, port, errors);
        if !names.insert(port["name"].text().to_owned()) {
            errors.duplicate(format_args!("{path}.name"), &port["name"]);
        }
    }
}

fn validate_endpoint(path: &str, endpoint: &Value, address_type: &str, errors: &mut FieldErrors) {
    let addresses = endpoint["addresses"].items();
    match addresses.len() {
        0 => errors.required(
            format_args!("{path}.addresses"),
            "must contain at least 1 address",
        ),
        count if count > MAX_ENDPOINT_ADDRESSES => errors.too_many(
            format_args!("{path}.addresses"),
            count,
            MAX_ENDPOINT_ADDRESSES,
        ),
        _ => {}
    }
    for (index, text) in addresses.iter().map(Zeroed::text).enumerate() {
        let field = format!("{path}.addresses[{index}]");
        match address_type {
            "FQDN" => errors.check(field, text.trim_end_matches('.'), syntax::dns_subdomain),
            "IPv4" | "IPv6"
                if errors
                    .endpoint_address(&field, text)
                    .is_some_and(|address| family(address) != address_type) =>
            {
                errors.invalid(
                    format_args!("{path}.addresses"),
                    text,
                    format_args!("must be an {address_type} address"),
                );
            }
            _ => {}
        }
    }
    validate_names(path, endpoint, errors);
}

fn validate_names(path: &str, endpoint: &Value, errors: &mut FieldErrors) {
    if let Some(name) = endpoint["hostname"].as_str() {
        errors.check(format_args!("{path}.hostname"), name, syntax::dns_label);
    }
    if let Some(name) = endpoint["nodeName"].as_str() {
        errors.check(format_args!("{path}.nodeName"), name, syntax::dns_subdomain);
    }
}

fn prepare_port(path: &str, port: &mut Value, errors: &mut FieldErrors) {
    port.default_to("protocol", "TCP");
    if !port["name"].text().is_empty() {
        errors.check(
            format_args!("{path}.name"),
            port["name"].text(),
            syntax::dns_label,
        );
    }
    errors.one_of(
        format_args!("{path}.protocol"),
        port["protocol"].text(),
        syntax::PROTOCOLS,
    );
    if let Some(name) = port["appProtocol"].as_str() {
        errors.check(
            format_args!("{path}.appProtocol"),
            name,
            syntax::qualified_name,
        );
    }
}
