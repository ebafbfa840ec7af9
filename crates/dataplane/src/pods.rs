//! The pod table: source checks, masquerade, host ports, the tunnel's guard and the way to DNS.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use marline_model::net::{IpFamily, POD_LINK_PREFIX, Protocol, TUNNEL_PORT};
use marline_model::routing::OffLinkRange;
use marline_model::services::Frontend;
use marline_netlink::nftables::Field::{CtState, Destination, InputLink, OutputLink, Source};
use marline_netlink::nftables::{Datum, Hook, HookPoint, Rule, Set, SetKind, Value, Verdict};

use crate::fast_path::NO_EXAMPLE;
use crate::hooks::{
    ESTABLISHED_OR_RELATED, FILTER, FRONTEND, INVALID, PODS_TABLE, RAW, TRANSLATE_DESTINATION,
    TRANSLATE_SOURCE, UNTRACKED, filter, frontend_key, goto, kernel_family, key_of, nat,
    skip_hidden,
};
use crate::table::Table;
use marline_model::net::TUNNEL_ID;
use marline_model::node::Network;

static NODES: Set = Set::new("nodes", &[Source], SetKind::Plain);
static HOST_PORTS: Set = Set::new("host-ports", FRONTEND, SetKind::DnatMap);
static HAIRPIN: Set = Set::new("hairpin", &[Source, Destination], SetKind::Plain);
/// Holds the DNS address for a moment after one of the host's own queries found no one listening.
static DNS_AWAY: Set = Set::new(
    "dns-away",
    &[Destination],
    SetKind::Dynamic { capacity: 16 },
);
const DNS_AWAY_TIME: Duration = Duration::from_secs(2);

/// One family's.
pub struct PodTable {
    pub table: Table,
    family: IpFamily,
}

