//! Clients that mix up a Service's addresses and its three kinds of port.

use std::net::SocketAddr;

use marline_model::finding::{Code, Finding, Severity};
use marline_model::net::{IpFamily, accepts};
use marline_model::objects::{Name, Service, ServicePort};
use marline_model::plan::NodeFlow;
use marline_model::services::Source;
use marline_model::text::join;

use super::conflicts::keeps_port;
use crate::diagnosis::connection::Connection;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::planners::Cluster;
use crate::diagnosis::pods::locate_host_port;
use crate::diagnosis::shell::patch_service;
use crate::evidence::{Snapshot, TargetPort, external_addresses};

/// An address and port at which the Service answers clients outside the cluster. Of the nodes,
/// those with a ready endpoint come first, since they answer under either traffic policy.
pub fn external_target(
    cluster: &Cluster,
    name: &Name,
    service: &Service,
    port: &ServicePort,
) -> Option<SocketAddr> {
    let mut external = external_addresses(service);
    if let Some(address) = external.find(|address| keeps_port(cluster, name, *address, port)) {
        return Some(SocketAddr::new(address, port.port));
    }
    let (snapshot, node_port) = (cluster.snapshot, port.node_port?);
    let ready = snapshot
        .endpoints_of(name)
        .filter(|endpoint| endpoint.ready);
    let serving = ready.filter_map(|endpoint| endpoint.node.as_deref());
    let has_family = |address| {
        let mut own = service.cluster_ips.iter();
        own.any(|own| IpFamily::of(*own).holds(address))
    };
    let mut nodes = serving.chain(snapshot.nodes.keys().map(String::as_str));
    let address = nodes.find_map(|node| {
        let answering = cluster.node_port_addresses(node);
        let mut addresses = snapshot.addresses_of(node).into_iter();
        addresses.find(|address| has_family(*address) && answering.contains(address))
    })?;
    Some(SocketAddr::new(address, node_port))
}

/// Returns whether the flow is an outside client's to a ClusterIP.
pub fn check_cluster_ip_from_outside(
    cluster: &Cluster,
    out: &mut Explanation,
    flow: &NodeFlow,
) -> bool {
    let (address, number) = (flow.destination.ip(), flow.destination.port());
    let Some((name, service)) = cluster.snapshot.services_at(address).next() else {
        return false;
    };
    if flow.source != Source::Outside || !service.cluster_ips.contains(&address) {
        return false;
    }
    let is_dialled = |port: &&ServicePort| port.port == number || port.node_port == Some(number);
    let port = service
        .ports
        .iter()
        .find(is_dialled)
        .or(service.ports.first());
    let fix = match port.and_then(|port| external_target(cluster, name, service, port)) {
        Some(target) => format!("Connect to {target} instead."),
        None => {
            let patch = patch_service(name, "replace", "type", "\"NodePort\"");
            format!("Give the Service a node port: {patch}")
        }
    };
    let message = format!(
        "{address} is internal: only nodes translate it, and a host outside has no route that \
         takes it to one"
    );
    out.error(Code::ClusterIpFromOutside, message, fix);
    true
}

/// For a connection that its entry node translates, unless it arrives by the public link.
pub fn check_arrival_link(cluster: &Cluster, out: &mut Explanation, connection: &Connection) {
    if let Some(node) = connection.entry
        && let Some(link) = cluster.hiding_link(node, &connection.flow)
    {
        let message = format!(
            "{} is the cluster address of node {node}, where Services and host ports do not \
             answer to what arrives on the public link {link}. The node's route to the client \
             leaves by that link; this trace assumes that the packet arrives by another link",
            connection.flow.destination.ip()
        );
        let fix = format!("If it arrives on {link}, use the node's public address.");
        out.warning(Code::WrongPort, message, fix);
    }
}

/// For a port that the Service does not have at one of its own addresses. Only a ClusterIP refuses
/// it. At another address something else may answer, so there it is a warning.
pub fn wrong_port(
    cluster: &Cluster,
    name: &Name,
    service: &Service,
    target: SocketAddr,
) -> Finding {
    let number = target.port();
    let record = cluster.snapshot.services.get(name);
    let target_ports = record.into_iter().flat_map(|record| &record.target_ports);
    let mut with_targets = service.ports.iter().zip(target_ports);
    let by_node_port = service
        .ports
        .iter()
        .find(|port| port.node_port == Some(number));
    let by_target_port = with_targets.find(|(_, own)| **own == TargetPort::Number(number));
    let (meant, hint) = if let Some(port) = by_node_port {
        (
            Some(port),
            "; that is its node port, which works only on a node's address",
        )
    } else if let Some((port, _)) = by_target_port {
        (
            Some(port),
            "; that is its targetPort, which works only on a pod's address",
        )
    } else {
        (service.ports.first(), "")
    };
    let message = format!(
        "Service {name} has no port {number} for this protocol{hint}. It has {}",
        join(&service.ports, ", ")
    );
    let meant = meant.filter(|port| keeps_port(cluster, name, target.ip(), port));
    let fix = meant.map(|port| {
        let better = SocketAddr::new(target.ip(), port.port);
        format!("Inside the cluster, connect to {better} instead.")
    });
    let mut finding = Finding::error(Code::WrongPort, message, fix.unwrap_or_default());
    if !service.cluster_ips.contains(&target.ip()) {
        finding.severity = Severity::Warning;
    }
    finding
}

