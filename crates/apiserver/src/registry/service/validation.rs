//! What a Service may be, once its defaults and addresses are in.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::families;
use super::spec::Spec;
use crate::allocation::parse_lenient;
use crate::registry::metadata::validate_labels;
use crate::registry::{Settings, syntax};
use crate::schema::Zeroed;
use crate::status::FieldErrors;

const ONLY_FOR_LOAD_BALANCERS: &str = "may only be used when `type` is 'LoadBalancer'";
const TRAFFIC_POLICIES: &[&str] = &["Cluster", "Local"];
const MAX_AFFINITY_SECONDS: i64 = 86_400;

pub fn validate(
    settings: &Settings,
    service: &mut Value,
    old: Option<&Value>,
    errors: &mut FieldErrors,
) {
    if old.is_some_and(|old| old["spec"]["type"] != service["spec"]["type"])
        && !service["spec"].is("LoadBalancer")
    {
        service["status"]["loadBalancer"] = json!({});
    }
    let spec = &service["spec"];
    validate_type(spec, errors);
    validate_ports(spec, errors);
    validate_labels("spec.selector", &spec["selector"], errors);
    errors.one_of(
        "spec.sessionAffinity",
        spec["sessionAffinity"].text(),
        &["ClientIP", "None"],
    );
    let timeout = spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].int();
    if spec["sessionAffinity"] == "ClientIP" && !(1..=MAX_AFFINITY_SECONDS).contains(&timeout) {
        errors.invalid(
            "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
            timeout,
            format_args!("must be between 1 and {MAX_AFFINITY_SECONDS}"),
        );
    }
    families::validate(spec, errors);
    for (index, address) in spec["externalIPs"].items().iter().enumerate() {
        errors.endpoint_address(format_args!("spec.externalIPs[{index}]"), address.text());
    }
    validate_load_balancer(service, errors);
    validate_traffic(spec, errors);
    if let Some(old) = old.map(|old| &old["spec"]) {
        families::validate_change(spec, old, errors);
        if spec.is("LoadBalancer")
            && old.is("LoadBalancer")
            && spec["loadBalancerClass"] != old["loadBalancerClass"]
        {
            errors.invalid(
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
            errors.forbidden("spec.healthCheckNodePort", "field is immutable");
        }
    }
    // An ExternalName Service may keep a `clusterIP` that means nothing, and then shows it in both
    // fields.
    super::defaults::align_cluster_ips(&mut service["spec"], None);
}

fn validate_type(spec: &Value, errors: &mut FieldErrors) {
    if spec["ports"].is_null() && !spec.is_headless() && !spec.is("ExternalName") {
        errors.required("spec.ports", "");
    }
    if spec.has_node_ports() && spec.is_headless() {
        errors.invalid(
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
            errors.forbidden(
                format_args!("spec.{field}"),
                "may not be set for ExternalName services",
            );
        }
        let name = spec["externalName"].text();
        match name.strip_suffix('.').unwrap_or(name) {
            "" => errors.required("spec.externalName", ""),
            name => errors.check("spec.externalName", name, syntax::dns_subdomain),
        }
    }
    errors.one_of(
        "spec.type",
        spec["type"].text(),
        &["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"],
    );
}

