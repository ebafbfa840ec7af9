//! `marline explain svc/NAME`

use std::net::{IpAddr, SocketAddr};

use marline_model::finding::Code;
use marline_model::net::Protocol;
use marline_model::objects::{Name, NamedPort, Service};
use marline_model::services::{Entry, Source};

use crate::diagnosis::client::Client;
use crate::diagnosis::explanation::{Explanation, Subject};
use crate::diagnosis::planners::Cluster;
use crate::diagnosis::services;
use crate::diagnosis::trace::trace;
use crate::evidence::external_addresses;
use crate::question::QuestionError;

/// How many pods of a headless Service are listed and traced.
const SHOWN_MEMBERS: usize = 20;

/// An address and port that a client of the Service may connect to.
struct Target {
    socket: SocketAddr,
    protocol: Option<Protocol>,
}

pub fn explain(
    cluster: &Cluster,
    name: &Name,
    only_port: Option<u16>,
    client: Option<&Client>,
) -> Result<Explanation, QuestionError> {
    let snapshot = cluster.snapshot;
    let Some((entry, service, _)) = snapshot.service(name) else {
        return Err(QuestionError::not_found("Service", name));
    };
    let (mut out, targets) = match service.cluster_ips.first() {
        Some(address) => (
            services::describe(snapshot, *address, name, service),
            frontends(cluster, name, service, only_port, client),
        ),
        None if service.headless => (
            describe_without_address(cluster, name, service),
            members(entry, only_port, client),
        ),
        None => (describe_without_address(cluster, name, service), Vec::new()),
    };
    for target in &targets {
        trace(cluster, &mut out, client, target.socket, target.protocol);
    }
    for address in external_addresses(service) {
        services::check_lost_ports(cluster, &mut out, name, service, address);
    }
    if service.headless && entry.endpoints().any(|endpoint| endpoint.ready) {
        if reachable_members(entry, client).count() > SHOWN_MEMBERS {
            out.not_inspected(format!("the pods after the first {SHOWN_MEMBERS}"));
        }
        // Many headless Services have a port only for form's sake, so a fault is an error only if
        // a port or a client was named.
        if only_port.is_none() && client.is_none() {
            out.downgrade_errors();
        }
    }
    Ok(out)
}

fn describe_without_address(cluster: &Cluster, name: &Name, service: &Service) -> Explanation {
    let snapshot = cluster.snapshot;
    let summary = match &service.external_name {
        Some(target) => format!("Service {name} is only a DNS alias for {target}."),
        None if service.headless => format!(
            "Service {name} is headless: it has no address, and its name resolves to its ready \
             pods."
        ),
        None => {
            format!("Service {name} waits for an address from outside, as from `marline tenant`.")
        }
    };
    let mut out = Explanation::new(Subject::Service, summary).owned_by(name);
    let ready = || {
        snapshot
            .endpoints_of(name)
            .filter(|endpoint| endpoint.ready)
    };
    for endpoint in ready().take(SHOWN_MEMBERS) {
        let address = endpoint.address;
        out.fact(
            "leads to",
            format!("{address}  {}", snapshot.describe(address)),
        );
    }
    if service.headless && ready().next().is_none() {
        out.add(services::why_no_endpoints(snapshot, name, None));
    } else if !service.headless && service.external_name.is_none() {
        let message = format!("Service {name} has no ClusterIP yet");
        let fix = "Start `marline tenant`, or set spec.clusterIP.";
        out.error(Code::NoAddress, message, fix);
    }
    out
}

/// Each port of each ClusterIP that the client can use. A client outside the cluster is taken to
/// an external address or node port instead, if there is one.
fn frontends(
    cluster: &Cluster,
    name: &Name,
    service: &Service,
    only_port: Option<u16>,
    client: Option<&Client>,
) -> Vec<Target> {
    let is_outside = client.is_some_and(|client| client.source == Source::Outside);
    let mut targets = Vec::new();
    for (index, address) in service.cluster_ips.iter().copied().enumerate() {
        if index > 0 && (is_outside || !has_family_of(client, address)) {
            continue;
        }
        if let Some(port) = only_port {
            let socket = SocketAddr::new(address, port);
            targets.push(Target {
                socket,
                protocol: None,
            });
            continue;
        }
        for port in &service.ports {
            let mut socket = SocketAddr::new(address, port.port);
            if is_outside {
                socket = services::external_target(cluster, name, service, port).unwrap_or(socket);
            }
            let protocol = Some(port.protocol);
            targets.push(Target { socket, protocol });
        }
    }
    targets
}

/// A headless Service's clients connect to its pods themselves.
fn members(entry: &Entry, only_port: Option<u16>, client: Option<&Client>) -> Vec<Target> {
    let mut targets = Vec::new();
    for (address, ports) in reachable_members(entry, client).take(SHOWN_MEMBERS) {
        let target = |port, protocol| Target {
            socket: SocketAddr::new(address, port),
            protocol,
        };
        match only_port {
            Some(port) => {
                let declared = ports.iter().find(|own| own.port == port);
                targets.push(target(port, declared.map(|own| own.protocol)));
            }
            None => targets.extend(ports.iter().map(|own| target(own.port, Some(own.protocol)))),
        }
    }
    targets
}

fn reachable_members<'a>(
    entry: &'a Entry,
    client: Option<&'a Client>,
) -> impl Iterator<Item = (IpAddr, &'a [NamedPort])> {
    let members = entry.slices().flat_map(|slice| {
        let ready = slice.endpoints.iter().filter(|endpoint| endpoint.ready);
        ready.map(|endpoint| (endpoint.address, &slice.ports[..]))
    });
    members.filter(move |(address, _)| has_family_of(client, *address))
}

fn has_family_of(client: Option<&Client>, address: IpAddr) -> bool {
    client.is_none_or(|client| client.address_for(address).is_some())
}
