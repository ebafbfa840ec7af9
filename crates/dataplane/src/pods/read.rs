//! Reads back what the kernel knows of the local pods.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use marline_model::net::{Frontend, IpFamily, POD_LINK_PREFIX, PODS_TABLE, ROUTE_OWNER};
use marline_model::pods::RoutedLink;
use marline_model::pods::leases::HostPort;
use marline_netlink::nftables::{Nftables, TableId, Value};
use marline_netlink::route::{MAIN_TABLE, NextHop, Routing};
use marline_netlink::{Errno, Error};

use super::host_ports::HOST_PORTS;
use crate::nftables::kernel_family;
use crate::nftables::keys::read_frontend;

/// Every pod link, with the addresses and host ports that an agent has led to it.
pub fn read_routed_links() -> Result<Vec<RoutedLink>, Error> {
    let mut routing = Routing::open()?;
    let mut links = BTreeMap::new();
    for (link, alias) in routing.link_aliases()? {
        if link.name.starts_with(POD_LINK_PREFIX) {
            let found = RoutedLink {
                name: link.name,
                alias,
                ..RoutedLink::default()
            };
            links.insert(link.index, found);
        }
    }
    for route in routing.routes()? {
        let address = route.destination.addr();
        if (route.protocol, route.table) == (ROUTE_OWNER, MAIN_TABLE)
            && route.destination == address.into()
            && let NextHop::Link(index) = route.next
            && let Some(link) = links.get_mut(&index)
        {
            link.addresses.push(address);
            link.addresses.sort();
        }
    }
    for (frontend, target) in read_host_ports()? {
        let mut all = links.values_mut();
        if let Some(link) = all.find(|link| link.addresses.contains(&target.ip())) {
            link.host_ports.push(HostPort {
                address: Some(frontend.address),
                protocol: frontend.protocol,
                port: frontend.port,
                target: target.port(),
            });
        }
    }
    Ok(links.into_values().collect())
}

fn read_host_ports() -> Result<Vec<(Frontend, SocketAddr)>, Error> {
    let mut kernel = Nftables::open()?;
    let mut found = Vec::new();
    for family in IpFamily::BOTH.map(kernel_family) {
        let elements = match kernel.elements(&TableId::new(family, PODS_TABLE), &HOST_PORTS.name) {
            Err(error) if error.errno == Errno::NOENT => continue,
            elements => elements?,
        };
        for (key, value) in elements {
            if let Value::Data(data) = value {
                found.extend(read_frontend(key.reader(family)).zip(data.reader(family).target()));
            }
        }
    }
    Ok(found)
}
