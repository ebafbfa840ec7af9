//! The Service in the host that stands for a tenant's.

use marline_client::kinds::Service;
use marline_client::{ApiError, Kind};
use marline_model::objects::Name;
use marline_model::objects::well_known::{
    SUPER_SERVICE_ANNOTATION, TENANT_LABEL, TENANT_SERVICE_ANNOTATION,
};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::{Delegate, Error, delete, get, items, ranges, text};

/// Nothing else goes down: no selector, external IP, label or annotation of the tenant's.
const COPIED: [&str; 15] = [
    "type",
    "ports",
    "clusterIP",
    "clusterIPs",
    "ipFamilies",
    "ipFamilyPolicy",
    "sessionAffinity",
    "sessionAffinityConfig",
    "internalTrafficPolicy",
    "externalTrafficPolicy",
    "healthCheckNodePort",
    "trafficDistribution",
    "allocateLoadBalancerNodePorts",
    "loadBalancerClass",
    "loadBalancerSourceRanges",
];
const ASSIGNED: [&str; 5] = [
    "clusterIP",
    "clusterIPs",
    "ipFamilies",
    "ipFamilyPolicy",
    "healthCheckNodePort",
];

/// Readable, and different for any two names, whoever chooses them.
pub fn flattened(name: &Name) -> String {
    let readable: String = format!("{}-{}", name.name(), name.namespace())
        .replace('.', "-")
        .chars()
        .take(42)
        .collect();
    let hash: String = digest(&SHA256, name.to_string().as_bytes()).as_ref()[..10]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("{readable}-{hash}")
}

pub fn needs_address(service: &Value) -> bool {
    service["spec"]["type"] != "ExternalName" && service["spec"]["clusterIP"] != "None"
}

pub fn copied_spec(service: &Value) -> Value {
    COPIED
        .iter()
        .filter(|field| !service["spec"][field].is_null())
        .map(|field| (*field, service["spec"][field].clone()))
        .collect()
}

pub fn node_ports(service: &Value) -> impl Iterator<Item = &Value> {
    let ports = items(&service["spec"]["ports"])
        .iter()
        .map(|port| &port["nodePort"]);
    (ports.chain([&service["spec"]["healthCheckNodePort"]])).filter(|port| !port.is_null())
}

pub fn is_delegated(service: &Value) -> bool {
    service["metadata"]["annotations"][SUPER_SERVICE_ANNOTATION].is_string()
}

impl Delegate {
    pub(crate) fn counterpart_name(&self, service: &Name) -> Name {
        Name::new(&self.namespace, &flattened(service))
    }

    pub(crate) async fn counterpart(&self, service: &Name) -> Result<Option<Value>, ApiError> {
        get::<Service>(&self.config.host, &self.counterpart_name(service)).await
    }

    pub(crate) fn metadata(&self, own_name: &Name, service: &Name) -> Value {
        let tenant = &self.config.name;
        json!({
            "namespace": self.namespace,
            "name": own_name.name(),
            "labels": {TENANT_LABEL: tenant},
            "annotations": {TENANT_LABEL: tenant, TENANT_SERVICE_ANNOTATION: service},
        })
    }

    /// Like any update of a Service, this keeps the addresses and ports that `service` leaves open.
    pub(crate) async fn write(
        &self,
        name: &Name,
        service: &Value,
        existing: Option<Value>,
    ) -> Result<Value, ApiError> {
        let (own_name, spec) = (self.counterpart_name(name), copied_spec(service));
        match existing {
            None => {
                self.config
                    .host
                    .create::<Service>(
                        json!({"metadata": self.metadata(&own_name, name), "spec": spec}),
                    )
                    .await
            }
            Some(mut existing) => {
                existing["spec"] = spec;
                self.config
                    .host
                    .replace(&Service::path(&own_name), &existing)
                    .await
            }
        }
    }

