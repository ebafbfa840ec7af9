//! Copies a Service's endpoints down, so that its address carries traffic.

use std::collections::HashMap;
use std::net::IpAddr;

use marline_client::kinds::{EndpointSlice, Whole};
use marline_client::{ApiError, Client, Kind, escape};
use marline_model::objects::Name;
use marline_model::objects::well_known::SERVICE_NAME_LABEL;
use serde_json::{Value, json};

use crate::counterpart::flattened;
use crate::{Delegate, delete, items, text};

/// A reference to the tenant's pod would name something else in the host.
const COPIED: [&str; 5] = ["addresses", "conditions", "nodeName", "zone", "hints"];

async fn slices_of(client: &Client, service: &Name) -> Result<Vec<(Name, Value)>, ApiError> {
    let (label, field) = (
        format!("{SERVICE_NAME_LABEL}={}", service.name()),
        format!("metadata.namespace={}", service.namespace()),
    );
    client
        .list::<Whole<EndpointSlice>>(&format!(
            "labelSelector={}&fieldSelector={}",
            escape(&label),
            escape(&field)
        ))
        .await
}

/// Returns a remark if an endpoint was left out.
pub async fn mirror(
    delegate: &Delegate,
    service: &Name,
    wanted: bool,
) -> Result<Option<String>, ApiError> {
    let (host, ranges, counterpart) = (
        &delegate.config.host,
        &delegate.config.endpoint_ranges,
        delegate.counterpart_name(service),
    );
    let mut existing: HashMap<_, _> = slices_of(host, &counterpart).await?.into_iter().collect();
    let is_allowed = |address: &Value| {
        text(address).parse::<IpAddr>().is_ok_and(|address| {
            ranges.is_empty() || ranges.iter().any(|range| range.contains(&address))
        })
    };
    let mut remark = None;
    let sources = if wanted {
        slices_of(&delegate.config.tenant, service).await?
    } else {
        Vec::new()
    };
    for (name, slice) in sources
        .iter()
        .filter(|(_, slice)| slice["addressType"] != "FQDN")
    {
        let (allowed, refused): (Vec<_>, Vec<_>) = items(&slice["endpoints"])
            .iter()
            .partition(|endpoint| items(&endpoint["addresses"]).iter().all(is_allowed));
        remark = remark.or(refused.first().map(|endpoint| {
            format!(
                "its endpoint {} is outside --endpoint-cidr, and is left out",
                endpoint["addresses"][0]
            )
        }));
        let copy = |endpoint: &Value| {
            COPIED
                .iter()
                .filter(|field| !endpoint[field].is_null())
                .map(|field| (*field, endpoint[field].clone()))
                .collect::<Value>()
        };
        let endpoints: Vec<_> = allowed.into_iter().map(copy).collect();
        // The family cannot change, and a slice may move to another Service.
        let own_name = Name::new(
            &delegate.namespace,
            &flattened(&Name::new(
                &format!(
                    "{}-{}",
                    text(&slice["addressType"]).to_lowercase(),
                    counterpart.name()
                ),
                name.name(),
            )),
        );
        match existing.remove(&own_name) {
            Some(old)
                if items(&old["endpoints"]) == endpoints
                    && items(&old["ports"]) == items(&slice["ports"]) => {}
            Some(mut old) => {
                (old["endpoints"], old["ports"]) = (endpoints.into(), slice["ports"].clone());
                host.replace(&EndpointSlice::path(&own_name), &old).await?;
            }
            None => {
                let mut metadata = delegate.metadata(&own_name, service);
                metadata["labels"][SERVICE_NAME_LABEL] = counterpart.name().into();
                metadata["labels"]["endpointslice.kubernetes.io/managed-by"] =
                    "tenant.marline.dev".into();
                host.create::<EndpointSlice>(json!({
                    "metadata": metadata,
                    "addressType": slice["addressType"],
                    "ports": slice["ports"],
                    "endpoints": endpoints,
                }))
                .await?;
            }
        }
    }
    for stale in existing.values() {
        delete::<EndpointSlice>(host, stale).await?;
    }
    Ok(remark)
}
