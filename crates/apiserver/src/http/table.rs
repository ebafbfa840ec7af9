//! The columns that `kubectl get` prints.

use marline_model::text::age;
use serde_json::{Value, json};

use super::Call;
use crate::kind::Kind;
use crate::schema::Zeroed;

/// A heading that ends in `+` shows only with `-o wide`.
type Column = (&'static str, fn(&Value) -> String);

const NAME: Column = ("Name", |o| plain(&o["metadata"]["name"]));
const AGE: Column = ("Age", |o| since(&o["metadata"]["creationTimestamp"]));

fn columns_of(kind: Kind) -> &'static [Column] {
    match kind {
        Kind::Namespace => &[NAME, ("Status", |o| plain(&o["status"]["phase"])), AGE],
        Kind::ServiceCidr => &[
            NAME,
            ("CIDRs", |o| {
                list(o["spec"]["cidrs"].items().iter().map(plain))
            }),
            AGE,
        ],
        Kind::IpAddress => &[
            NAME,
            ("ParentRef", |o| {
                ["resource", "namespace", "name"]
                    .map(|part| o["spec"]["parentRef"][part].text())
                    .join("/")
            }),
        ],
        Kind::AddressPool => &[
            NAME,
            ("CIDR", |o| plain(&o["spec"]["cidr"])),
            ("Block", |o| plain(&o["spec"]["blockSize"])),
            ("NAT", |o| (o["spec"]["natOutgoing"] != false).to_string()),
            ("Automatic", |o| {
                (o["spec"]["automatic"] != false).to_string()
            }),
            ("Disabled", |o| (o["spec"]["disabled"] == true).to_string()),
            AGE,
        ],
        Kind::AddressBlock => &[
            NAME,
            ("CIDR", |o| plain(&o["spec"]["cidr"])),
            ("Node", |o| plain(&o["spec"]["node"])),
            ("Pool", |o| plain(&o["spec"]["pool"])),
            ("Loan", |o| plain(&o["spec"]["loan"])),
            AGE,
        ],
        Kind::Node => &[
            NAME,
            ("Status", |o| {
                if is_ready(o) { "Ready" } else { "NotReady" }.to_owned()
            }),
            AGE,
            ("Version", |o| {
                plain(&o["status"]["nodeInfo"]["kubeletVersion"])
            }),
            ("Internal-IP+", |o| node_address(o, "InternalIP")),
            ("External-IP+", |o| node_address(o, "ExternalIP")),
        ],
        Kind::Service => &[
            NAME,
            ("Type", |o| plain(&o["spec"]["type"])),
            ("Cluster-IP", |o| plain(&o["spec"]["clusterIP"])),
            ("External-IP", external_addresses),
            ("Port(s)", |o| {
                list(o["spec"]["ports"].items().iter().map(service_port))
            }),
            AGE,
            ("Selector+", |o| pairs(&o["spec"]["selector"])),
        ],
        Kind::Pod => &[
            NAME,
            ("Ready", |o| {
                format!(
                    "{}/{}",
                    if is_ready(o) {
                        o["spec"]["containers"].items().len()
                    } else {
                        0
                    },
                    o["spec"]["containers"].items().len()
                )
            }),
            ("Status", |o| {
                if o["metadata"]["deletionTimestamp"].is_null() {
                    plain(&o["status"]["phase"])
                } else {
                    "Terminating".to_owned()
                }
            }),
            ("Restarts", |o| {
                o["status"]["containerStatuses"][0]["restartCount"]
                    .int()
                    .to_string()
            }),
            AGE,
            ("IP+", |o| plain(&o["status"]["podIP"])),
            ("Node+", |o| plain(&o["spec"]["nodeName"])),
        ],
        Kind::Endpoints => &[
            NAME,
            ("Endpoints", |o| {
                few(o["subsets"].items().iter().flat_map(subset_targets))
            }),
            AGE,
        ],
        Kind::EndpointSlice => &[
            NAME,
            ("AddressType", |o| plain(&o["addressType"])),
            ("Ports", |o| {
                few(o["ports"].items().iter().map(|port| plain(&port["port"])))
            }),
            ("Endpoints", |o| {
                few(o["endpoints"]
                    .items()
                    .iter()
                    .map(|endpoint| plain(&endpoint["addresses"][0])))
            }),
            AGE,
        ],
        Kind::NetworkPolicy => &[
            NAME,
            ("Pod-Selector", |o| selector(&o["spec"]["podSelector"])),
            AGE,
        ],
        Kind::Event => &[
            ("Last Seen", |o| {
                since(if o["lastTimestamp"].is_null() {
                    &o["metadata"]["creationTimestamp"]
                } else {
                    &o["lastTimestamp"]
                })
            }),
            ("Type", |o| plain(&o["type"])),
            ("Reason", |o| plain(&o["reason"])),
            ("Object", |o| {
                format!(
                    "{}/{}",
                    o["involvedObject"]["kind"].text().to_lowercase(),
                    o["involvedObject"]["name"].text()
                )
            }),
            ("Message", |o| plain(&o["message"])),
            ("Name+", NAME.1),
        ],
    }
}

