//! Follows a translated connection through firewalls, policies and the network to its socket.

use std::net::{IpAddr, SocketAddr};

use super::{Client, Explanation, Snapshot};
use marline_model::finding::{Code, Finding};
use marline_model::net::{IpFamily, Protocol, TUNNEL_PORT};
use marline_model::objects::{Name, ServicePort};
use marline_model::policy::Direction;
use marline_model::routing::{Path, Site, path};
use marline_model::services::Source;
use marline_model::text::join;

/// A connection as it is after translation.
pub struct Hop<'a> {
    pub client: Option<&'a Client>,
    pub source: Source,
    pub entry: Option<&'a str>,
    pub masqueraded: bool,
    pub protocol: Protocol,
    pub via: Option<(&'a Name, &'a ServicePort)>,
    /// Where the packet is going as it leaves the client's node, if only another node translates
    /// it.
    pub untranslated: Option<SocketAddr>,
}

impl<'a> Hop<'a> {
    pub fn from_node(client: Option<&'a Client>, protocol: Protocol) -> Self {
        Hop {
            client,
            source: Source::ThisNode,
            entry: None,
            masqueraded: false,
            protocol,
            via: None,
            untranslated: None,
        }
    }
}

impl Snapshot {
    pub(super) fn follow_leg(
        &self,
        out: &mut Explanation,
        leg: &Hop,
        target: SocketAddr,
        shown: bool,
    ) {
        let (home, is_pod) = (
            self.node_of(target.ip()),
            self.node_with(target.ip()).is_none(),
        );
        let own = leg
            .client
            .and_then(|client| client.address_like(target.ip()));
        let crosses = leg.entry != home;
        if let Some(entry) = leg.entry.filter(|_| leg.source != Source::ThisNode) {
            self.check_passage(out, entry, leg, own, target);
        }
        let server = self.party(target.ip());
        if let Some(own) = own {
            let leaving = leg.untranslated.unwrap_or(target);
            self.check_policy(
                out,
                Direction::Egress,
                &self.party(own),
                &self.party(leaving.ip()),
                leg.protocol,
                leaving.port(),
            );
        }
        let start = leg.client.and_then(|client| client.node.as_deref());
        for node in start.into_iter().chain(home) {
            self.check_policy_is_current(out, node);
        }
        let way = match (leg.entry, home) {
            (Some(from), Some(to)) if from != to && is_pod => self.check_crossing(
                out,
                from,
                to,
                own.filter(|_| leg.source == Source::Pod),
                target.ip(),
            ),
            (Some(_), Some(_)) if !crosses => "on the same node".to_owned(),
            _ => "by the host's routes".to_owned(),
        };
        let node_address = leg
            .entry
            .and_then(|node| self.node_client(node).ok()?.address_like(target.ip()));
        let seen_as = node_address.filter(|_| leg.masqueraded && crosses).or(own);
        if let Some(home) = home.filter(|_| crosses) {
            self.check_passage(out, home, leg, seen_as, target);
        }
        match own.and(seen_as) {
            Some(_) if leg.source == Source::ThisNode && !crosses => {}
            Some(seen_as) => self.check_policy(
                out,
                Direction::Ingress,
                &self.party(seen_as),
                &server,
                leg.protocol,
                target.port(),
            ),
            None => self.note_isolation(out, target.ip()),
        }
        let verdict = self.check_listener(out, target, leg.protocol, leg.via);
        if shown {
            out.hop(format!(
                "  {target}, {}: {way}; {verdict}",
                self.describe(target.ip())
            ));
        }
    }

    fn check_crossing(
        &self,
        out: &mut Explanation,
        from: &str,
        to: &str,
        client_pod: Option<IpAddr>,
        pod: IpAddr,
    ) -> String {
        let site = |name: &str| {
            self.nodes.get(name).map(|node| Site {
                addresses: &node.published,
                encapsulation: node.encapsulation,
            })
        };
        let Some((own, peer)) = site(from)
            .zip(site(to))
            .filter(|(own, _)| !own.addresses.is_empty())
        else {
            out.not_inspected("the way between nodes, which is not marline's");
            return "through the pod network".to_owned();
        };
        let mut unreachable = |why: String, fix: String| {
            out.find(Finding::error(
                Code::PeerUnreachable,
                format!("{from} cannot reach the pods of {to}: {why}"),
                fix,
            ))
        };
        let way = path(own, peer, IpFamily::of(pod));
        match (way, self.inspections.get(from)) {
            (Path::Unreachable(why), _) => unreachable(
                why.to_owned(),
                format!("Start marline on {to}, with a --cluster-network that {from} can reach."),
            ),
            (_, Some(seen)) if seen.silent_peers.iter().any(|peer| peer == to) => {
                unreachable(
                    format!(
                        "nothing answers at {}",
                        join(peer.addresses.iter().take(1).map(ipnet::IpNet::addr), "")
                    ),
                    format!(
                        "Check that {to} is up, and the link between them, or choose another \
                         --cluster-network."
                    ),
                );
            }
            (Path::Direct { .. } | Path::Tunnel { .. }, Some(seen))
                if seen.route_to(pod).is_none() =>
            {
                unreachable(
                    format!("it has no route to {pod}"),
                    format!("Start marline on {from}; it writes the routes again at once."),
                )
            }
            _ => {}
        }
        let has_heard = |caller: &str, called: &str| {
            self.inspections
                .get(caller)
                .is_some_and(|seen| seen.reachable_peers.iter().any(|peer| peer == called))
        };
        if !has_heard(from, to) && !has_heard(to, from) {
            out.not_inspected(format!("whether packets get from {from} to {to}"));
        }
        if let Path::Tunnel { remote } = way {
            self.check_tunnel_end(out, from, to, remote);
            out.not_inspected(format!(
                "whether the network between the nodes passes UDP port {TUNNEL_PORT}"
            ));
        }
        // TCP sends no more than the smaller of the two pods can take.
        let pod_mtu = |node: &str, address: IpAddr| {
            self.inspections
                .get(node)?
                .route_to(address)
                .map(|route| route.mtu)
        };
        let overhead = if matches!(way, Path::Tunnel { .. }) {
            1500 - own.pod_mtu(1500)
        } else {
            0
        };
        let needed = client_pod
            .and_then(|address| pod_mtu(from, address))
            .into_iter()
            .chain(pod_mtu(to, pod))
            .min()
            .map(|mtu| mtu + overhead);
        for (node, site) in [(from, own), (to, peer)] {
            let link = site
                .addresses
                .first()
                .and_then(|net| self.inspections.get(node)?.host.find(net.addr()));
            match link.zip(needed) {
                Some((link, needed)) if needed > link.mtu => {
                    let message = format!(
                        "these pods' packets need an MTU of {needed} between the nodes, and {} on \
                         {node} has {}: small packets pass and large ones vanish",
                        link.link, link.mtu
                    );
                    out.find(Finding::error(
                        Code::MtuMismatch,
                        message,
                        format!(
                            "Restart the pods without --mtu, or if the network allows it, on \
                             {node}: `ip link set {} mtu {needed}`",
                            super::endpoints::quoted(&link.link)
                        ),
                    ));
                }
                _ if link.is_none() => {
                    out.not_inspected(format!("the links, routes and firewall of {node}"))
                }
                _ => {}
            }
        }
        match way {
            Path::Direct { gateway } => format!("by a direct route through {gateway}"),
            Path::Tunnel { remote } => format!("through the VXLAN tunnel to {remote}"),
            Path::Underlay => "by the routes of the network between the nodes".to_owned(),
            Path::Unreachable(_) => "by no route".to_owned(),
        }
    }
}
