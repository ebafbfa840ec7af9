//! Validation of ServiceCIDRs and IPAddresses.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::schema::Zeroed;
use crate::status::FieldErrors;

pub fn canonical_cidr(field: &str, text: &Value, errors: &mut FieldErrors) -> Option<IpNet> {
    let exact =
        |net: &IpNet| *text == net.trunc().to_string() && net.addr() == net.addr().to_canonical();
    let net = text.text().parse().ok().filter(exact);
    if net.is_none() {
        errors.invalid(
            field,
            text,
            "must be a network in its shortest form, (e.g. 10.9.8.0/24 or 2001:db8::/64)",
        );
    }
    net
}

pub fn validate_service_cidr(object: &Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let texts = object["spec"]["cidrs"].items();
    match texts.len() {
        0 => return errors.required("spec.cidrs", "at least one CIDR required"),
        1 | 2 => {}
        _ => return errors.invalid("spec.cidrs", texts, "may only hold up to 2 values"),
    }
    let ranges: Vec<_> = texts
        .iter()
        .enumerate()
        .filter_map(|(index, text)| canonical_cidr(&format!("spec.cidrs[{index}]"), text, errors))
        .collect();
    if matches!(ranges[..], [first, second] if first.addr().is_ipv4() == second.addr().is_ipv4()) {
        errors.invalid(
            "spec.cidrs",
            texts,
            "may specify no more than one IP for each IP family",
        );
    }
    // The one change allowed is to add the other family.
    let before = old.map_or(&[][..], |old| old["spec"]["cidrs"].items());
    if before.len() > texts.len() {
        return errors.invalid("spec.cidrs", texts, "field is immutable");
    }
    for (index, (now, before)) in texts.iter().zip(before).enumerate() {
        errors.immutable(&format!("spec.cidrs[{index}]"), now, before);
    }
}

pub fn validate_ip_address(object: &Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let name = object["metadata"]["name"].text();
    if !name
        .parse::<IpAddr>()
        .is_ok_and(|address| address.to_canonical().to_string() == name)
    {
        errors.invalid(
            "metadata.name",
            name,
            "must be an IP address in its shortest form",
        );
    }
    let parent = &object["spec"]["parentRef"];
    if parent.is_null() {
        return errors.required("spec.parentRef", "");
    }
    for field in ["resource", "name"]
        .into_iter()
        .filter(|field| parent[field].is_null())
    {
        errors.required(format_args!("spec.parentRef.{field}"), "");
    }
    if let Some(old) = old {
        errors.immutable("spec.parentRef", parent, &old["spec"]["parentRef"]);
    }
}
