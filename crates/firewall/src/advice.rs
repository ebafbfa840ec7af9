//! What to tell the owner of a firewall that is in the way.

use std::fmt::Display;
use std::net::SocketAddr;

use marline_model::finding::{Code, Finding};
use marline_model::net::{IpFamily, POD_LINK_PREFIX};
use marline_model::services::PodSources;

use crate::packet::Packet;
use crate::ruleset::{BaseChain, Firewall};

/// One match, as each tool spells it.
struct Match {
    iptables: String,
    nft: String,
}

/// The same match on where a packet comes from, and on where it goes.
struct BothWays {
    from: Match,
    to: Match,
}

fn links(name: &str, is_prefix: bool) -> BothWays {
    let (plus, star) = if is_prefix { ("+", "*") } else { ("", "") };
    let link = |flag, keyword| Match {
        iptables: format!("{flag} {name}{plus}"),
        nft: format!("{keyword} '\"{name}{star}\"'"),
    };
    BothWays {
        from: link("-i", "iifname"),
        to: link("-o", "oifname"),
    }
}

fn addresses(family: IpFamily, which: impl Display) -> BothWays {
    let ip = if family == IpFamily::V4 { "ip" } else { "ip6" };
    let address = |flag, keyword| Match {
        iptables: format!("{flag} {which}"),
        nft: format!("{ip} {keyword} {which}"),
    };
    BothWays {
        from: address("-s", "saddr"),
        to: address("-d", "daddr"),
    }
}

/// Matches pod and Service traffic, and nothing else.
fn forwarded(family: IpFamily, pods: &PodSources) -> Vec<Match> {
    let of_pods = match pods {
        PodSources::Unknown => Vec::new(),
        PodSources::Link(name) => vec![links(name, false)],
        PodSources::LinkPrefix(prefix) => vec![links(prefix, true)],
        PodSources::Ranges(ranges) => ranges
            .iter()
            .filter(|range| family.holds(range.addr()))
            .map(|range| addresses(family, range))
            .collect(),
    };
    let of_services = Match {
        iptables: "-m conntrack --ctstate DNAT".to_owned(),
        nft: "ct status dnat".to_owned(),
    };
    let of_pods = of_pods.into_iter().flat_map(|both| [both.from, both.to]);
    of_pods.chain([of_services]).collect()
}

fn arriving(family: IpFamily, packet: &Packet) -> Match {
    let destination = addresses(family, packet.destination).to;
    let rest = if packet.tracked {
        let (protocol, port) = (packet.protocol.to_string().to_lowercase(), packet.port);
        Match {
            iptables: format!("-p {protocol} --dport {port}"),
            nft: format!("{protocol} dport {port}"),
        }
    } else {
        // Only DNS skips conntrack. It has an address to itself, and needs both UDP and TCP.
        links(POD_LINK_PREFIX, true).from
    };
    Match {
        iptables: format!("{} {}", destination.iptables, rest.iptables),
        nft: format!("{} {}", destination.nft, rest.nft),
    }
}

/// iptables' own chains get an iptables command, since it cannot list every rule that nft writes.
fn accept_command(table: &str, chain: &str, Match { iptables, nft }: &Match) -> String {
    match (table, chain) {
        ("ip filter", "FORWARD" | "INPUT") => format!("iptables -I {chain} {iptables} -j ACCEPT"),
        ("ip6 filter", "FORWARD" | "INPUT") => format!("ip6tables -I {chain} {iptables} -j ACCEPT"),
        _ => format!("nft insert rule {table} {chain} {nft} accept"),
    }
}

pub fn dropped(
    firewall: &Firewall,
    base: &BaseChain,
    packet: &Packet,
    pods: &PodSources,
) -> Finding {
    let (table, chain) = (&firewall.table, &base.chain);
    let (what, matches) = if base.forwards {
        let what = "forwarded packets".to_owned();
        (what, forwarded(firewall.family, pods))
    } else {
        let target = SocketAddr::new(packet.destination, packet.port);
        let what = format!("{} packets to {target}", packet.protocol);
        (what, vec![arriving(firewall.family, packet)])
    };
    let commands: Vec<_> = matches
        .iter()
        .map(|each| accept_command(table, chain, each))
        .collect();
    Finding::error(
        Code::ForeignFirewallDrop,
        format!("chain {chain} of table {table} drops {what}, and it is not marline's to edit"),
        format!("Let them through: `{}`", commands.join(" && ")),
    )
}

pub fn undecided(firewall: &Firewall, base: &BaseChain) -> Finding {
    let message = format!(
        "chain {} of table {} may drop it, by rules whose tests cannot be judged from here",
        base.chain, firewall.table
    );
    Finding::info(Code::NotInspected, message, "")
}
