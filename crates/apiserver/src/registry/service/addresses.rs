//! ClusterIPs. An address is taken while an IPAddress object of its name exists.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::Context;
use super::spec::Spec;
use crate::allocation::{family, free_address, number, parse_lenient, usable};
use crate::kind::Kind;
use crate::registry::fill_system_fields;
use crate::schema::Zeroed;
use crate::status::{FieldErrors, StatusError};
use crate::store::Transaction;

pub fn assign(
    context: &Context,
    name: &str,
    spec: &mut Value,
    old: Option<&Value>,
) -> Result<(), StatusError> {
    let old = old.filter(|old| !old.is("ExternalName"));
    if spec.is("ExternalName") || old.unwrap_or(spec).is_headless() {
        return Ok(());
    }
    let held = old.map_or(0, |old| old["clusterIPs"].items().len());
    let mut addresses = spec["clusterIPs"].items().to_vec();
    for (index, wanted) in spec["ipFamilies"].items().iter().enumerate().skip(held) {
        let ranges: Vec<IpNet> = (context
            .store
            .all(Kind::ServiceCidr)
            .filter(|object| !object.terminating))
        .flat_map(|object| object.ranges())
        .filter(|range| wanted == family(range.addr()))
        .copied()
        .collect();
        match addresses
            .get(index)
            .and_then(|text| parse_lenient(text.text()))
        {
            Some(address) => {
                if let Some(why) = unavailable(context, &ranges, address) {
                    let mut errors = FieldErrors::default();
                    errors.invalid(
                        "spec.clusterIPs",
                        &addresses,
                        format_args!("failed to allocate IP {address}: {why}"),
                    );
                    return Err(errors.into_status_error(Kind::Service, name));
                }
            }
            None if context.settings.external_assignment => break,
            None => {
                // A dry run shows an address that no Service can have.
                let address = if context.dry_run {
                    ranges.first().map(IpNet::network)
                } else {
                    free_address(&context.store.addresses, &ranges)
                };
                let address = address.ok_or_else(|| {
                    StatusError::internal("failed to allocate a serviceIP: range is full")
                })?;
                addresses.push(address.to_string().into());
            }
        }
    }
    if let Some(first) = addresses.first() {
        spec["clusterIP"] = first.clone();
        spec["clusterIPs"] = addresses.into();
    }
    Ok(())
}

fn unavailable(context: &Context, ranges: &[IpNet], address: IpAddr) -> Option<&'static str> {
    if !ranges
        .iter()
        .any(|range| usable(*range).contains(&number(address)))
    {
        Some("the provided network does not match the current range")
    } else if context.store.addresses.contains(number(address)) && !context.dry_run {
        Some("provided IP is already allocated")
    } else {
        None
    }
}

/// Makes the IPAddress objects follow a Service from `old` to `new`.
pub fn record_addresses(store: &mut Transaction, old: Option<&Value>, new: Option<&Value>) {
    let addresses = |service: Option<&Value>| -> Vec<IpAddr> {
        let texts = service
            .filter(|service| !service["spec"].is("ExternalName"))
            .map_or(&[][..], |service| service["spec"]["clusterIPs"].items());
        texts
            .iter()
            .filter_map(|text| parse_lenient(text.text()))
            .collect()
    };
    let (before, now) = (addresses(old), addresses(new));
    for address in before.iter().filter(|address| !now.contains(address)) {
        store.remove(Kind::IpAddress, &address.to_string());
    }
    let Some(metadata) = new.map(|service| &service["metadata"]) else {
        return;
    };
    for address in now {
        if store.addresses.contains(number(address)) {
            continue;
        }
        let mut record = json!({
            "metadata": {
                "name": address,
                "labels": {
                    "ipaddress.kubernetes.io/ip-family": family(address),
                    "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
                },
            },
            "spec": {
                "parentRef": {
                    "resource": "services",
                    "namespace": metadata["namespace"],
                    "name": metadata["name"],
                },
            },
        });
        fill_system_fields(Kind::IpAddress, &mut record);
        store.put(Kind::IpAddress, record);
    }
}