    /// For a Service that has no address yet. What an earlier try left is used again.
    /// With `contested`, that try may still be stored, so its address stays.
    pub(crate) async fn assign(
        &self,
        name: &Name,
        service: &Value,
        contested: bool,
    ) -> Result<Value, Error> {
        let asked: Vec<std::net::IpAddr> = items(&service["spec"]["clusterIPs"])
            .iter()
            .chain([&service["spec"]["clusterIP"]])
            .filter_map(|address| marline_client::kinds::parse_address(text(address)))
            .collect();
        let ranges = if asked.is_empty() {
            Vec::new()
        } else {
            ranges::ranges_of(&self.config.host).await?
        };
        if let Some(address) = ranges
            .into_iter()
            .filter_map(marline_model::dns::server_address)
            .find(|address| asked.contains(address))
        {
            return Err(Error::Other(format!(
                "{address} is kept for the super cluster's DNS"
            )));
        }
        let mut existing = self.counterpart(name).await?;
        let differs = |old: &mut Value| {
            ["clusterIP", "ipFamilies", "loadBalancerClass"]
                .iter()
                .any(|field| {
                    !service["spec"][field].is_null()
                        && service["spec"][field] != old["spec"][field]
                })
        };
        if let Some(unfit) = existing.take_if(differs) {
            if contested {
                return Err(Error::Other(format!(
                    "another request for Service {name} has just been given another address; try \
                     again shortly"
                )));
            }
            delete::<Service>(&self.config.host, &unfit).await?;
        }
        let mut refusal = String::new();
        // The tenant may have had the address from before, if the two ranges overlap.
        for _ in 0..4 {
            let counterpart = self.write(name, service, existing.take()).await?;
            match ranges::objection(self, name, &counterpart).await? {
                None => return Ok(counterpart),
                Some(objection) => refusal = objection,
            }
            delete::<Service>(&self.config.host, &counterpart).await?;
        }
        Err(Error::Other(refusal))
    }

    pub(crate) fn mark(&self, name: &Name, service: &mut Value) {
        let annotations = &mut service["metadata"]["annotations"];
        annotations[TENANT_LABEL] = self.config.name.as_str().into();
        annotations[SUPER_SERVICE_ANNOTATION] = self.counterpart_name(name).to_string().into();
    }
}

pub fn take_assigned(service: &mut Value, counterpart: &Value) {
    let (spec, assigned) = (&mut service["spec"], &counterpart["spec"]);
    ASSIGNED
        .iter()
        .filter(|field| !assigned[field].is_null())
        .for_each(|field| spec[field] = assigned[field].clone());
    for (port, own) in spec["ports"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .zip(items(&assigned["ports"]))
    {
        if port.is_object() && !own["nodePort"].is_null() {
            port["nodePort"] = own["nodePort"].clone();
        }
    }
}

/// Whether going from `old` to `new` takes anything from the host. What it only frees can wait
/// until the tenant has stored the change.
pub fn takes_more(new: &Value, old: &Value) -> bool {
    let (spec, before) = (&new["spec"], &old["spec"]);
    let differs = |field: &str| !spec[field].is_null() && spec[field] != before[field];
    let automatic = spec["type"] == "NodePort"
        || spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false;
    let is_new = |port: &Value| {
        if port["nodePort"].is_null() {
            automatic
        } else {
            !items(&before["ports"])
                .iter()
                .any(|own| own["nodePort"] == port["nodePort"])
        }
    };
    let checks_health = spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local";
    differs("ipFamilyPolicy") && text(&spec["ipFamilyPolicy"]) != "SingleStack"
        || items(&spec["ports"]).iter().any(is_new)
        || checks_health && before["healthCheckNodePort"].is_null()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_read_alike_do_not_collide() {
        let long = "a".repeat(63);
        let names = [("c", "a-b"), ("b-c", "a"), ("x", &long), ("y", &long)]
            .map(|(namespace, name)| flattened(&Name::new(namespace, name)));
        assert_eq!(
            std::collections::HashSet::from(names.clone()).len(),
            names.len()
        );
        assert!(names.iter().all(|name| name.len() <= 63));
    }
}
