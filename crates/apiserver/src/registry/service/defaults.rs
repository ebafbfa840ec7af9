//! A Service's defaults, what an update keeps, and what a change of type clears.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::spec::{Spec, node_ports_of};
use crate::schema::Zeroed;

const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;

pub fn fill(spec: &mut Value) {
    spec.default_to("type", "ClusterIP");
    spec.default_to("sessionAffinity", "None");
    match spec["sessionAffinity"].text() {
        "None" => {
            spec.unset("sessionAffinityConfig");
        }
        "ClientIP" => spec["sessionAffinityConfig"]["clientIP"]
            .default_to("timeoutSeconds", DEFAULT_AFFINITY_SECONDS),
        _ => {}
    }
    for port in spec.items_mut("ports") {
        port.default_to("protocol", "TCP");
        if port["targetPort"].is_null() || port["targetPort"] == "" {
            port["targetPort"] = port["port"].clone();
        }
    }
    if spec.is_external() {
        spec.default_to("externalTrafficPolicy", "Cluster");
    }
    if spec.is("LoadBalancer") {
        spec.default_to("allocateLoadBalancerNodePorts", true);
    }
    if !spec.is("ExternalName") {
        spec.default_to("internalTrafficPolicy", "Cluster");
    } else if matches!(spec["internalTrafficPolicy"].text(), "Cluster" | "Local") {
        spec.unset("internalTrafficPolicy");
    }
}

pub fn fill_status(service: &mut Value) {
    service["status"].default_to("loadBalancer", json!({}));
    for ingress in service["status"]["loadBalancer"].items_mut("ingress") {
        if !ingress["ip"].is_null() {
            ingress.default_to("ipMode", "VIP");
        }
    }
}

/// Lets a client send the same manifest again without losing what was assigned.
pub fn keep_assigned(spec: &mut Value, old: &Value) {
    let keep = |spec: &mut Value, field: &str| {
        if spec[field].is_null() {
            spec.set(field, old[field].clone());
        }
    };
    if !spec.is("ExternalName") && !old.is("ExternalName") {
        keep(spec, "clusterIP");
        keep(spec, "clusterIPs");
    }
    if spec.has_health_check() && old.has_health_check() {
        keep(spec, "healthCheckNodePort");
    }
    if spec.assigns_node_ports() && old.assigns_node_ports() {
        let stated: HashSet<_> = node_ports_of(spec).collect();
        let by_name: HashMap<_, _> = old["ports"]
            .items()
            .iter()
            .filter_map(|port| Some((port["name"].text(), port["nodePort"].as_i64()?)))
            .collect();
        for port in spec.items_mut("ports") {
            if let Some(earlier) = by_name
                .get(port["name"].text())
                .filter(|earlier| !stated.contains(earlier))
            {
                port.default_to("nodePort", *earlier);
            }
        }
    }
}

/// Follows `clusterIP` with `clusterIPs`, for clients that know only the first.
pub fn align_cluster_ips(spec: &mut Value, old: Option<&Value>) {
    let from_single = spec["clusterIP"]
        .as_str()
        .map_or(Value::Null, |address| json!([address]));
    match old {
        None if spec["clusterIPs"].is_null() => spec.set("clusterIPs", from_single),
        Some(old) if old["clusterIP"] == spec["clusterIP"] && spec["clusterIPs"].is_null() => {
            spec.set("clusterIPs", old["clusterIPs"].clone())
        }
        Some(old)
            if old["clusterIP"] != spec["clusterIP"] && old["clusterIPs"] == spec["clusterIPs"] =>
        {
            spec.set("clusterIPs", from_single)
        }
        _ => {}
    }
}

/// Drops what only the old type could have, unless the client changed it in the same request.
pub fn drop_with_type(spec: &mut Value, old: &Value) {
    let mut groups: Vec<&[&str]> = Vec::new();
    if spec.is("ExternalName") && !old.is("ExternalName") {
        groups.extend([
            &["clusterIP", "clusterIPs"][..],
            &["ipFamilies"],
            &["ipFamilyPolicy"],
        ]);
    }
    if old.has_health_check() && !spec.has_health_check() {
        groups.push(&["healthCheckNodePort"]);
    }
    if old.is("LoadBalancer") && !spec.is("LoadBalancer") {
        groups.extend([
            &["allocateLoadBalancerNodePorts"][..],
            &["loadBalancerClass"],
        ]);
    }
    if old.is_external() && !spec.is_external() {
        groups.push(&["externalTrafficPolicy"]);
    }
    for fields in groups {
        if fields.iter().all(|field| spec[field] == old[field]) {
            for field in fields {
                spec.unset(field);
            }
        }
    }
    let earlier: HashSet<_> = node_ports_of(old).collect();
    if old.has_node_ports()
        && !spec.has_node_ports()
        && node_ports_of(spec).all(|port| earlier.contains(&port))
    {
        for port in spec.items_mut("ports") {
            port.unset("nodePort");
        }
    }
}
