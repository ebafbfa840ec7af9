//! A stored object: its JSON, and the little that indexes and controllers need without parsing it.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde_json::Value;

use crate::allocation;
use crate::kind::Kind;
use crate::schema::Zeroed;

#[derive(Debug)]
pub struct Object {
    /// `namespace/name`, or the name alone.
    pub key: Arc<str>,
    pub revision: u64,
    pub json: Box<[u8]>,
    pub labels: Labels,
    /// Their UIDs.
    pub owners: Box<[Box<str>]>,
    pub terminating: bool,
    pub facts: Facts,
}

#[derive(Debug, PartialEq)]
pub enum Facts {
    None,
    Service {
        selector: Labels,
        node_ports: Box<[u16]>,
    },
    Pod(Box<PodFacts>),
    Ranges(Box<[IpNet]>),
}

#[derive(Debug, PartialEq)]
pub struct PodFacts {
    pub uid: String,
    /// Empty once the pod has finished.
    pub addresses: Vec<IpAddr>,
    pub ready: bool,
    pub node: String,
    pub hostname: String,
    pub subdomain: String,
    pub named_ports: Vec<NamedPort>,
}

#[derive(Debug, PartialEq)]
pub struct NamedPort {
    pub name: String,
    pub protocol: String,
    pub number: i64,
}

pub fn key(namespace: &str, name: &str) -> String {
    if namespace.is_empty() {
        name.to_owned()
    } else {
        format!("{namespace}/{name}")
    }
}

/// The namespace and the name in a key.
pub fn split_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or(("", key))
}

impl Object {
    pub fn new(kind: Kind, revision: u64, value: &Value) -> Object {
        let metadata = &value["metadata"];
        Object {
            key: key(metadata["namespace"].text(), metadata["name"].text()).into(),
            revision,
            // Copied to its exact size; shrinking the buffer in place would leave holes in the
            // heap.
            json: to_json(value).as_slice().into(),
            labels: Labels::new(&metadata["labels"]),
            owners: metadata["ownerReferences"]
                .items()
                .iter()
                .map(|owner| owner["uid"].text().into())
                .collect(),
            terminating: !metadata["deletionTimestamp"].is_null(),
            facts: Facts::of(kind, value),
        }
    }

    pub fn namespace(&self) -> &str {
        split_key(&self.key).0
    }

    pub fn name(&self) -> &str {
        split_key(&self.key).1
    }

    pub fn value(&self) -> Value {
        serde_json::from_slice(&self.json).expect("written from a value of bounded depth")
    }

    /// The selector of a Service that has one.
    pub fn selector(&self) -> Option<&Labels> {
        match &self.facts {
            Facts::Service { selector, .. } if !selector.0.is_empty() => Some(selector),
            _ => None,
        }
    }

    pub fn ranges(&self) -> &[IpNet] {
        match &self.facts {
            Facts::Ranges(ranges) => ranges,
            _ => &[],
        }
    }
}

pub fn to_json(value: &Value) -> Vec<u8> {
    let mut json = Vec::with_capacity(1024);
    serde_json::to_writer(&mut json, value).expect("a value always serializes");
    json
}

impl Facts {
    fn of(kind: Kind, value: &Value) -> Facts {
        let spec = &value["spec"];
        match kind {
            Kind::Service => Facts::Service {
                selector: Labels::new(&spec["selector"]),
                node_ports: (spec["ports"].items().iter())
                    .map(|port| &port["nodePort"])
                    .chain([&spec["healthCheckNodePort"]])
                    // An ExternalName Service may still show ports that it no longer has.
                    .filter(|_| spec["type"] != "ExternalName")
                    .filter_map(|port| port.as_i64()?.try_into().ok())
                    .collect(),
            },
            Kind::Pod => Facts::Pod(Box::new(PodFacts::of(value))),
            Kind::ServiceCidr => Facts::Ranges(
                spec["cidrs"]
                    .items()
                    .iter()
                    .filter_map(|cidr| cidr.text().parse().ok())
                    .collect(),
            ),
            _ => Facts::None,
        }
    }
}

impl PodFacts {
    fn of(pod: &Value) -> PodFacts {
        let (spec, status) = (&pod["spec"], &pod["status"]);
        let finished = matches!(status["phase"].text(), "Succeeded" | "Failed");
        let addresses = if finished {
            &[]
        } else {
            status["podIPs"].items()
        };
        let sidecars = spec["initContainers"]
            .items()
            .iter()
            .filter(|container| container["restartPolicy"] == "Always");
        PodFacts {
            uid: pod["metadata"]["uid"].text().to_owned(),
            addresses: addresses
                .iter()
                .filter_map(|entry| allocation::parse_lenient(entry["ip"].text()))
                .collect(),
            ready: status["conditions"]
                .items()
                .iter()
                .any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
            node: spec["nodeName"].text().to_owned(),
            hostname: spec["hostname"].text().to_owned(),
            subdomain: spec["subdomain"].text().to_owned(),
            named_ports: (spec["containers"].items().iter().chain(sidecars))
                .flat_map(|container| container["ports"].items())
                .filter_map(|port| {
                    Some(NamedPort {
                        name: port["name"].as_str()?.to_owned(),
                        protocol: port["protocol"].text().to_owned(),
                        number: port["containerPort"].int(),
                    })
                })
                .collect(),
        }
    }
}

/// Validated labels as `key=value,` repeated, which takes one allocation for all of them.
#[derive(Debug, PartialEq)]
pub struct Labels(Box<str>);

impl Labels {
    fn new(map: &Value) -> Labels {
        let text: String = map
            .pairs()
            .flat_map(|(key, value)| [key, "=", value, ","])
            .collect();
        Labels(text.as_str().into())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split(',').filter_map(|pair| pair.split_once('='))
    }

    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.iter()
            .find(|(key, _)| *key == wanted)
            .map(|(_, value)| value)
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.iter()
            .all(|(key, value)| labels.get(key) == Some(value))
    }
}
