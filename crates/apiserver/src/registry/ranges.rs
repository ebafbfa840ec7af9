//! Defaults and validation for the kinds that describe address ranges and their use.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::network_policy::validate_selector;
use crate::schema::Zeroed;
use crate::status::Faults;

fn network(field: &str, text: &Value, faults: &mut Faults) -> Option<IpNet> {
    let exact =
        |net: &IpNet| *text == net.trunc().to_string() && net.addr() == net.addr().to_canonical();
    let net = text.text().parse().ok().filter(exact);
    if net.is_none() {
        faults.invalid(
            field,
            text,
            "must be a network in its shortest form, (e.g. 10.9.8.0/24 or 2001:db8::/64)",
        );
    }
    net
}

pub fn prepare_service_cidr(object: &Value, old: Option<&Value>, faults: &mut Faults) {
    let texts = object["spec"]["cidrs"].items();
    match texts.len() {
        0 => return faults.required("spec.cidrs", "at least one CIDR required"),
        1 | 2 => {}
        _ => return faults.invalid("spec.cidrs", texts, "may only hold up to 2 values"),
    }
    let ranges: Vec<_> = texts
        .iter()
        .enumerate()
        .filter_map(|(index, text)| network(&format!("spec.cidrs[{index}]"), text, faults))
        .collect();
    if matches!(ranges[..], [first, second] if first.addr().is_ipv4() == second.addr().is_ipv4()) {
        faults.invalid(
            "spec.cidrs",
            texts,
            "may specify no more than one IP for each IP family",
        );
    }
    // The one change allowed is to add the other family.
    let before = old.map_or(&[][..], |old| old["spec"]["cidrs"].items());
    if before.len() > texts.len() {
        return faults.invalid("spec.cidrs", texts, "field is immutable");
    }
    for (index, (now, before)) in texts.iter().zip(before).enumerate() {
        faults.immutable(&format!("spec.cidrs[{index}]"), now, before);
    }
}

pub fn validate_ip_address(object: &Value, old: Option<&Value>, faults: &mut Faults) {
    let name = object["metadata"]["name"].text();
    if !name
        .parse::<IpAddr>()
        .is_ok_and(|address| address.to_canonical().to_string() == name)
    {
        faults.invalid(
            "metadata.name",
            name,
            "must be an IP address in its shortest form",
        );
    }
    let parent = &object["spec"]["parentRef"];
    if parent.is_null() {
        return faults.required("spec.parentRef", "");
    }
    for field in ["resource", "name"]
        .into_iter()
        .filter(|field| parent[field].is_null())
    {
        faults.required(format_args!("spec.parentRef.{field}"), "");
    }
    if let Some(old) = old {
        faults.immutable("spec.parentRef", parent, &old["spec"]["parentRef"]);
    }
}

pub fn prepare_pool(pool: &Value, old: Option<&Value>, faults: &mut Faults) {
    let spec = &pool["spec"];
    if let (Some(range), Some(size)) = (
        network("spec.cidr", &spec["cidr"], faults),
        spec["blockSize"].as_i64(),
    ) && let Err(error) = marline_model::ipam::pool::check_block_size(range, size)
    {
        faults.invalid("spec.blockSize", size, error);
    }
    validate_selector("spec.nodeSelector", &spec["nodeSelector"], faults);
    if let Some(old) = old {
        for field in ["cidr", "blockSize"] {
            faults.immutable(&format!("spec.{field}"), &spec[field], &old["spec"][field]);
        }
    }
}

pub fn validate_block(block: &Value, old: Option<&Value>, faults: &mut Faults) {
    let spec = &block["spec"];
    network("spec.cidr", &spec["cidr"], faults);
    if spec["node"].text().is_empty() {
        faults.required("spec.node", "");
    }
    if let Some(loan) = spec["loan"].as_str() {
        faults.one_of("spec.loan", loan, &["Requested", "Granted", "Refused"]);
    }
    if let Some(old) = old {
        faults.immutable("spec.cidr", &spec["cidr"], &old["spec"]["cidr"]);
    }
}
