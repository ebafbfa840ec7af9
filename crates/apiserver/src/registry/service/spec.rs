//! Questions about a Service's `spec`.

use serde_json::Value;

use crate::schema::Zeroed;

pub trait Spec {
    fn is(&self, service_type: &str) -> bool;
    fn is_headless(&self) -> bool;
    fn has_node_ports(&self) -> bool;
    fn assigns_node_ports(&self) -> bool;
    fn has_health_check(&self) -> bool;
    fn is_external(&self) -> bool;
}

impl Spec for Value {
    fn is(&self, service_type: &str) -> bool {
        self["type"] == service_type
    }

    fn is_headless(&self) -> bool {
        self["clusterIPs"].items() == ["None"]
    }

    fn has_node_ports(&self) -> bool {
        self.is("NodePort") || self.is("LoadBalancer")
    }

    fn assigns_node_ports(&self) -> bool {
        self.is("NodePort")
            || self.is("LoadBalancer") && self["allocateLoadBalancerNodePorts"] != false
    }

    fn has_health_check(&self) -> bool {
        self.is("LoadBalancer") && self["externalTrafficPolicy"] == "Local"
    }

    fn is_external(&self) -> bool {
        self.has_node_ports() || self.is("ClusterIP") && !self["externalIPs"].is_null()
    }
}

pub fn node_ports_of(spec: &Value) -> impl Iterator<Item = i64> {
    spec["ports"]
        .items()
        .iter()
        .filter_map(|port| port["nodePort"].as_i64())
}
