//! What to tell the owner of a firewall that is in the way.

use std::net::SocketAddr;

use super::{BaseChain, Firewall, Packet};
use marline_model::finding::{Code, Finding};
use marline_model::net::{IpFamily, POD_LINK_PREFIX};
use marline_model::services::PodSources;

/// One match, as `iptables` and as `nft` spell it.
type Match = [String; 2];

fn links(name: &str, prefix: bool) -> [Match; 2] {
    let (plus, star) = if prefix { ("+", "*") } else { ("", "") };
    [("-i", "iifname"), ("-o", "oifname")].map(|(flag, word)| {
        [
            format!("{flag} {name}{plus}"),
            format!("{word} '\"{name}{star}\"'"),
        ]
    })
}

fn addresses(family: IpFamily, which: impl std::fmt::Display) -> [Match; 2] {
    let ip = if family == IpFamily::V4 { "ip" } else { "ip6" };
    ["s", "d"].map(|end| [format!("-{end} {which}"), format!("{ip} {end}addr {which}")])
}

/// Pod and Service traffic, and nothing else.
fn forwarded(family: IpFamily, pods: &PodSources) -> Vec<Match> {
    let mut matches: Vec<_> = match pods {
        PodSources::Unknown => Vec::new(),
        PodSources::Link(name) => links(name, false).into(),
        PodSources::LinkPrefix(prefix) => links(prefix, true).into(),
        PodSources::Ranges(ranges) => ranges
            .iter()
            .filter(|range| family.holds(range.addr()))
            .flat_map(|range| addresses(family, range))
            .collect(),
    };
    matches.push(["-m conntrack --ctstate DNAT", "ct status dnat"].map(str::to_owned));
    matches
}

fn arriving(family: IpFamily, packet: &Packet) -> Match {
    let (protocol, port) = (packet.protocol.to_string().to_lowercase(), packet.port);
    let [_, to] = addresses(family, packet.destination);
    // DNS has an address to itself, and needs both protocols.
    let [from_pods, _] = links(POD_LINK_PREFIX, true);
    let one_port = [
        format!("-p {protocol} --dport {port}"),
        format!("{protocol} dport {port}"),
    ];
    let rest = if packet.tracked { one_port } else { from_pods };
    [0, 1].map(|tool| format!("{} {}", to[tool], rest[tool]))
}

pub fn dropped(
    firewall: &Firewall,
    gate: &BaseChain,
    packet: &Packet,
    pods: &PodSources,
) -> Finding {
    let (table, chain) = (&firewall.table, &gate.chain);
    let (what, matches) = if gate.forwards {
        (
            "forwarded packets".to_owned(),
            forwarded(firewall.family, pods),
        )
    } else {
        let target = SocketAddr::new(packet.destination, packet.port);
        (
            format!("{} packets to {target}", packet.protocol),
            vec![arriving(firewall.family, packet)],
        )
    };
    let command = |[iptables, nft]: Match| match (table.as_str(), chain.as_str()) {
        ("ip filter", "FORWARD" | "INPUT") => format!("iptables -I {chain} {iptables} -j ACCEPT"),
        ("ip6 filter", "FORWARD" | "INPUT") => format!("ip6tables -I {chain} {iptables} -j ACCEPT"),
        _ => format!("nft insert rule {table} {chain} {nft} accept"),
    };
    let commands: Vec<_> = matches.into_iter().map(command).collect();
    Finding::error(
        Code::ForeignFirewallDrop,
        format!("chain {chain} of table {table} drops {what}, and it is not marline's to edit"),
        format!("Let them through: `{}`", commands.join(" && ")),
    )
}

pub fn undecided(firewall: &Firewall, gate: &BaseChain) -> Finding {
    let message = format!(
        "chain {} of table {} may drop it, by rules whose tests cannot be judged from here",
        gate.chain, firewall.table
    );
    Finding::info(Code::NotInspected, message, "")
}
