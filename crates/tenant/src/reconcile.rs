//! Makes each counterpart what the tenant has stored. Watches only say where to look; every
//! decision rests on objects read afresh.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use marline_client::kinds::{EndpointSlice, Service, Whole};
use marline_client::{Client, Event, Kind, escape};
use marline_model::objects::Name;
use marline_model::objects::well_known::{
    SERVICE_NAME_LABEL, TENANT_LABEL, TENANT_SERVICE_ANNOTATION,
};
use marline_model::text::inert;
use serde_json::{Value, json};

use crate::counterpart::{copied_spec, is_delegated, needs_address, node_ports, take_assigned};
use crate::{Delegate, Error, delete, get, items, locked, ranges, slices, text};

const API_SERVICE: &str = "default/kubernetes";
const RETRY: Duration = Duration::from_secs(2);

/// `service_of` names the tenant's Service that an object bears on.
async fn watch<K: Kind>(
    delegate: &Delegate,
    client: &Client,
    query: &str,
    service_of: fn(&Name, &Value) -> Option<Name>,
) {
    let mut known = HashMap::new();
    let sink = |event: Event<Value>| match event {
        Event::Changed(object) => {
            let (before, now) = (
                known.remove(&object.name),
                object
                    .slim
                    .and_then(|value| service_of(&object.name, &value)),
            );
            known.extend(now.clone().map(|service| (object.name, service)));
            before
                .into_iter()
                .chain(now)
                .for_each(|service| delegate.look_at(service, Instant::now()));
        }
        Event::Trouble(Some(cause)) => tracing::warn!("{cause}"),
        _ => {}
    };
    client.watch::<Whole<K>>(query, sink).await;
}

pub async fn run(delegate: &Delegate) {
    let (tenant, host) = (&delegate.config.tenant, &delegate.config.host);
    let own = format!(
        "labelSelector={}&fieldSelector={}",
        escape(&format!("{TENANT_LABEL}={}", delegate.config.name)),
        escape(&format!("metadata.namespace={}", delegate.namespace))
    );
    let stands_for = |_: &Name, object: &Value| {
        object["metadata"]["annotations"][TENANT_SERVICE_ANNOTATION]
            .as_str()
            .map(Name::global)
    };
    tokio::join!(
        watch::<Service>(delegate, tenant, "", |name, _| Some(name.clone())),
        watch::<EndpointSlice>(delegate, tenant, "", |name, slice| Some(Name::new(
            name.namespace(),
            slice["metadata"]["labels"][SERVICE_NAME_LABEL].as_str()?
        ))),
        watch::<Service>(delegate, host, &own, stands_for),
        watch::<EndpointSlice>(delegate, host, &own, stands_for),
        work(delegate),
    );
}

async fn work(delegate: &Delegate) {
    // What was last said about each Service, so that nothing is said twice.
    let mut said = HashMap::new();
    loop {
        let ready: Vec<_> = locked(&delegate.due)
            .extract_if(.., |_, due| *due <= Instant::now())
            .map(|(name, _)| name)
            .collect();
        for name in ready {
            let remark = reconcile(delegate, &name).await.unwrap_or_else(|error| {
                delegate.look_at(name.clone(), Instant::now() + RETRY);
                Some(error.to_string())
            });
            if let Some(remark) = remark
                .as_ref()
                .filter(|remark| said.get(&name) != Some(*remark))
            {
                tracing::warn!("Service {name}: {}", inert(remark));
            }
            said.remove(&name);
            said.extend(remark.map(|remark| (name, remark)));
        }
        let next = locked(&delegate.due)
            .values()
            .min()
            .map_or(Duration::MAX, |due| {
                due.saturating_duration_since(Instant::now())
            });
        let _ = tokio::time::timeout(next, delegate.wake.notified()).await;
    }
}

/// An API without a webhook stores a Service first and leaves these open.
fn awaits_assignment(service: &Value) -> bool {
    let spec = &service["spec"];
    let automatic = spec["type"] == "NodePort"
        || spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false;
    let checks_health = spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local";
    automatic
        && items(&spec["ports"])
            .iter()
            .any(|port| port["nodePort"].is_null())
        || checks_health && spec["healthCheckNodePort"].is_null()
}

