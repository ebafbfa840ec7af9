//! Reports another firewall that stops this node's everyday traffic.

use marline_firewall::{Packet, judge};
use marline_model::finding::Finding;
use marline_model::net::{IpFamily, POD_LINK_PREFIX, nth};
use marline_model::services::PodSources;
use marline_netlink::nftables::Nftables;

use crate::{Agent, State};

fn packets(agent: &Agent, state: &State) -> Vec<Packet> {
    let pod_link = agent.pods().map(|_| POD_LINK_PREFIX);
    let mut ranges: Vec<_> = state.pools.iter().map(|pool| pool.cidr).collect();
    if let PodSources::Ranges(given) = &state.own.pod_sources {
        ranges.extend(given);
    }
    let mut packets = Vec::new();
    for pod in ranges.into_iter().filter_map(|range| nth(range, 1)) {
        let chosen = state
            .own
            .cluster
            .as_ref()
            .map(|choice| &choice.primary.link);
        let default = state.host.default_route(IpFamily::of(pod));
        if let Some(uplink) = chosen.or(default.map(|route| &route.link)) {
            packets.extend(Packet::everyday(uplink, pod, pod_link));
        }
        let server = state
            .own
            .dns
            .filter(|server| server.is_ipv4() == pod.is_ipv4());
        packets.extend(server.map(|server| Packet::dns_query(POD_LINK_PREFIX, pod, server)));
    }
    packets
}

pub fn check(agent: &Agent) {
    let found = Nftables::open()
        .and_then(|mut kernel| marline_firewall::read(&mut kernel))
        .unwrap_or_default();
    let pods = agent.pods().map_or(PodSources::Unknown, |_| {
        PodSources::LinkPrefix(POD_LINK_PREFIX.into())
    });
    let mut findings: Vec<_> = packets(agent, &agent.state())
        .iter()
        .flat_map(|packet| judge(&found, packet, &pods))
        .filter(Finding::is_error)
        .collect();
    findings.sort_by(|a, b| a.message.cmp(&b.message));
    findings.dedup();
    agent.status.set_findings("firewall", findings);
}
