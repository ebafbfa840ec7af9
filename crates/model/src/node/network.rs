//! The pod network as one node wants it.

use std::net::IpAddr;

use crate::node::host::HostAddress;
use ipnet::IpNet;

/// An address whose node ports and host ports do not answer on a link.
#[derive(Clone, Debug, PartialEq)]
pub struct Hidden {
    pub link: String,
    pub address: IpAddr,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub node: String,
    /// On the cluster network, one for each family at most.
    pub addresses: Vec<HostAddress>,
    pub tunnel_end: Option<IpAddr>,
    pub tunnel_checksum_offload: bool,
    pub pod_mtu: u32,
    /// Each with whether its traffic out of the cluster is masqueraded.
    pub pools: Vec<(IpNet, bool)>,
    pub own_blocks: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    /// Where host ports answer.
    pub port_addresses: Vec<IpAddr>,
    pub hidden: Vec<Hidden>,
    pub dns: Option<IpAddr>,
}

impl Network {
    pub fn address_like(&self, other: IpAddr) -> Option<&HostAddress> {
        self.addresses
            .iter()
            .find(|own| own.address().is_ipv4() == other.is_ipv4())
    }
}
