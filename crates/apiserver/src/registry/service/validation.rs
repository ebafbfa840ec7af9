//! What a Service may be, once its defaults and addresses are in.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Spec, families};
use crate::allocation::parse_lenient;
use crate::registry::metadata::validate_labels;
use crate::registry::{Settings, syntax};
use crate::schema::Zeroed;
use crate::status::Faults;

const ONLY_FOR_BALANCERS: &str = "may only be used when `type` is 'LoadBalancer'";
const TRAFFIC_POLICIES: &[&str] = &["Cluster", "Local"];
const MAX_AFFINITY_SECONDS: i64 = 86_400;

pub fn validate(
    settings: &Settings,
    service: &mut Value,
    old: Option<&Value>,
    faults: &mut Faults,
) {
    if old.is_some_and(|old| old["spec"]["type"] != service["spec"]["type"])
        && !service["spec"].is("LoadBalancer")
    {
        service["status"]["loadBalancer"] = json!({});
    }
    let spec = &service["spec"];
    validate_type(spec, faults);
    validate_ports(spec, faults);
    validate_labels("spec.selector", &spec["selector"], faults);
    faults.one_of(
        "spec.sessionAffinity",
        spec["sessionAffinity"].text(),
        &["ClientIP", "None"],
    );
    let timeout = spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].int();
    if spec["sessionAffinity"] == "ClientIP" && !(1..=MAX_AFFINITY_SECONDS).contains(&timeout) {
        faults.invalid(
            "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
            timeout,
            format_args!("must be between 1 and {MAX_AFFINITY_SECONDS}"),
        );
    }
    families::validate(spec, faults);
    for (index, address) in spec["externalIPs"].items().iter().enumerate() {
        faults.endpoint_address(format_args!("spec.externalIPs[{index}]"), address.text());
    }
    validate_balancer(service, faults);
    validate_traffic(spec, faults);
    if let Some(old) = old.map(|old| &old["spec"]) {
        families::validate_change(spec, old, faults);
        if spec.is("LoadBalancer")
            && old.is("LoadBalancer")
            && spec["loadBalancerClass"] != old["loadBalancerClass"]
        {
            faults.invalid(
                "spec.loadBalancerClass",
                &spec["loadBalancerClass"],
                "may not change once set",
            );
        }
        let awaited = settings.external_assignment && old["healthCheckNodePort"].is_null();
        if spec.has_health_check()
            && old.has_health_check()
            && !awaited
            && spec["healthCheckNodePort"] != old["healthCheckNodePort"]
        {
            faults.forbidden("spec.healthCheckNodePort", "field is immutable");
        }
    }
    // An ExternalName Service may keep a `clusterIP` that means nothing, and then shows it in both
    // fields.
    super::defaults::align_cluster_ips(&mut service["spec"], None);
}

fn validate_type(spec: &Value, faults: &mut Faults) {
    if spec["ports"].is_null() && !spec.is_headless() && !spec.is("ExternalName") {
        faults.required("spec.ports", "");
    }
    if spec.has_node_ports() && spec.is_headless() {
        faults.invalid(
            "spec.clusterIPs[0]",
            "None",
            format_args!(
                "may not be set to 'None' for {} services",
                spec["type"].text()
            ),
        );
    }
    if spec.is("ExternalName") {
        for field in ["clusterIPs", "ipFamilies", "ipFamilyPolicy"]
            .into_iter()
            .filter(|field| !spec[field].is_null())
        {
            faults.forbidden(
                format_args!("spec.{field}"),
                "may not be set for ExternalName services",
            );
        }
        let name = spec["externalName"].text();
        match name.strip_suffix('.').unwrap_or(name) {
            "" => faults.required("spec.externalName", ""),
            name => faults.check("spec.externalName", name, syntax::dns_subdomain),
        }
    }
    faults.one_of(
        "spec.type",
        spec["type"].text(),
        &["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"],
    );
}

fn validate_ports(spec: &Value, faults: &mut Faults) {
    let ports = spec["ports"].items();
    let (mut names, mut numbers, mut node_ports) = (HashSet::new(), HashSet::new(), HashSet::new());
    for (index, port) in ports.iter().enumerate() {
        let field = |name: &str| format!("spec.ports[{index}].{name}");
        let protocol = port["protocol"].text();
        match port["name"].as_str() {
            None if ports.len() > 1 => faults.required(field("name"), ""),
            None => {}
            Some(name) => {
                faults.check(field("name"), name, syntax::dns_label);
                if !names.insert(name) {
                    faults.duplicate(field("name"), name);
                }
            }
        }
        faults.port_number(field("port"), port["port"].int());
        faults.one_of(field("protocol"), protocol, syntax::PROTOCOLS);
        match port["targetPort"].as_str() {
            Some(name) => faults.check(field("targetPort"), name, syntax::port_name),
            None => faults.port_number(field("targetPort"), port["targetPort"].int()),
        }
        if let Some(name) = port["appProtocol"].as_str() {
            faults.check(field("appProtocol"), name, syntax::qualified_name);
        }
        if let Some(node_port) = port["nodePort"].as_i64() {
            if spec.is("ClusterIP") {
                faults.forbidden(
                    field("nodePort"),
                    "may not be used when `type` is 'ClusterIP'",
                );
            }
            if !node_ports.insert((protocol, node_port)) {
                faults.duplicate(field("nodePort"), node_port);
            }
        }
        if !numbers.insert((protocol, port["port"].int())) {
            faults.duplicate(
                format_args!("spec.ports[{index}]"),
                json!({"port": port["port"], "protocol": protocol}),
            );
        }
    }
}

