//! Who belongs to a Service: the pods that it selects, or the addresses that its user listed.

use std::net::IpAddr;

use marline_model::objects::well_known::ZONE_LABEL;
use serde_json::{Value, json};

use crate::allocation::{family, parse_lenient};
use crate::kind::Kind;
use crate::schema::Zeroed;
use crate::store::{Facts, Labels, Object, PodFacts, State};

pub struct Member {
    pub address: IpAddr,
    /// As a slice lists them.
    pub ports: Vec<Value>,
    /// As a slice lists it.
    pub endpoint: Value,
}

pub fn zone_of(node: Option<&Object>) -> Option<&str> {
    node?.labels.get(ZONE_LABEL)
}

pub fn node_of(pod: &Object) -> &str {
    match &pod.facts {
        Facts::Pod(facts) => &facts.node,
        _ => "",
    }
}

pub fn selected(state: &State, service: &Value, selector: &Labels) -> Vec<Member> {
    let (spec, namespace) = (&service["spec"], service["metadata"]["namespace"].text());
    let mut members = Vec::new();
    for pod in state.pods_selected_by(namespace, selector) {
        let Facts::Pod(facts) = &pod.facts else {
            continue;
        };
        let ports: Vec<_> = spec["ports"]
            .items()
            .iter()
            .filter_map(|port| resolve(port, facts))
            .collect();
        let ready = spec["publishNotReadyAddresses"] == true || facts.ready && !pod.terminating;
        let mut endpoint = json!({
            "conditions": {
                "ready": ready,
                "serving": facts.ready,
                "terminating": pod.terminating,
            },
            "targetRef": {
                "kind": "Pod",
                "namespace": namespace,
                "name": pod.name(),
                "uid": facts.uid,
            },
        });
        if !facts.hostname.is_empty() && service["metadata"]["name"] == facts.subdomain {
            endpoint["hostname"] = facts.hostname.as_str().into();
        }
        if !facts.node.is_empty() {
            endpoint["nodeName"] = facts.node.as_str().into();
            endpoint.set(
                "zone",
                json!(zone_of(state.get(Kind::Node, &facts.node).as_deref())),
            );
        }
        add_hints(&mut endpoint, spec["trafficDistribution"].text());
        for address in facts.addresses.iter().filter(|address| {
            spec["ipFamilies"]
                .items()
                .contains(&family(**address).into())
        }) {
            endpoint["addresses"] = json!([address]);
            members.push(Member {
                address: *address,
                ports: ports.clone(),
                endpoint: endpoint.clone(),
            });
        }
    }
    members
}

fn resolve(port: &Value, pod: &PodFacts) -> Option<Value> {
    let number = match &port["targetPort"] {
        Value::String(wanted) => {
            pod.named_ports
                .iter()
                .find(|named| named.name == *wanted && port["protocol"] == named.protocol)?
                .number
        }
        number => number.int(),
    };
    Some(slice_port(port, number))
}

fn slice_port(port: &Value, number: i64) -> Value {
    let mut resolved =
        json!({"name": port["name"].text(), "protocol": port["protocol"], "port": number});
    resolved.set("appProtocol", port["appProtocol"].clone());
    resolved
}

fn add_hints(endpoint: &mut Value, distribution: &str) {
    if distribution.is_empty() || endpoint["conditions"]["ready"] != true {
        return;
    }
    if !endpoint["zone"].is_null() {
        endpoint["hints"]["forZones"] = json!([{"name": endpoint["zone"]}]);
    }
    if distribution == "PreferSameNode" && !endpoint["nodeName"].is_null() {
        endpoint["hints"]["forNodes"] = json!([{"name": endpoint["nodeName"]}]);
    }
}

pub fn listed(endpoints: &Value) -> Vec<Member> {
    let mut members = Vec::new();
    for subset in endpoints["subsets"].items() {
        let ports: Vec<_> = subset["ports"]
            .items()
            .iter()
            .map(|port| slice_port(port, port["port"].int()))
            .collect();
        for (list, ready) in [("addresses", true), ("notReadyAddresses", false)] {
            for entry in subset[list].items() {
                let Some(address) = parse_lenient(entry["ip"].text()) else {
                    continue;
                };
                let mut endpoint = json!({"addresses": [address], "conditions": {"ready": ready}});
                copy_identity(entry, &mut endpoint);
                members.push(Member {
                    address,
                    ports: ports.clone(),
                    endpoint,
                });
            }
        }
    }
    members
}

/// Copies the fields that Endpoints and slices name alike.
pub fn copy_identity(from: &Value, to: &mut Value) {
    for field in ["hostname", "nodeName", "targetRef"] {
        to.set(field, from[field].clone());
    }
}