type Chain = (&'static str, Option<Hook>, Vec<Rule>);

impl PodTable {
    pub fn new(family: IpFamily) -> Self {
        let mut table = Table::new(kernel_family(family), PODS_TABLE);
        [&NODES, &HOST_PORTS, &HAIRPIN, &DNS_AWAY]
            .into_iter()
            .for_each(|set| table.add_set(set));
        PodTable { table, family }
    }

    pub fn mark_node(&mut self, address: IpAddr, present: bool) {
        self.table
            .mark(&NODES, key_of(address), Value::None, present);
    }

    pub fn mark_host_port(&mut self, frontend: &Frontend, target: SocketAddr, present: bool) {
        self.table.mark(
            &HOST_PORTS,
            frontend_key(frontend),
            Value::Data(Datum::target(target)),
            present,
        );
        self.table.mark(
            &HAIRPIN,
            key_of(target.ip()).address(target.ip()),
            Value::None,
            present,
        );
    }

    fn sent_by_pod(&self) -> Rule {
        self.table
            .rule()
            .link_starts_with(InputLink, POD_LINK_PREFIX)
    }

    pub fn configure(&mut self, network: &Network) {
        let own = |address: &IpAddr| self.family.holds(*address);
        let (tunnel_end, dns) = (network.tunnel_end.filter(own), network.dns.filter(own));
        let pools: Vec<_> = network
            .pools
            .iter()
            .filter(|(range, _)| own(&range.addr()))
            .copied()
            .collect();
        let rule = || self.table.rule();
        let chains = [
            self.raw_chains(dns, &pools),
            self.translating_chains(network, &pools),
            self.tunnel_chains(network, tunnel_end),
            self.dns_chains(dns),
        ];
        let mut input = vec![self.tunnel_packet().then(goto("tunnel"))];
        input.extend(
            dns.map(|address| rule().within(Destination, address.into()).then(goto("dns"))),
        );
        self.table
            .set_chain("input", filter(HookPoint::Input, FILTER), input);
        for (name, hook, rules) in chains.into_iter().flatten() {
            self.table.set_chain(name, hook, rules);
        }
        self.table
            .set_wanted(!pools.is_empty() || tunnel_end.is_some());
    }

    /// A rule for each of the two protocols of DNS, if this family has the server.
    fn dns_rules(&self, dns: Option<IpAddr>, build: impl Fn(Rule, IpNet) -> Rule) -> Vec<Rule> {
        let rule = |protocol: Protocol| self.table.rule().protocol(protocol.number());
        let both = |address: IpAddr| {
            [Protocol::Udp, Protocol::Tcp].map(|protocol| build(rule(protocol), address.into()))
        };
        dns.into_iter().flat_map(both).collect()
    }

    /// While the agent listens, DNS skips tracking and NAT. While it does not, the Service answers.
    ///
    /// A socket can be looked for only in an arriving packet, which for the host's own queries is
    /// too late. One that finds none is refused, and sends the resolver's retry to the Service.
    fn raw_chains(&self, dns: Option<IpAddr>, pools: &[(IpNet, bool)]) -> Vec<Chain> {
        let rule = || self.table.rule();
        let queries = |rest: &dyn Fn(Rule) -> Rule| {
            self.dns_rules(dns, |rule, server| {
                rest(rule.within(Destination, server).port(53))
            })
        };
        let from_pod = queries(&|rule| rule.has_bound_socket().notrack());
        let from_host = [
            queries(&|rule| rule.has_bound_socket().then(Verdict::Accept)),
            queries(&|rule| rule.update_set(&[Destination], &[], &DNS_AWAY, DNS_AWAY_TIME)),
        ];
        // Every packet passes this chain, so all else is behind one comparison.
        let mut arriving = vec![self.sent_by_pod().fails_reverse_path().then(Verdict::Drop)];
        arriving.extend(dns.map(|server| {
            rule()
                .within(Destination, server.into())
                .then(goto("to-dns"))
        }));
        let to_dns = vec![
            self.sent_by_pod().then(goto("from-pod")),
            rule().link_is(InputLink, "lo").then(goto("from-host")),
        ];
        // The host sends such a packet when another table mirrors a pod's to a collector.
        let copy = |(range, _): &(IpNet, bool)| {
            let untracked = rule().has_bits(CtState, UNTRACKED);
            untracked.within(Source, *range).set_priority(NO_EXAMPLE)
        };
        let sent = [
            pools.iter().map(copy).collect(),
            queries(&|rule| rule.not_in_set(&[Destination], &DNS_AWAY).notrack()),
            self.dns_rules(dns, |rule, server| {
                rule.within(Source, server).source_port(53).notrack()
            }),
        ];
        vec![
            ("to-dns", None, to_dns),
            ("from-pod", None, from_pod),
            ("from-host", None, from_host.concat()),
            (
                "raw-prerouting",
                filter(HookPoint::Prerouting, RAW),
                arriving,
            ),
            ("raw-output", filter(HookPoint::Output, RAW), sent.concat()),
        ]
    }

    /// Only pods and the host may ask. The host's queries to the Service come from this address
    /// too.
    fn dns_chains(&self, dns: Option<IpAddr>) -> Vec<Chain> {
        let rule = || self.table.rule();
        let mut rules = self.dns_rules(dns, |rule, _| {
            rule.port(53)
                .link_starts_with(InputLink, POD_LINK_PREFIX)
                .then(Verdict::Accept)
        });
        rules.extend([
            rule().link_is(InputLink, "lo").then(Verdict::Accept),
            rule()
                .has_bits(CtState, ESTABLISHED_OR_RELATED)
                .then(Verdict::Accept),
            rule().then(Verdict::Drop),
        ]);
        vec![("dns", None, rules)]
    }

    /// Host ports, and masquerade for what leaves the cluster. Each pool says whether it wants
    /// that.
    fn translating_chains(&self, network: &Network, pools: &[(IpNet, bool)]) -> Vec<Chain> {
        let rule = || self.table.rule();
        let host_ports = vec![rule().dnat_from(FRONTEND, &HOST_PORTS)];
        let arriving = [
            skip_hidden(&self.table, &network.hidden),
            host_ports.clone(),
        ];
        let mut departing = vec![rule().in_set(&[Source, Destination], &HAIRPIN).masquerade()];
        let mut leaving = Vec::new();
        for (range, masqueraded) in pools {
            departing
                .extend(masqueraded.then(|| rule().within(Source, *range).then(goto("leaving"))));
            leaving.push(rule().within(Destination, *range).then(Verdict::Return));
        }
        leaving.push(rule().in_set(&[Destination], &NODES).then(Verdict::Return));
        leaving.push(rule().masquerade());
        vec![
            (
                "prerouting",
                nat(HookPoint::Prerouting, TRANSLATE_DESTINATION + 1),
                arriving.concat(),
            ),
            (
                "output",
                nat(HookPoint::Output, TRANSLATE_DESTINATION + 1),
                host_ports,
            ),
            (
                "postrouting",
                nat(HookPoint::Postrouting, TRANSLATE_SOURCE + 1),
                departing,
            ),
            ("leaving", None, leaving),
        ]
    }

    /// The chains come after NAT, so that an outside client with an address like a pod's still gets
    /// its answers.
    pub fn keep_off_links(&mut self, ranges: &[OffLinkRange]) {
        let own = || {
            ranges
                .iter()
                .filter(|it| self.family.holds(it.range.addr()))
        };
        let leaving = |link| self.table.rule().link_is(OutputLink, link);
        let for_pods: Vec<_> = own()
            .map(|OffLinkRange { range, link }| {
                leaving(link)
                    .within(Destination, *range)
                    .then(goto("stray"))
            })
            .collect();
        let from_pods = own().map(|OffLinkRange { range, .. }| {
            self.sent_by_pod()
                .within(Source, *range)
                .then(Verdict::Drop)
        });
        let after_nat = filter(HookPoint::Postrouting, TRANSLATE_SOURCE + 20);
        for (name, hook, rules) in [
            ("stray", None, from_pods.collect()),
            ("to-public", after_nat, for_pods),
        ] {
            if rules.is_empty() {
                self.table.remove_chain(name);
            } else {
                self.table.set_chain(name, hook, rules);
            }
        }
    }

    fn tunnel_packet(&self) -> Rule {
        let udp = self.table.rule().protocol(Protocol::Udp.number());
        udp.port(TUNNEL_PORT).vxlan_id(TUNNEL_ID)
    }

    fn tunnel_chains(&self, network: &Network, end: Option<IpAddr>) -> Vec<Chain> {
        let rule = || self.table.rule();
        let from_nodes = end.and_then(|end| network.address_like(end)).map(|own| {
            rule()
                .link_is(InputLink, &own.link)
                .within(Destination, own.address().into())
                .in_set(&[Source], &NODES)
                .then(Verdict::Accept)
        });
        let arriving = from_nodes.into_iter().chain([rule().then(Verdict::Drop)]);
        // Through a masquerading Service, anyone's packet would reach a peer as this node's.
        let passing = self.tunnel_packet().in_set(&[Destination], &NODES);
        // An invalid packet is not translated, though the rest of its connection may be.
        let invalid = rule()
            .has_bits(CtState, INVALID)
            .protocol(Protocol::Tcp.number());
        vec![
            ("tunnel", None, arriving.collect()),
            (
                "forward",
                filter(HookPoint::Forward, FILTER),
                vec![
                    passing.then(Verdict::Drop),
                    invalid.set_priority(NO_EXAMPLE),
                ],
            ),
        ]
    }
}
