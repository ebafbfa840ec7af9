//! Services that list the same external address and port. Only one of them gets its traffic.

use std::net::IpAddr;

use marline_model::finding::Code;
use marline_model::net::Frontend;
use marline_model::objects::{Name, Service, ServicePort};

use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::planners::Cluster;

fn frontend(address: IpAddr, port: &ServicePort) -> Frontend {
    Frontend {
        address,
        protocol: port.protocol,
        port: port.port,
    }
}

/// Whether no other Service gets this port of the Service at `address`.
pub fn keeps_port(cluster: &Cluster, name: &Name, address: IpAddr, port: &ServicePort) -> bool {
    cluster.lost_to(name, &frontend(address, port)).is_none()
}

/// Of the Services that list an address, the first that gets any traffic there, or else the first.
pub fn first_holder<'a>(cluster: &Cluster<'a>, address: IpAddr) -> Option<(&'a Name, &'a Service)> {
    let keeps_a_port = |(name, service): &(&Name, &Service)| {
        let mut ports = service.ports.iter();
        ports.any(|port| keeps_port(cluster, name, address, port))
    };
    let services = || cluster.snapshot.services_at(address);
    services().find(keeps_a_port).or_else(|| services().next())
}

pub fn check_lost_ports(
    cluster: &Cluster,
    out: &mut Explanation,
    name: &Name,
    service: &Service,
    address: IpAddr,
) {
    for port in &service.ports {
        let frontend = frontend(address, port);
        if let Some(winner) = cluster.lost_to(name, &frontend) {
            let message = format!(
                "Service {name} lists {frontend}, but Service {winner} has it and gets all of its \
                 traffic"
            );
            let fix = "Give one of them another address or port.";
            out.warning(Code::PortInUse, message, fix);
        }
    }
}
