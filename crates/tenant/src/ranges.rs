//! Mirrors the super cluster's Service ranges, without which the tenant refuses its addresses.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use marline_client::kinds::ServiceCidr;
use marline_client::{ApiError, Backoff, Client, Event, Kind, patiently};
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

/// Fails unless both clusters publish their ranges, and the tenant would take the super cluster's.
pub async fn check(delegate: &Delegate) -> Result<(), Error> {
    let (config, path) = (&delegate.config, ServiceCidr::collection(""));
    for (role, client) in [
        ("tenant", &config.tenant),
        ("super cluster", &config.super_cluster),
    ] {
        // An API that is starting answers 503, not 404, for a kind that it is going to serve.
        let listed = match client.fetch(&path).await {
            Err(error) if error.code() != Some(404) => patiently(|| client.fetch(&path)).await,
            listed => listed,
        };
        listed.map_err(|error| {
            Error::Other(match error.code() {
                Some(404) => format!(
                    "the {role} at {} does not serve ServiceCIDRs; upgrade it to Kubernetes 1.33 \
                     or later. Nothing was changed",
                    client.server()
                ),
                _ => format!("cannot list the {role}'s ServiceCIDRs: {error}"),
            })
        })?;
    }
    let path = format!("{path}?dryRun=All");
    for range in unmirrored(delegate).await? {
        let object = mirror_of(range);
        let tried = (config.tenant).send(http::Method::POST, &path, "application/json", &object);
        if let Err(error) = unless_conflict(tried.await) {
            return Err(Error::Other(format!(
                "the tenant refuses a ServiceCIDR for the super cluster's range {range}: {error}. \
                 Nothing was changed"
            )));
        }
    }
    Ok(())
}

fn unless_conflict(outcome: Result<Value, ApiError>) -> Result<(), ApiError> {
    match outcome {
        Err(error) if error.code() != Some(http::StatusCode::CONFLICT.as_u16()) => Err(error),
        _ => Ok(()),
    }
}

fn mirror_of(range: IpNet) -> Value {
    json!({
        "apiVersion": ServiceCidr::API_VERSION,
        "kind": ServiceCidr::KIND,
        "metadata": {"name": format!("super-{}", marline_model::ipam::pool::block_name(range))},
        "spec": {"cidrs": [range]},
    })
}

/// The super cluster's ranges that the tenant lacks.
async fn unmirrored(delegate: &Delegate) -> Result<Vec<IpNet>, ApiError> {
    let known = ranges_of(&delegate.config.tenant).await?;
    let mut ranges = ranges_of(&delegate.config.super_cluster).await?;
    ranges.retain(|range| !known.iter().any(|own| own.contains(range)));
    Ok(ranges)
}

/// With the webhook registered, giving up would leave the tenant unable to create Services.
pub async fn mirror_until_done(delegate: &Delegate) {
    let mut backoff = Backoff::default();
    while let Err(error) = mirror(delegate).await {
        tracing::warn!("cannot mirror the Service ranges: {error}");
        backoff.pause(&error).await;
    }
}

async fn mirror(delegate: &Delegate) -> Result<(), ApiError> {
    let (tenant, ranges) = (&delegate.config.tenant, unmirrored(delegate).await?);
    for range in &ranges {
        unless_conflict(tenant.create::<ServiceCidr>(mirror_of(*range)).await)?;
        tracing::info!("the tenant now accepts addresses from {range}");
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