fn validate_balancer(service: &Value, faults: &mut Faults) {
    let spec = &service["spec"];
    // The capital letter in the first is kube-apiserver's.
    for (path, field) in [
        ("spec.LoadBalancerSourceRanges", "loadBalancerSourceRanges"),
        (
            "spec.allocateLoadBalancerNodePorts",
            "allocateLoadBalancerNodePorts",
        ),
        ("spec.loadBalancerClass", "loadBalancerClass"),
    ] {
        if !spec[field].is_null() && !spec.is("LoadBalancer") {
            faults.forbidden(path, ONLY_FOR_BALANCERS);
        }
    }
    for (index, range) in spec["loadBalancerSourceRanges"].items().iter().enumerate() {
        faults.cidr(
            format_args!("spec.LoadBalancerSourceRanges[{index}]"),
            range.text().trim(),
        );
    }
    if let Some(class) = spec["loadBalancerClass"]
        .as_str()
        .filter(|_| spec.is("LoadBalancer"))
    {
        faults.check("spec.loadBalancerClass", class, syntax::qualified_name);
    }
    let points = service["status"]["loadBalancer"]["ingress"].items();
    if !points.is_empty() && !spec.is("LoadBalancer") {
        return faults.forbidden(
            "status.loadBalancer.ingress",
            "may only be used when `spec.type` is 'LoadBalancer'",
        );
    }
    for (index, point) in points.iter().enumerate() {
        let field = |name: &str| format!("status.loadBalancer.ingress[{index}].{name}");
        if let Some(address) = point["ip"].as_str() {
            faults.address(field("ip"), address);
            faults.one_of(field("ipMode"), point["ipMode"].text(), &["Proxy", "VIP"]);
        } else if !point["ipMode"].is_null() {
            faults.forbidden(field("ipMode"), "may not be specified when `ip` is not set");
        }
        if let Some(name) = point["hostname"].as_str() {
            faults.check(field("hostname"), name, syntax::dns_subdomain);
            if parse_lenient(name).is_some() {
                faults.invalid(
                    field("hostname"),
                    name,
                    "must be a DNS name, not an IP address",
                );
            }
        }
    }
}

fn validate_traffic(spec: &Value, faults: &mut Faults) {
    match spec["externalTrafficPolicy"].as_str() {
        Some(policy) if spec.is_external() => {
            faults.one_of("spec.externalTrafficPolicy", policy, TRAFFIC_POLICIES)
        }
        Some(policy) => faults.invalid(
            "spec.externalTrafficPolicy",
            policy,
            "may only be set for externally-accessible services",
        ),
        None => {}
    }
    match spec["healthCheckNodePort"].as_i64() {
        Some(port) if spec.has_health_check() => {
            faults.port_number("spec.healthCheckNodePort", port)
        }
        Some(port) => faults.invalid(
            "spec.healthCheckNodePort",
            port,
            "may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'",
        ),
        None => {}
    }
    if let Some(policy) = spec["internalTrafficPolicy"].as_str() {
        faults.one_of("spec.internalTrafficPolicy", policy, TRAFFIC_POLICIES);
    }
    if let Some(distribution) = spec["trafficDistribution"].as_str() {
        faults.one_of(
            "spec.trafficDistribution",
            distribution,
            &["PreferClose", "PreferSameZone", "PreferSameNode"],
        );
    }
}

pub fn warnings(spec: &Value) -> Vec<String> {
    let mut warnings = Vec::new();
    for field in ["clusterIPs", "externalIPs"] {
        for (index, text) in spec[field].items().iter().map(Zeroed::text).enumerate() {
            if let Some(address) = parse_lenient(text).filter(|address| address.to_string() != text)
            {
                warnings.push(format!(
                    "spec.{field}[{index}]: {text:?} is read as {address}; write it that way"
                ));
            }
        }
    }
    if !spec.is("ExternalName") && !spec["externalName"].is_null() {
        warnings
            .push("spec.externalName is ignored when spec.type is not \"ExternalName\"".to_owned());
    }
    warnings
}