/// Whether a Service is from before the delegation. With no webhook to mark it, one that was
/// replaced or that names its address comes without a mark too.
async fn is_older(
    delegate: &Delegate,
    name: &Name,
    service: &Value,
    counterpart: Option<&Value>,
) -> Result<bool, Error> {
    let address = &service["spec"]["clusterIP"];
    if is_delegated(service) || address.is_null() {
        return Ok(false);
    }
    if delegate.webhook_called.load(Ordering::Relaxed) || name.to_string() == API_SERVICE {
        return Ok(true);
    }
    let has_it = counterpart.is_some_and(|own| own["spec"]["clusterIP"] == *address);
    Ok(!has_it && !ranges::is_the_hosts(delegate, service).await?)
}

/// Returns what the operator should know.
async fn reconcile(delegate: &Delegate, name: &Name) -> Result<Option<String>, Error> {
    let _lock = delegate.lock(name).await;
    let (tenant, host) = (&delegate.config.tenant, &delegate.config.host);
    let (stored, counterpart) = (
        get::<Service>(tenant, name).await?.filter(needs_address),
        delegate.counterpart(name).await?,
    );
    let (stored, remark) = match stored {
        Some(service) if is_older(delegate, name, &service, counterpart.as_ref()).await? => {
            let ports = node_ports(&service).cloned().collect();
            locked(&delegate.older_ports).insert(name.clone(), ports);
            let remark = format!(
                "it had {} before the delegation and is left as it is; the super cluster does not \
                 carry its traffic",
                text(&service["spec"]["clusterIP"])
            );
            (
                None,
                Some(remark).filter(|_| name.to_string() != API_SERVICE),
            )
        }
        other => {
            locked(&delegate.older_ports).remove(name);
            (other, None)
        }
    };
    let agree = stored.as_ref().map(copied_spec) == counterpart.as_ref().map(copied_spec);
    // The tenant may be about to store what the webhook admitted, in this run or the last.
    let admitted = locked(&delegate.admitted)
        .get(name)
        .copied()
        .or((stored.is_none() && counterpart.is_some()).then_some(delegate.started));
    if let Some(until) = admitted
        .map(|time| time + delegate.config.orphan_grace)
        .filter(|until| !agree && *until > Instant::now())
    {
        delegate.look_at(name.clone(), until);
        return Ok(remark);
    }
    locked(&delegate.admitted).remove(name);

    let Some(mut service) = stored else {
        slices::mirror(delegate, name, false).await?;
        if let Some(counterpart) = counterpart {
            delete::<Service>(host, &counterpart).await?;
        }
        return Ok(remark);
    };
    let waits = service["spec"]["clusterIP"].is_null();
    let is_open = waits || !is_delegated(&service);
    let asked = service["spec"].clone();
    if is_open || items(&asked["ipFamilies"]).len() > items(&asked["clusterIPs"]).len() {
        ranges::narrow_families(delegate, &mut service).await?;
    }
    let counterpart = match counterpart {
        _ if is_open => delegate.assign(name, &service, false).await?,
        Some(counterpart) if agree && !awaits_assignment(&service) => counterpart,
        // A counterpart of an earlier Service of this name.
        Some(other) if other["spec"]["clusterIP"] != service["spec"]["clusterIP"] => {
            delete::<Service>(host, &other).await?;
            delegate.write(name, &service, None).await?
        }
        Some(existing) => {
            // Whether or not the host takes the change, the address must follow its endpoints.
            slices::mirror(delegate, name, true).await?;
            delegate.write(name, &service, Some(existing)).await?
        }
        None => delegate.write(name, &service, None).await?,
    };
    if is_open || service["spec"] != asked || awaits_assignment(&service) {
        take_assigned(&mut service, &counterpart);
        delegate.mark(name, &mut service);
        service = tenant.replace(&Service::path(name), &service).await?;
    }
    let balancer = &counterpart["status"]["loadBalancer"];
    if service["spec"]["type"] == "LoadBalancer" && service["status"]["loadBalancer"] != *balancer {
        tenant
            .merge(
                &format!("{}/status", Service::path(name)),
                &json!({"status": {"loadBalancer": {"ingress": balancer["ingress"]}}}),
            )
            .await?;
    }
    Ok(slices::mirror(delegate, name, true).await?)
}
