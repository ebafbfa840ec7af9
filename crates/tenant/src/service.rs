//! What is read from a Service, and copied between it and its counterpart.

use marline_model::objects::well_known::SUPER_SERVICE_ANNOTATION;
use serde_json::Value;

use crate::objects::{items, pick, text};

/// The fields of `spec` that are copied to the super cluster. A selector or an external IP would
/// let a tenant reach for pods and addresses that are not its own.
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
/// The fields of `spec` that are copied back, besides the node ports.
const ASSIGNED: [&str; 5] = [
    "clusterIP",
    "clusterIPs",
    "ipFamilies",
    "ipFamilyPolicy",
    "healthCheckNodePort",
];

pub fn needs_address(service: &Value) -> bool {
    service["spec"]["type"] != "ExternalName" && service["spec"]["clusterIP"] != "None"
}

pub fn copied_spec(service: &Value) -> Value {
    pick(&service["spec"], &COPIED)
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

pub fn take_assigned(service: &mut Value, counterpart: &Value) {
    let (spec, assigned) = (&mut service["spec"], &counterpart["spec"]);
    for field in ASSIGNED {
        if !assigned[field].is_null() {
            spec[field] = assigned[field].clone();
        }
    }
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

fn assigns_node_ports(spec: &Value) -> bool {
    spec["type"] == "NodePort"
        || spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false
}

fn has_health_check(spec: &Value) -> bool {
    spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local"
}

/// An API without a webhook stores a Service first, and leaves its node ports unset.
pub fn awaits_node_ports(service: &Value) -> bool {
    let spec = &service["spec"];
    let lacks_one = items(&spec["ports"])
        .iter()
        .any(|port| port["nodePort"].is_null());
    assigns_node_ports(spec) && lacks_one
        || has_health_check(spec) && spec["healthCheckNodePort"].is_null()
}

/// Whether going from `old` to `new` needs an address or a port from the super cluster. An update
/// that only frees some can wait until the tenant has stored it.
pub fn allocates(new: &Value, old: &Value) -> bool {
    let (spec, before) = (&new["spec"], &old["spec"]);
    let is_new = |port: &Value| match &port["nodePort"] {
        Value::Null => assigns_node_ports(spec),
        stated => !items(&before["ports"])
            .iter()
            .any(|own| own["nodePort"] == *stated),
    };
    becomes_dual_stack(new, old)
        || items(&spec["ports"]).iter().any(is_new)
        || has_health_check(spec) && before["healthCheckNodePort"].is_null()
}

pub fn becomes_dual_stack(new: &Value, old: &Value) -> bool {
    let policy = &new["spec"]["ipFamilyPolicy"];
    !policy.is_null() && *policy != old["spec"]["ipFamilyPolicy"] && text(policy) != "SingleStack"
}
