//! The addresses at which node ports and host ports answer.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::address::{Choice, Selector, reachable_addresses};
use super::host::{HostAddress, HostNetwork};
use super::network::DnatExemption;
use super::selection::NodeAddresses;
use crate::config::{Config, NodePortAddresses};
use crate::objects::Node;

/// kube-proxy's IPVS mode puts every Service's address on this link.
const IPVS_LINK: &str = "kube-ipvs0";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortAddresses {
    /// In order.
    pub addresses: Vec<IpAddr>,
    pub dnat_exemptions: Vec<DnatExemption>,
}

impl PortAddresses {
    pub(super) fn new(
        config: &Config,
        host: &HostNetwork,
        chosen: &NodeAddresses,
        node: Option<&Node>,
    ) -> Self {
        let setting = config.services.as_ref().map(|it| &it.node_ports);
        let mut addresses = match setting {
            Some(NodePortAddresses::Primary) => {
                node.map_or(Vec::new(), |node| node.internal_ips.clone())
            }
            Some(NodePortAddresses::Within(ranges)) => within(host, ranges),
            Some(NodePortAddresses::Exposed) | None => exposed(config, host, chosen),
        };
        addresses.sort();
        addresses.dedup();
        PortAddresses {
            addresses,
            dnat_exemptions: dnat_exemptions(chosen),
        }
    }
}

fn within(host: &HostNetwork, ranges: &[IpNet]) -> Vec<IpAddr> {
    host.addresses
        .iter()
        .filter(|own| !own.scoped && own.link != IPVS_LINK)
        .map(HostAddress::address)
        .filter(|address| ranges.iter().any(|range| range.contains(address)))
        .collect()
}

/// The cluster addresses, with the public network's if one is named, and otherwise with all.
fn exposed(config: &Config, host: &HostNetwork, chosen: &NodeAddresses) -> Vec<IpAddr> {
    let selector = config
        .pods
        .as_ref()
        .and_then(|it| it.public_network.as_ref());
    let whole_link = selector.is_some_and(Selector::names_links);
    let is_on = |public: &Choice, other: &HostAddress| {
        let mut networks = public.addresses().map(|own| own.net);
        whole_link && other.link == public.primary.link
            || networks.any(|network| network.contains(&other.address()))
    };
    reachable_addresses(host)
        .filter(|own| chosen.public().is_none_or(|public| is_on(public, own)))
        .chain(chosen.public().into_iter().flat_map(Choice::addresses))
        .chain(chosen.on_cluster_network())
        .map(HostAddress::address)
        .collect()
}

/// Linux answers for any of its addresses on any link, so a neighbour on the public link could
/// otherwise dial the ports at the private address.
fn dnat_exemptions(chosen: &NodeAddresses) -> Vec<DnatExemption> {
    let mut dnat_exemptions = Vec::new();
    let Some(public) = chosen.public() else {
        return dnat_exemptions;
    };
    for own in chosen.on_cluster_network() {
        let links = BTreeSet::from([&public.primary.link, &public.carrier(own.family()).link]);
        for link in links.into_iter().filter(|link| **link != own.link) {
            dnat_exemptions.push(DnatExemption {
                link: link.clone(),
                address: own.address(),
            });
        }
    }
    dnat_exemptions
}
