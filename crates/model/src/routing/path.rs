//! How traffic gets to another node's pods.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::net::{Encapsulation, IpFamily};

/// A node as its peers know it.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    /// At most one of each family, with the prefix length of its link.
    pub addresses: &'a [IpNet],
    pub encapsulation: Encapsulation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Direct {
        gateway: IpAddr,
    },
    Tunnel {
        remote: IpAddr,
    },
    /// Left to the host's own routes: the network between the nodes must know the pods' ranges.
    Underlay,
    Unreachable(&'static str),
}

impl Site<'_> {
    pub fn of(&self, family: IpFamily) -> Option<IpNet> {
        self.addresses
            .iter()
            .copied()
            .find(|net| family.holds(net.addr()))
    }

    /// A tunnel device speaks one family, and carries both.
    pub fn tunnel_end(&self) -> Option<IpAddr> {
        IpFamily::BOTH
            .into_iter()
            .find_map(|family| self.of(family))
            .map(|net| net.addr())
            .filter(|_| self.encapsulation != Encapsulation::None)
    }

    /// The MTU for pods. Room for the tunnel is kept even while no peer needs it, since a pod's
    /// MTU is set when it starts.
    pub fn pod_mtu(&self, link_mtu: u32) -> u32 {
        link_mtu.saturating_sub(
            self.tunnel_end()
                .map_or(0, |end| if end.is_ipv4() { 50 } else { 70 }),
        )
    }
}

/// Both nodes come to the same answer, so replies take the way that requests took.
pub fn path(own: Site, peer: Site, family: IpFamily) -> Path {
    let modes = [own.encapsulation, peer.encapsulation];
    let on_link = own
        .of(family)
        .zip(peer.of(family))
        .filter(|(own, peer)| own.contains(&peer.addr()) && peer.contains(&own.addr()));
    let untunnelled = modes.contains(&Encapsulation::None);
    match (on_link, own.tunnel_end(), peer.tunnel_end()) {
        _ if peer.addresses.is_empty() => Path::Unreachable("its agent has published no address"),
        _ if peer.addresses.iter().any(|theirs| {
            own.addresses
                .iter()
                .any(|ours| ours.addr() == theirs.addr())
        }) =>
        {
            Path::Unreachable("both nodes have the same address")
        }
        (Some((_, peer)), ..) if untunnelled || !modes.contains(&Encapsulation::Vxlan) => {
            Path::Direct {
                gateway: peer.addr(),
            }
        }
        _ if untunnelled => Path::Underlay,
        (_, Some(local), Some(remote)) if local.is_ipv4() == remote.is_ipv4() => {
            Path::Tunnel { remote }
        }
        _ => Path::Unreachable("one node tunnels over IPv4 and the other over IPv6"),
    }
}

#[cfg(test)]
mod tests {
    use super::Encapsulation::{Auto, None, Vxlan};
    use super::*;

    #[test]
    fn both_ends_agree_on_the_kind_of_path() {
        let (v4, v6) = (IpFamily::V4, IpFamily::V6);
        for (one, mode, other, other_mode, family, expected) in [
            ("10.0.0.1/24", Auto, "10.0.0.2/24", Auto, v4, "Direct"),
            ("10.0.0.1/24", Auto, "10.0.0.2/24", Auto, v6, "Tunnel"),
            ("10.0.0.1/24", Auto, "10.0.0.2/24", Vxlan, v4, "Tunnel"),
            ("10.0.0.1/16", Auto, "10.0.1.2/24", Auto, v4, "Tunnel"),
            ("10.0.0.1/24", None, "10.0.1.2/24", Auto, v4, "Underlay"),
            ("10.0.0.1/24", None, "10.0.0.2/24", Vxlan, v4, "Direct"),
            (
                "10.0.2.15/24",
                Auto,
                "10.0.2.15/24",
                Auto,
                v4,
                "Unreachable",
            ),
            ("10.0.0.1/24", Auto, "fd00::2/64", Auto, v4, "Unreachable"),
        ] {
            let (one, other) = ([one.parse().unwrap()], [other.parse().unwrap()]);
            let (one, other) = (
                Site {
                    addresses: &one,
                    encapsulation: mode,
                },
                Site {
                    addresses: &other,
                    encapsulation: other_mode,
                },
            );
            for found in [path(one, other, family), path(other, one, family)] {
                assert!(
                    format!("{found:?}").starts_with(expected),
                    "{one:?} {other:?}: {found:?}"
                );
            }
        }
    }
}