/// For a flow to a node's address that the node does not translate: whether a node port was meant.
pub fn missed_node_port(cluster: &Cluster, node: &str, flow: &NodeFlow) -> Option<Finding> {
    let (snapshot, target) = (cluster.snapshot, flow.destination);
    if let Some(name) = snapshot.services_with_node_port(target.port()).next() {
        let answering = cluster.node_port_addresses(node);
        if answering.contains(&target.ip()) {
            return unanswered_node_port(snapshot, name, flow);
        }
        let message = format!(
            "node {node} answers node ports on {}, not on {}",
            join(answering, ", "),
            target.ip()
        );
        let fix = "Use one of those addresses, or change --public-network.";
        return Some(Finding::error(Code::WrongPort, message, fix));
    }
    // If the node listens there, or may do so, or a pod has that host port, the client means that.
    let mut sockets = snapshot.listeners(node, target.ip())?.iter();
    if sockets.any(|(_, socket)| socket.port() == target.port())
        || locate_host_port(cluster, node, target.port()).is_some()
    {
        return None;
    }
    snapshot.all_services().find_map(|(name, service)| {
        let port = service
            .ports
            .iter()
            .find(|port| port.port == target.port())?;
        let better = SocketAddr::new(target.ip(), port.node_port?);
        let message = format!(
            "{} is the port of Service {name} on its ClusterIP; on a node it has {}",
            port.port,
            better.port()
        );
        let fix = format!("Connect to {better} instead.");
        let mut finding = Finding::error(Code::WrongPort, message, fix);
        if !snapshot.knows_host_ports(node) {
            finding.severity = Severity::Warning;
        }
        Some(finding)
    })
}

/// For a connection to a loopback address: whether a node port or a host port was meant.
pub fn missed_on_loopback(cluster: &Cluster, connection: &Connection) -> Option<Finding> {
    let (snapshot, flow) = (cluster.snapshot, &connection.flow);
    let (target, port) = (flow.destination, flow.destination.port());
    if !target.ip().is_loopback() || flow.source == Source::Outside {
        return None;
    }
    let node = connection.entry?;
    let fix = match snapshot.services_with_node_port(port).next() {
        Some(name) => format!(
            "That is the node port of Service {name}. Connect to it at one of {}.",
            join(cluster.node_port_addresses(node), ", ")
        ),
        None => locate_host_port(cluster, node, port)?,
    };
    // Each network namespace has its own loopback, so the client's own address finds its sockets.
    let own = match connection.client {
        Some(client) => client.addresses.clone(),
        None => snapshot.addresses_of(node),
    };
    let message = format!(
        "node ports do not answer on loopback, as at {target}, and host ports only for the node \
         itself, where their hostIP is that IPv4 address"
    );
    let Some(sockets) = own.iter().find_map(|own| snapshot.listeners(node, *own)) else {
        return Some(Finding::warning(Code::WrongPort, message, fix));
    };
    let mut sockets = sockets.iter();
    if sockets.any(|(protocol, socket)| *protocol == flow.protocol && accepts(*socket, target)) {
        return None;
    }
    Some(Finding::error(Code::WrongPort, message, fix))
}

/// The node answers node ports at this address, but not this one for this protocol and family.
fn unanswered_node_port(snapshot: &Snapshot, name: &Name, flow: &NodeFlow) -> Option<Finding> {
    let (_, service, _) = snapshot.service(name)?;
    if service.foreign {
        let message = format!(
            "not inspected: the rules for Service {name}, which is labelled for another proxy"
        );
        return Some(Finding::info(Code::NotInspected, message, ""));
    }
    let families = service.cluster_ips.iter().map(|own| IpFamily::of(*own));
    let message = format!(
        "Service {name} has no node port {} for {} over {}. It has {} over {}",
        flow.destination.port(),
        flow.protocol,
        IpFamily::of(flow.destination.ip()),
        join(&service.ports, ", "),
        join(families, " and ")
    );
    let fix = "Use one of its protocols, and a node's address of one of its families.";
    Some(Finding::error(Code::WrongPort, message, fix))
}