fn validate_ports(spec: &Value, errors: &mut FieldErrors) {
    let ports = spec["ports"].items();
    let (mut names, mut numbers, mut node_ports) = (HashSet::new(), HashSet::new(), HashSet::new());
    for (index, port) in ports.iter().enumerate() {
        let field = |name: &str| format!("spec.ports[{index}].{name}");
        let protocol = port["protocol"].text();
        match port["name"].as_str() {
            None if ports.len() > 1 => errors.required(field("name"), ""),
            None => {}
            Some(name) => {
                errors.check(field("name"), name, syntax::dns_label);
                if !names.insert(name) {
                    errors.duplicate(field("name"), name);
                }
            }
        }
        errors.port_number(field("port"), port["port"].int());
        errors.one_of(field("protocol"), protocol, syntax::PROTOCOLS);
        match port["targetPort"].as_str() {
            Some(name) => errors.check(field("targetPort"), name, syntax::port_name),
            None => errors.port_number(field("targetPort"), port["targetPort"].int()),
        }
        if let Some(name) = port["appProtocol"].as_str() {
            errors.check(field("appProtocol"), name, syntax::qualified_name);
        }
        if let Some(node_port) = port["nodePort"].as_i64() {
            if spec.is("ClusterIP") {
                errors.forbidden(
                    field("nodePort"),
                    "may not be used when `type` is 'ClusterIP'",
                );
            }
            if !node_ports.insert((protocol, node_port)) {
                errors.duplicate(field("nodePort"), node_port);
            }
        }
        if !numbers.insert((protocol, port["port"].int())) {
            errors.duplicate(
                format_args!("spec.ports[{index}]"),
                json!({"port": port["port"], "protocol": protocol}),
            );
        }
    }
}

fn validate_load_balancer(service: &Value, errors: &mut FieldErrors) {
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
            errors.forbidden(path, ONLY_FOR_LOAD_BALANCERS);
        }
    }
    for (index, range) in spec["loadBalancerSourceRanges"].items().iter().enumerate() {
        errors.cidr(
            format_args!("spec.LoadBalancerSourceRanges[{index}]"),
            range.text().trim(),
        );
    }
    if let Some(class) = spec["loadBalancerClass"]
        .as_str()
        .filter(|_| spec.is("LoadBalancer"))
    {
        errors.check("spec.loadBalancerClass", class, syntax::qualified_name);
    }
    let ingresses = service["status"]["loadBalancer"]["ingress"].items();
    if !ingresses.is_empty() && !spec.is("LoadBalancer") {
        return errors.forbidden(
            "status.loadBalancer.ingress",
            "may only be used when `spec.type` is 'LoadBalancer'",
        );
    }
    for (index, ingress) in ingresses.iter().enumerate() {
        let field = |name: &str| format!("status.loadBalancer.ingress[{index}].{name}");
        if let Some(address) = ingress["ip"].as_str() {
            errors.address(field("ip"), address);
            errors.one_of(field("ipMode"), ingress["ipMode"].text(), &["Proxy", "VIP"]);
        } else if !ingress["ipMode"].is_null() {
            errors.forbidden(field("ipMode"), "may not be specified when `ip` is not set");
        }
        if let Some(name) = ingress["hostname"].as_str() {
            errors.check(field("hostname"), name, syntax::dns_subdomain);
            if parse_lenient(name).is_some() {
                errors.invalid(
                    field("hostname"),
                    name,
                    "must be a DNS name, not an IP address",
                );
            }
        }
    }
}

fn validate_traffic(spec: &Value, errors: &mut FieldErrors) {
    match spec["externalTrafficPolicy"].as_str() {
        Some(policy) if spec.is_external() => {
            errors.one_of("spec.externalTrafficPolicy", policy, TRAFFIC_POLICIES)
        }
        Some(policy) => errors.invalid(
            "spec.externalTrafficPolicy",
            policy,
            "may only be set for externally-accessible services",
        ),
        None => {}
    }
    match spec["healthCheckNodePort"].as_i64() {
        Some(port) if spec.has_health_check() => {
            errors.port_number("spec.healthCheckNodePort", port)
        }
        Some(port) => errors.invalid(
            "spec.healthCheckNodePort",
            port,
            "may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'",
        ),
        None => {}
    }
    if let Some(policy) = spec["internalTrafficPolicy"].as_str() {
        errors.one_of("spec.internalTrafficPolicy", policy, TRAFFIC_POLICIES);
    }
    if let Some(distribution) = spec["trafficDistribution"].as_str() {
        errors.one_of(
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
