//! `marline explain pod/NAME`

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use marline_model::finding::Code;
use marline_model::net::Protocol;
use marline_model::objects::{Name, Pod};

use super::identify::identify;
use crate::diagnosis::client::Client;
use crate::diagnosis::explanation::{Explanation, Subject};
use crate::diagnosis::planners::Cluster;
use crate::diagnosis::trace::trace;
use crate::evidence::Snapshot;
use crate::question::QuestionError;

pub fn explain(
    cluster: &Cluster,
    name: &Name,
    port: Option<u16>,
    client: Option<&Client>,
) -> Result<Explanation, QuestionError> {
    let Some(pod) = cluster.snapshot.pods.get(name) else {
        return Err(QuestionError::not_found("pod", name));
    };
    Ok(match pod.addresses.first() {
        Some(address) => trace_to_pod(cluster, pod, *address, port, client),
        None => explain_missing_address(cluster.snapshot, name, pod),
    })
}

/// The cause may be among the findings of its node's agent, as an exhausted pool would be.
fn explain_missing_address(snapshot: &Snapshot, name: &Name, pod: &Pod) -> Explanation {
    let summary = format!("Pod {name} has no address.");
    let mut out = Explanation::new(Subject::Pod, summary).owned_by(name);
    for finding in snapshot.agent_findings(&pod.node) {
        out.add(finding.clone());
    }
    let message = format!("pod {name} has not started, or has finished");
    out.error(Code::NoAddress, message, "Its Events say which.");
    out
}

pub fn trace_to_pod(
    cluster: &Cluster,
    pod: &Pod,
    address: IpAddr,
    port: Option<u16>,
    client: Option<&Client>,
) -> Explanation {
    let mut out = identify(cluster.snapshot, address);
    let ports = match port {
        Some(port) => BTreeSet::from([(port, Protocol::Tcp)]),
        None => known_ports(cluster.snapshot, pod, address),
    };
    if ports.is_empty() {
        out.not_inspected(
            "any connection, since no port of the pod is known; name one as pod/NAME:PORT",
        );
    }
    for (port, protocol) in ports {
        let target = SocketAddr::new(address, port);
        trace(cluster, &mut out, client, target, Some(protocol));
    }
    out
}

/// Those that the pod names, and those on which it was seen to listen. The sockets that a pod on
/// the host's network sees are mostly not its own.
fn known_ports(snapshot: &Snapshot, pod: &Pod, address: IpAddr) -> BTreeSet<(u16, Protocol)> {
    let named = pod.named_ports.iter();
    let mut ports: BTreeSet<_> = named.map(|port| (port.port, port.protocol)).collect();
    if !pod.host_network {
        for (protocol, socket) in snapshot.listeners(&pod.node, address).into_iter().flatten() {
            if !socket.ip().is_loopback() {
                ports.insert((socket.port(), *protocol));
            }
        }
    }
    ports
}
