//! Kubernetes objects, with only what a test cares about spelled out.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

/// Where `traffic::serve` listens unless told otherwise.
pub const POD_PORT: u16 = 8080;

/// `name` is `NAME` or `NAMESPACE/NAME`.
pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    let root = crate::api::collection(kind, "x");
    let api_version = root.strip_prefix("/apis/").map_or("v1".to_owned(), |rest| {
        rest.split('/').take(2).collect::<Vec<_>>().join("/")
    });
    let metadata = name.split_once('/').map_or(
        json!({"name": name}),
        |(namespace, name)| json!({"namespace": namespace, "name": name}),
    );
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    if !spec.is_null() {
        object["spec"] = spec;
    }
    object
}

/// Unless `spec` has ports, port 80 leads to `POD_PORT` over TCP and UDP.
pub fn service(name: &str, mut spec: Value) -> Value {
    if spec["ports"].is_null() {
        spec["ports"] = ["TCP", "UDP"]
            .map(|protocol| {
                json!({
                    "name": protocol.to_lowercase(),
                    "protocol": protocol,
                    "port": 80,
                    "targetPort": POD_PORT,
                })
            })
            .into();
    }
    object("Service", name, spec)
}

pub fn endpoint(address: IpAddr, node: &str) -> Value {
    json!({"addresses": [address], "nodeName": node, "conditions": {"ready": true}})
}

/// The one slice of a Service made by `service`.
pub fn slice(service: &str, endpoints: &[Value]) -> Value {
    let v6 = endpoints
        .first()
        .is_some_and(|endpoint| endpoint["addresses"][0].as_str().unwrap().contains(':'));
    let mut slice = object(
        "EndpointSlice",
        &format!("{service}-{}", if v6 { 6 } else { 4 }),
        Value::Null,
    );
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": service.rsplit('/').next()});
    slice["addressType"] = if v6 { "IPv6" } else { "IPv4" }.into();
    slice["ports"] = ["TCP", "UDP"]
        .map(|protocol| {
            json!({
                "name": protocol.to_lowercase(),
                "protocol": protocol,
                "port": POD_PORT,
            })
        })
        .into();
    slice["endpoints"] = endpoints.into();
    slice
}

/// `labels` is `key=value,key=value`.
pub fn labels(text: &str) -> Value {
    text.split(',')
        .filter_map(|pair| pair.split_once('='))
        .collect()
}

pub fn pod(name: &str, node: &str, label_list: &str) -> Value {
    let container = json!({
        "name": "main",
        "image": "none",
        "ports": [{"name": "web", "containerPort": POD_PORT}],
    });
    let mut pod = object(
        "Pod",
        name,
        json!({"nodeName": node, "containers": [container]}),
    );
    pod["metadata"]["labels"] = labels(label_list);
    pod
}

pub fn running(addresses: &[IpAddr]) -> Value {
    let all: Vec<_> = addresses
        .iter()
        .map(|address| json!({"ip": address}))
        .collect();
    json!({
        "status": {
            "phase": "Running",
            "podIP": addresses[0],
            "podIPs": all,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    })
}

#[track_caller]
pub fn address(value: &Value) -> IpAddr {
    value
        .as_str()
        .and_then(|text| text.parse().ok())
        .unwrap_or_else(|| panic!("{value} is no address"))
}

/// The first port of a stored Service at its ClusterIP.
#[track_caller]
pub fn cluster_port(service: &Value) -> SocketAddr {
    SocketAddr::new(
        address(&service["spec"]["clusterIP"]),
        service["spec"]["ports"][0]["port"].as_u64().unwrap() as u16,
    )
}

#[track_caller]
pub fn node_port(service: &Value, node: IpAddr) -> SocketAddr {
    SocketAddr::new(
        node,
        service["spec"]["ports"][0]["nodePort"].as_u64().unwrap() as u16,
    )
}

/// A Service whose TCP ports count up from 1, each to the same port of these remote endpoints, and
/// its one slice.
pub fn wide_service(name: &str, ports: u16, endpoints: &[IpAddr]) -> [Value; 2] {
    let port = |port| json!({"name": format!("p{port}"), "protocol": "TCP", "port": port});
    let ports: Value = (1..=ports).map(port).collect();
    let remote = |address: &IpAddr| endpoint(*address, "elsewhere");
    let mut slice = slice(name, &endpoints.iter().map(remote).collect::<Vec<_>>());
    slice["ports"] = ports.clone();
    [service(name, json!({"ports": ports})), slice]
}
