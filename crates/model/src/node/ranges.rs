//! Keeps the pod range, the Service range and the host's networks apart.

use ipnet::{IpNet, Ipv4Net};

use crate::net::overlap;
use crate::node::host::HostNetwork;

pub const DEFAULT_POD_RANGE: IpNet = private([192, 168], 16);
pub const DEFAULT_SERVICE_RANGE: IpNet = private([10, 96], 12);

const fn private([a, b]: [u8; 2], length: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(
        std::net::Ipv4Addr::new(a, b, 0, 0),
        length,
    ))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Pod,
    Service,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Role::Pod => "pod",
            Role::Service => "Service",
        })
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("the {role} range {range} overlaps {other}, {other_role}")]
pub struct Overlap {
    pub role: Role,
    pub range: IpNet,
    pub other: IpNet,
    other_role: String,
}

fn with_roles<'a>(
    pods: &'a [IpNet],
    services: &'a [IpNet],
) -> impl Iterator<Item = (Role, IpNet)> + 'a {
    pods.iter()
        .map(|range| (Role::Pod, *range))
        .chain(services.iter().map(|range| (Role::Service, *range)))
}

pub fn overlaps(pods: &[IpNet], services: &[IpNet], host: &HostNetwork) -> Vec<Overlap> {
    let networks = host.networks();
    let mut found = Vec::new();
    for (role, range) in with_roles(pods, services) {
        let of_host = networks
            .iter()
            .map(|(network, link)| (*network, format!("this host's network on {link}")));
        let of_services = services
            .iter()
            .filter(|_| role == Role::Pod)
            .map(|other| (*other, "the Service range".to_owned()));
        found.extend(
            of_services
                .chain(of_host)
                .filter(|(other, _)| overlap(range, *other))
                .map(|(other, other_role)| Overlap {
                    role,
                    range,
                    other,
                    other_role,
                }),
        );
    }
    found
}

/// Routes through a gateway that a range would take traffic from.
pub fn shadowed_routes(pods: &[IpNet], services: &[IpNet], host: &HostNetwork) -> Vec<Overlap> {
    let routes = || {
        host.routes
            .iter()
            .filter(|route| route.gateway.is_some() && route.destination.prefix_len() > 1)
    };
    let shadowed = |(role, range): (Role, IpNet)| {
        routes()
            .filter(move |route| route.destination.contains(&range))
            .map(move |route| Overlap {
                role,
                range,
                other: route.destination,
                other_role: format!("which this host routes through {}", route.link),
            })
    };
    with_roles(pods, services).flat_map(shadowed).collect()
}

/// `preferred`, or else a private /16 that overlaps neither the host nor `taken`.
pub fn first_free(preferred: IpNet, taken: &[IpNet], host: &HostNetwork) -> Option<IpNet> {
    let networks = host.networks();
    let is_free = |range: &IpNet| {
        !networks
            .iter()
            .map(|(network, _)| network)
            .chain(taken)
            .any(|other| overlap(*range, *other))
    };
    let others = (244..=255)
        .map(|b| [10, b])
        .chain((20..=31).rev().map(|b| [172, b]))
        .chain((64..=127).map(|b| [100, b]));
    [preferred]
        .into_iter()
        .chain(others.map(|start| private(start, 16)))
        .find(is_free)
}

#[derive(Debug, thiserror::Error)]
pub enum BadRange {
    #[error("{0:?} is not a CIDR such as 10.96.0.0/12")]
    Malformed(String),
    #[error("{0} has bits set after its prefix; the network is {net}", net = .0.trunc())]
    HostBits(IpNet),
    #[error("{0} is too small: it needs at least 4 addresses")]
    TooSmall(IpNet),
    #[error("{0} overlaps the loopback, link-local or multicast addresses")]
    Reserved(IpNet),
}

pub fn parse(text: &str) -> Result<IpNet, BadRange> {
    const RESERVED: [&str; 7] = [
        "0.0.0.0/8",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "224.0.0.0/4",
        "::/64",
        "fe80::/10",
        "ff00::/8",
    ];
    let range: IpNet = text
        .trim()
        .parse()
        .map_err(|_| BadRange::Malformed(text.to_owned()))?;
    if range != range.trunc() {
        Err(BadRange::HostBits(range))
    } else if crate::net::size(range) < 4 {
        Err(BadRange::TooSmall(range))
    } else if RESERVED
        .iter()
        .filter_map(|text| text.parse().ok())
        .any(|reserved| overlap(range, reserved))
    {
        Err(BadRange::Reserved(range))
    } else {
        Ok(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_home_network_displaces_the_default_range() {
        let host = HostNetwork::sketch(&["wlan0 192.168.1.20/24", "tun0 10.244.0.9/24"]);
        let found = overlaps(&[DEFAULT_POD_RANGE], &[DEFAULT_SERVICE_RANGE], &host);
        assert_eq!(
            found.iter().map(Overlap::to_string).collect::<Vec<_>>(),
            [
                "the pod range 192.168.0.0/16 overlaps 192.168.1.0/24, this host's network on \
                 wlan0"
            ]
        );
        assert_eq!(
            first_free(DEFAULT_POD_RANGE, &[], &host),
            "10.245.0.0/16".parse().ok()
        );
    }

    #[test]
    fn the_replaced_network_and_gateway_routes_do_not_stop_a_start() {
        let host = HostNetwork::sketch(&[
            "tunl0 192.168.171.64/32",
            "cni0 192.168.3.1/24",
            "eth0 172.16.0.2/24",
            "eth0 10.0.0.0/8 via 172.16.0.1",
        ]);
        assert_eq!(
            overlaps(&[DEFAULT_POD_RANGE], &[DEFAULT_SERVICE_RANGE], &host),
            []
        );
        assert_eq!(
            shadowed_routes(&[DEFAULT_POD_RANGE], &[DEFAULT_SERVICE_RANGE], &host).len(),
            1
        );
    }
}
