//! Mirrors the super cluster's Service ranges, without which the tenant refuses its addresses.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use marline_client::kinds::ServiceCidr;
use marline_client::{ApiError, Client, Event};
use marline_model::net::IpFamily;
use marline_model::objects::Name;
use marline_model::text::join;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::delegate::{Delegate, locked};
use crate::error::Error;
use crate::objects::{items, text};
use crate::service::node_ports;

/// The tenant's allocator learns of a range through a watch, and refuses its addresses until then.
const LEARNING_TIME: Duration = Duration::from_secs(1);

pub async fn ranges_of(client: &Client) -> Result<Vec<IpNet>, ApiError> {
    let listed = client.list::<ServiceCidr>("").await?;
    Ok(listed.into_iter().flat_map(|(_, ranges)| ranges).collect())
}

pub async fn mirror(delegate: &Delegate) -> Result<(), ApiError> {
    let known = ranges_of(&delegate.config.tenant).await?;
    let mut ranges = ranges_of(&delegate.config.super_cluster).await?;
    ranges.retain(|range| !known.iter().any(|own| own.contains(range)));
    for range in &ranges {
        let name = format!("super-{}", marline_model::ipam::pool::block_name(*range));
        match delegate
            .config
            .tenant
            .create::<ServiceCidr>(json!({"metadata": {"name": name}, "spec": {"cidrs": [range]}}))
            .await
        {
            Err(error) if error.code() != Some(http::StatusCode::CONFLICT.as_u16()) => {
                return Err(error);
            }
            _ => tracing::info!("the tenant now accepts addresses from {range}"),
        }
    }
    if !ranges.is_empty() {
        tokio::time::sleep(LEARNING_TIME).await;
    }
    Ok(())
}

pub async fn follow(delegate: &Delegate) {
    let changed = Notify::new();
    let notice = |event| {
        if let Event::Changed(_) = event {
            changed.notify_one()
        }
    };
    let mirroring = async {
        loop {
            let _ = tokio::time::timeout(Duration::from_secs(60), changed.notified()).await;
            if let Err(error) = mirror(delegate).await {
                tracing::warn!("cannot mirror the Service ranges: {error}");
            }
        }
    };
    tokio::join!(
        delegate
            .config
            .super_cluster
            .watch::<ServiceCidr>("", notice),
        delegate.config.tenant.watch::<ServiceCidr>("", notice),
        mirroring
    );
}

/// Keeps a Service to the one IP family that both clusters have, if they differ in the other.
pub async fn narrow_families(delegate: &Delegate, service: &mut Value) -> Result<(), Error> {
    let families_of = async |client: &Client| {
        let listed = client.list::<ServiceCidr>("").await?;
        let first = listed
            .into_iter()
            .filter(|(name, _)| name.name() == "kubernetes");
        let ranges: Vec<_> = first.flat_map(|(_, ranges)| ranges).collect();
        let has = |family: &IpFamily| ranges.iter().any(|range| family.holds(range.addr()));
        Ok::<Vec<_>, ApiError>(IpFamily::BOTH.into_iter().filter(has).collect())
    };
    let (own, theirs) = (
        families_of(&delegate.config.tenant).await?,
        families_of(&delegate.config.super_cluster).await?,
    );
    let spec = &mut service["spec"];
    if own == theirs
        || own.is_empty()
        || theirs.is_empty()
        || spec["ipFamilyPolicy"] == "RequireDualStack"
    {
        return Ok(());
    }
    let Some(shared) = own.iter().find(|family| theirs.contains(family)) else {
        return Err(Error::Other(format!(
            "the tenant's Services have {} and the super cluster's {}",
            join(&own, " and "),
            join(&theirs, " and ")
        )));
    };
    if spec["ipFamilyPolicy"] == "PreferDualStack" {
        spec["ipFamilyPolicy"] = "SingleStack".into();
    }
    if items(&spec["ipFamilies"]).len() != 1 {
        spec["ipFamilies"] = json!([shared.to_string()]);
    }
    Ok(())
}

/// Whether the Service's address is one that only the super cluster may give out.
pub async fn is_in_super_range(delegate: &Delegate, service: &Value) -> Result<bool, ApiError> {
    let address = text(&service["spec"]["clusterIP"]).parse::<IpAddr>();
    let ranges = ranges_of(&delegate.config.super_cluster).await?;
    Ok(address.is_ok_and(|address| ranges.iter().any(|range| range.contains(&address))))
}

/// Why the tenant's API would refuse the counterpart's addresses or ports.
pub async fn conflict(
    delegate: &Delegate,
    service: &Name,
    counterpart: &Value,
) -> Result<Option<String>, ApiError> {
    for (owner, held) in locked(&delegate.undelegated_ports)
        .iter()
        .filter(|(owner, _)| *owner != service)
    {
        if let Some(port) = node_ports(counterpart).find(|port| held.contains(port)) {
            return Ok(Some(format!(
                "the tenant's Service {owner} has node port {port}"
            )));
        }
    }
    let tenant = &delegate.config.tenant;
    for address in items(&counterpart["spec"]["clusterIPs"])
        .iter()
        .filter_map(|address| text(address).parse::<IpAddr>().ok())
    {
        let own = ranges_of(tenant).await?;
        if !own.iter().any(|range| range.contains(&address))
            && let Err(error) = mirror(delegate).await
        {
            let theirs = join(ranges_of(&delegate.config.super_cluster).await?, ", ");
            return Ok(Some(format!(
                "the super cluster gave {address} out of {theirs}, but the tenant accepts only \
                 {}: {error}",
                join(own, ", ")
            )));
        }
        let record = tenant
            .fetch(&format!("/apis/networking.k8s.io/v1/ipaddresses/{address}"))
            .await
            .ok()
            .and_then(|body| serde_json::from_slice::<Value>(&body).ok());
        let owner = record.map(|record| {
            Name::new(
                text(&record["spec"]["parentRef"]["namespace"]),
                text(&record["spec"]["parentRef"]["name"]),
            )
        });
        if let Some(owner) = owner.filter(|owner| owner != service) {
            return Ok(Some(format!(
                "the super cluster gave {address}, which the tenant's Service {owner} has"
            )));
        }
    }
    Ok(None)
}
