//! Whether anything listens where a connection ends.

use std::net::SocketAddr;

use marline_model::finding::Code;
use marline_model::net::{Protocol, accepts};
use marline_model::text::join;

use super::host_ports::locate_host_port;
use crate::diagnosis::connection::Hop;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::planners::Cluster;
use crate::diagnosis::shell::patch_service;
use crate::evidence::Snapshot;

const SHOWN_SOCKETS: usize = 8;

/// Returns the outcome, in words.
pub fn check_listener(cluster: &Cluster, out: &mut Explanation, hop: &Hop) -> &'static str {
    let snapshot = cluster.snapshot;
    let (target, protocol) = (hop.endpoint, hop.connection.flow.protocol);
    let Some(node) = snapshot.node_of(target.ip()) else {
        out.not_inspected("sockets outside the cluster");
        return "its sockets were not inspected";
    };
    let sockets = sockets_of(snapshot, node, target, protocol);
    if sockets
        .iter()
        .flatten()
        .any(|socket| accepts(*socket, target))
    {
        return "it listens there";
    }
    let may_be_host_port = hop.via.is_none() && snapshot.node_with(target.ip()).is_some();
    if may_be_host_port && !snapshot.knows_host_ports(node) {
        out.not_inspected(format!(
            "the host ports of node {node}, which need no socket"
        ));
        if sockets.is_some() {
            return "no program listens there, but it may be a pod's host port";
        }
    }
    let Some(sockets) = sockets else {
        out.not_inspected(format!("listening sockets on node {node}"));
        return "its sockets were not inspected";
    };
    let (who, port) = (snapshot.describe(target.ip()), target.port());
    let is_loopback = |socket: &&SocketAddr| socket.port() == port && socket.ip().is_loopback();
    if let Some(socket) = sockets.iter().find(is_loopback) {
        let message = format!(
            "{target} ({who}) listens only on {socket}, which nothing outside the pod can reach"
        );
        let fix = format!("Make the program listen on 0.0.0.0:{port} or [::]:{port}.");
        out.error(Code::ListensOnLoopback, message, fix);
        return "it listens on loopback only";
    }
    let message = format!(
        "nothing listens on {protocol} {target} ({who}); it listens on {}",
        list_sockets(&sockets)
    );
    let fix = match locate_host_port(cluster, node, port) {
        Some(place) if may_be_host_port => place,
        _ => fix_for_closed_port(snapshot, hop, &sockets),
    };
    out.error(Code::TargetPortNotListening, message, fix);
    "nothing listens there"
}

/// `None` if they were not read, as SCTP's never are.
fn sockets_of(
    snapshot: &Snapshot,
    node: &str,
    target: SocketAddr,
    protocol: Protocol,
) -> Option<Vec<SocketAddr>> {
    if protocol == Protocol::Sctp {
        return None;
    }
    let all = snapshot.listeners(node, target.ip())?.iter();
    let of_protocol = all.filter(|(own, _)| *own == protocol);
    Some(of_protocol.map(|(_, socket)| *socket).collect())
}

/// Another open port of a pod is probably the one that was meant. A node has many that are not.
fn fix_for_closed_port(snapshot: &Snapshot, hop: &Hop, sockets: &[SocketAddr]) -> String {
    let address = hop.endpoint.ip();
    let open_port = sockets
        .iter()
        .find(|socket| accepts(**socket, SocketAddr::new(address, socket.port())))
        .filter(|_| snapshot.pod_with(address).is_some())
        .map(SocketAddr::port);
    match (open_port, hop.via) {
        (Some(port), Some(via)) => {
            let path = format!("ports/{}/targetPort", via.index);
            let patch = patch_service(via.service, "replace", &path, port);
            format!("Point targetPort at it: {patch}")
        }
        (Some(port), None) => format!("Connect to port {port}."),
        (None, _) => format!("Start the server on port {}.", hop.endpoint.port()),
    }
}

pub fn list_sockets(sockets: &[SocketAddr]) -> String {
    if sockets.is_empty() {
        "nothing".to_owned()
    } else {
        join(sockets.iter().take(SHOWN_SOCKETS), ", ")
    }
}
