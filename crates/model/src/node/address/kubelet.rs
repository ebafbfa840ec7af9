//! The address that a kubelet with no cloud provider reports as its InternalIP.

use std::net::IpAddr;

use crate::net::IpFamily;
use crate::node::host::HostNetwork;

#[derive(Debug, Default)]
pub struct Flags<'a> {
    pub node_ip: &'a str,
    /// `--hostname-override`, or the host's name.
    pub node_name: &'a str,
    /// What that name resolves to.
    pub resolved: &'a [IpAddr],
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Rule {
    NodeIpFlag,
    NameIsAddress,
    NameResolves,
    DefaultRoute,
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Rule::NodeIpFlag => "--node-ip names it",
            Rule::NameIsAddress => "the node's name is that address",
            Rule::NameResolves => "the node's name resolves to it",
            Rule::DefaultRoute => "it is the first address of the default route's interface",
        })
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoAddress {
    #[error("the kubelet reports no address: --node-ip {0} is not a usable address of this host")]
    NotHere(IpAddr),
    #[error(
        "the kubelet reports no address: there is no --node-ip, the node's name does not resolve \
         to this host, and there is no default route"
    )]
    NoDefaultRoute,
}

pub fn choose(host: &HostNetwork, flags: &Flags) -> Result<(IpAddr, Rule), NoAddress> {
    let is_here = |address: &IpAddr| host.find(*address).is_some_and(|own| !own.scoped);
    // The kubelet ignores what it cannot parse, a CIDR included.
    let stated = flags
        .node_ip
        .split(',')
        .find_map(|text| text.trim().parse::<IpAddr>().ok());
    if let Some(address) = stated.filter(|address| !address.is_unspecified()) {
        return if is_here(&address) {
            Ok((address, Rule::NodeIpFlag))
        } else {
            Err(NoAddress::NotHere(address))
        };
    }
    if let Ok(address) = flags.node_name.parse() {
        return Ok((address, Rule::NameIsAddress));
    }
    let families = if stated.is_some_and(|address| address.is_ipv6()) {
        [IpFamily::V6, IpFamily::V4]
    } else {
        IpFamily::BOTH
    };
    let resolved = |family: IpFamily| {
        flags
            .resolved
            .iter()
            .copied()
            .filter(is_here)
            .find(|address| family.holds(*address))
    };
    if let Some(address) = families.into_iter().find_map(resolved) {
        return Ok((address, Rule::NameResolves));
    }
    let by_route = |family| {
        let link = &host.default_route(family)?.link;
        let usable = || {
            host.addresses
                .iter()
                .filter(|own| own.family() == family && !own.scoped && !own.down)
        };
        usable()
            .find(|own| own.link == *link)
            .or_else(|| usable().find(|own| own.on_loopback))
    };
    families
        .into_iter()
        .find_map(by_route)
        .map(|own| (own.address(), Rule::DefaultRoute))
        .ok_or(NoAddress::NoDefaultRoute)
}
