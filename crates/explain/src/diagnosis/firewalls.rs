//! Holds a connection's packets against what else filters on the nodes that they pass.

use std::net::{IpAddr, SocketAddr};

use super::hop::Hop;
use super::{Explanation, Snapshot};
use marline_firewall::{Packet, judge};
use marline_model::finding::{Code, Finding};
use marline_model::net::{IpFamily, POD_LINK_PREFIX, Protocol, TUNNEL_PORT};
use marline_model::services::PodSources;

impl Snapshot {
    fn check_packet(&self, out: &mut Explanation, node: &str, packet: &Packet) {
        let Some(seen) = self.inspections.get(node) else {
            return;
        };
        let family = IpFamily::of(packet.destination);
        if packet.forwarded && seen.not_forwarded.contains(&family) {
            out.find(Finding::error(
                Code::RulesMissing,
                format!("{family} forwarding is off on {node}"),
                format!("Start the pod network's agent on {node}; marline turns it on at once."),
            ));
        }
        let pods = match self.nodes.get(node) {
            Some(node) if !node.published.is_empty() => {
                PodSources::LinkPrefix(POD_LINK_PREFIX.into())
            }
            _ => PodSources::Ranges(self.pod_ranges()),
        };
        for finding in judge(&seen.firewalls, packet, &pods) {
            out.find(finding.on(node));
        }
    }

    /// The packet as it passes `node`, or ends there if that has the address `target`.
    pub(super) fn check_passage(
        &self,
        out: &mut Explanation,
        node: &str,
        leg: &Hop,
        source: Option<IpAddr>,
        target: SocketAddr,
    ) {
        let link_to = |address| self.inspections.get(node)?.link_to(address);
        let packet = Packet {
            forwarded: self.node_with(target.ip()) != Some(node),
            input_link: source.and_then(link_to),
            output_link: link_to(target.ip()),
            source,
            destination: target.ip(),
            protocol: leg.protocol,
            port: target.port(),
            dnat: leg.via.is_some() && leg.entry == Some(node),
            tracked: true,
        };
        self.check_packet(out, node, &packet);
    }

    pub(super) fn check_tunnel_end(
        &self,
        out: &mut Explanation,
        from: &str,
        to: &str,
        end: IpAddr,
    ) {
        let client = self.node_client(from).ok();
        let leg = Hop::from_node(client.as_ref(), Protocol::Udp);
        let source = client.as_ref().and_then(|client| client.address_like(end));
        self.check_passage(out, to, &leg, source, SocketAddr::new(end, TUNNEL_PORT));
    }

    /// Where the pod's own node answers DNS.
    pub(super) fn check_dns_firewall(&self, out: &mut Explanation, pod: IpAddr, server: IpAddr) {
        let node = self.pod_with(pod).map_or("", |(_, pod)| &pod.node);
        let link = self
            .inspections
            .get(node)
            .and_then(|seen| seen.link_to(pod));
        if let Some(link) =
            link.filter(|_| self.report(node).is_some_and(|report| report.dns.is_some()))
        {
            self.check_packet(out, node, &Packet::dns_query(&link, pod, server));
        }
    }

    /// For a node with no agent, which would have made this check itself.
    pub(super) fn check_everyday_packets(&self, out: &mut Explanation, node: &str) {
        let Some(seen) = self.inspections.get(node) else {
            return;
        };
        let own = self
            .pods
            .values()
            .find(|pod| pod.node == node && !pod.host_network && !pod.addresses.is_empty());
        let mut found = Explanation::default();
        for pod in own.iter().flat_map(|pod| &pod.addresses) {
            let uplink = seen.host.default_route(IpFamily::of(*pod));
            let packets = uplink
                .map(|route| Packet::everyday(&route.link, *pod, seen.link_to(*pod).as_deref()));
            packets
                .iter()
                .flatten()
                .for_each(|packet| self.check_packet(&mut found, node, packet));
        }
        found
            .findings
            .into_iter()
            .filter(Finding::is_error)
            .for_each(|finding| out.find(finding));
    }
}