pub fn columns(kind: Kind) -> Value {
    let define = |(heading, _): &Column| {
        let name = heading.trim_end_matches('+');
        json!({
            "name": name,
            "type": "string",
            "format": if name == "Name" {"name"} else {""},
            "description": "",
            "priority": i32::from(name != *heading),
        })
    };
    columns_of(kind).iter().map(define).collect()
}

pub struct Rows {
    kind: Kind,
    whole_objects: bool,
}

impl Rows {
    pub fn new(call: &Call) -> Self {
        Rows {
            kind: call.kind,
            whole_objects: call.text("includeObject") == "Object",
        }
    }

    pub fn row(&self, object: &Value) -> Value {
        let cells: Vec<_> = columns_of(self.kind)
            .iter()
            .map(|(_, cell)| cell(object))
            .collect();
        let partial = || {
            json!({
                "kind": "PartialObjectMetadata",
                "apiVersion": "meta.k8s.io/v1",
                "metadata": object["metadata"],
            })
        };
        json!({"cells": cells, "object": if self.whole_objects {object.clone()} else {partial()}})
    }
}

pub fn of_one(call: &Call, object: &Value) -> Value {
    json!({
        "kind": "Table",
        "apiVersion": "meta.k8s.io/v1",
        "metadata": {"resourceVersion": object["metadata"]["resourceVersion"]},
        "columnDefinitions": columns(call.kind),
        "rows": [Rows::new(call).row(object)],
    })
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "<none>".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items
        .reduce(|all, item| all + "," + &item)
        .unwrap_or_else(|| plain(&Value::Null))
}

fn few(mut items: impl Iterator<Item = String>) -> String {
    let first = list(items.by_ref().take(3));
    match items.count() {
        0 => first,
        more => format!("{first} + {more} more..."),
    }
}

fn pairs(map: &Value) -> String {
    list(map.pairs().map(|(key, value)| format!("{key}={value}")))
}

fn selector(selector: &Value) -> String {
    let labels = selector["matchLabels"]
        .pairs()
        .map(|(key, value)| format!("{key}={value}"));
    let expression = |rule: &Value| match rule["operator"].text() {
        "Exists" => plain(&rule["key"]),
        "DoesNotExist" => format!("!{}", rule["key"].text()),
        operator => format!(
            "{} {} ({})",
            rule["key"].text(),
            operator.to_lowercase(),
            list(rule["values"].items().iter().map(plain))
        ),
    };
    list(labels.chain(selector["matchExpressions"].items().iter().map(expression)))
}

fn since(time: &Value) -> String {
    time.text()
        .parse::<jiff::Timestamp>()
        .map_or("<unknown>".to_owned(), |time| {
            age(jiff::Timestamp::now().duration_since(time).as_secs())
        })
}

fn is_ready(object: &Value) -> bool {
    object["status"]["conditions"]
        .items()
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

fn node_address(node: &Value, wanted: &str) -> String {
    list(
        node["status"]["addresses"]
            .items()
            .iter()
            .filter(|entry| entry["type"] == wanted)
            .take(1)
            .map(|entry| plain(&entry["address"])),
    )
}

fn external_addresses(service: &Value) -> String {
    let spec = &service["spec"];
    let points = service["status"]["loadBalancer"]["ingress"].items();
    match spec["type"].text() {
        "ExternalName" => plain(&spec["externalName"]),
        "LoadBalancer" if points.is_empty() && spec["externalIPs"].is_null() => {
            "<pending>".to_owned()
        }
        _ => list(
            points
                .iter()
                .map(|point| point.get("ip").unwrap_or(&point["hostname"]))
                .chain(spec["externalIPs"].items())
                .map(plain),
        ),
    }
}

fn service_port(port: &Value) -> String {
    let node_port = port["nodePort"]
        .as_i64()
        .map(|number| format!(":{number}"))
        .unwrap_or_default();
    format!("{}{node_port}/{}", port["port"], port["protocol"].text())
}

fn subset_targets(subset: &Value) -> Vec<String> {
    let addresses = || {
        subset["addresses"]
            .items()
            .iter()
            .map(|entry| entry["ip"].text())
    };
    let with_port = |address: &str, port: &Value| {
        if address.contains(':') {
            format!("[{address}]:{port}")
        } else {
            format!("{address}:{port}")
        }
    };
    match subset["ports"].items() {
        [] => addresses().map(str::to_owned).collect(),
        ports => ports
            .iter()
            .flat_map(|port| addresses().map(move |address| with_port(address, &port["port"])))
            .collect(),
    }
}
