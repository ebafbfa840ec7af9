//! The settings and the host network that a node's planner starts from.
//!
//! An agent's report has the outcome of its flags rather than the flags, so these are settings that
//! lead to the same outcome. A node with no report is taken to have the defaults.

use ipnet::IpNet;
use marline_model::config::{
    Config, DnsConfig, NodePortAddresses, PodDetection, PodsConfig, ServicesConfig,
};
use marline_model::net::{POD_LINK_PREFIX, PodSources};
use marline_model::node::address::{Choice, Selector};
use marline_model::node::host::{HostAddress, HostNetwork};
use marline_model::text::join;

use crate::evidence::Snapshot;

pub fn config(snapshot: &Snapshot, node: &str) -> Config {
    Config {
        node_name: node.to_owned(),
        services: Some(services(snapshot, node)),
        pods: snapshot.runs_marline(node).then(|| pods(snapshot, node)),
        ..Config::default()
    }
}

fn services(snapshot: &Snapshot, node: &str) -> ServicesConfig {
    // A rule on links makes the planner believe what a flow says of its source. That is the best
    // guess where the ranges, or the way in which another proxy tells pods, are not known.
    let pod_detection = if snapshot.runs_marline(node) && !snapshot.pools.is_empty() {
        PodDetection::Pools
    } else {
        PodDetection::Given(PodSources::LinkPrefix(POD_LINK_PREFIX.to_owned()))
    };
    let mut config = ServicesConfig {
        pod_detection,
        ..ServicesConfig::default()
    };
    if let Some(report) = snapshot.report(node) {
        let addresses = report.node_port_addresses.iter().copied();
        config.node_ports = NodePortAddresses::Within(addresses.map(IpNet::from).collect());
        config.masquerade_all = report.masquerades_all;
    }
    config
}

fn pods(snapshot: &Snapshot, node: &str) -> PodsConfig {
    let report = snapshot.report(node);
    let serves_dns = report.is_none_or(|report| report.dns.is_some());
    PodsConfig {
        cluster_network: report.and_then(|report| selector(report.cluster_address.as_ref()?)),
        public_network: report.and_then(|report| selector(report.public_address.as_ref()?)),
        service_ranges: service_ranges(snapshot),
        node_cidr: snapshot.pools.is_empty(),
        // The verdict is wanted even where nothing enforces it, since that is worth a warning.
        policy: true,
        dns: serves_dns.then(DnsConfig::default),
        ..PodsConfig::default()
    }
}

fn selector(choice: &Choice) -> Option<Selector> {
    let addresses = choice.addresses().map(HostAddress::address);
    join(addresses, ",").parse().ok()
}

/// The planner takes the tenth address of the first range for DNS. If the cluster states no range,
/// the sixteen addresses around its DNS server stand for one.
fn service_ranges(snapshot: &Snapshot) -> Vec<IpNet> {
    if !snapshot.service_ranges.is_empty() {
        return snapshot.service_ranges.clone();
    }
    let around = |server| IpNet::new(server, IpNet::from(server).max_prefix_len() - 4).ok();
    let range = snapshot.dns().server.and_then(around);
    range.iter().map(IpNet::trunc).collect()
}

/// What was inspected, and any further address that the Node or its agent states.
pub fn host(snapshot: &Snapshot, node: &str) -> HostNetwork {
    let inspection = snapshot.inspections.get(node);
    let mut host = inspection.map(|it| it.host.clone()).unwrap_or_default();
    let stated = match snapshot.report(node) {
        Some(report) => report.node_port_addresses.clone(),
        None => snapshot.addresses_of(node),
    };
    for address in stated {
        if host.find(address).is_none() {
            host.addresses.push(HostAddress {
                net: address.into(),
                ..HostAddress::default()
            });
        }
    }
    host
}
