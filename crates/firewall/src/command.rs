//! The command that inserts an accepting rule into another program's chain.

use ipnet::IpNet;
use marline_model::text::{join, quoted};
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Side {
    From,
    To,
}

/// One test of a rule.
#[derive(Clone)]
pub enum Match {
    Link {
        side: Side,
        name: String,
        is_prefix: bool,
    },
    Addresses(Side, IpNet),
    /// The protocol is in lower case.
    Port {
        protocol: String,
        port: u16,
    },
    Dnat,
}

impl Side {
    fn pick(self, from: &'static str, to: &'static str) -> &'static str {
        match self {
            Side::From => from,
            Side::To => to,
        }
    }
}

fn ip_version(range: &IpNet) -> &'static str {
    if range.addr().is_ipv4() { "ip" } else { "ip6" }
}

/// One address is written without its length.
fn short(range: &IpNet) -> String {
    if range.prefix_len() == range.max_prefix_len() {
        range.addr().to_string()
    } else {
        range.to_string()
    }
}

fn pattern(name: &str, is_prefix: bool, wildcard: &str) -> String {
    format!("{name}{}", if is_prefix { wildcard } else { "" })
}

impl Match {
    fn iptables(&self) -> String {
        match self {
            Match::Link {
                side,
                name,
                is_prefix,
            } => {
                format!(
                    "{} {}",
                    side.pick("-i", "-o"),
                    quoted(&pattern(name, *is_prefix, "+"))
                )
            }
            Match::Addresses(side, range) => format!("{} {}", side.pick("-s", "-d"), short(range)),
            Match::Port { protocol, port } => format!("-p {protocol} --dport {port}"),
            Match::Dnat => "-m conntrack --ctstate DNAT".to_owned(),
        }
    }

    fn nft(&self) -> String {
        match self {
            Match::Link {
                side,
                name,
                is_prefix,
            } => {
                let string = format!("\"{}\"", pattern(name, *is_prefix, "*"));
                format!("{} {}", side.pick("iifname", "oifname"), quoted(&string))
            }
            Match::Addresses(side, range) => {
                let field = side.pick("saddr", "daddr");
                format!("{} {field} {}", ip_version(range), short(range))
            }
            Match::Port { protocol, port } => format!("{protocol} dport {port}"),
            Match::Dnat => "ct status dnat".to_owned(),
        }
    }

    /// The strings of nft's own language have no way to escape a quote.
    fn fits_nft(&self) -> bool {
        !matches!(self, Match::Link { name, .. } if name.contains('"'))
    }

    fn nft_json(&self) -> Value {
        let payload = |protocol, field| json!({"payload": {"protocol": protocol, "field": field}});
        let (left, operator, right) = match self {
            Match::Link {
                side,
                name,
                is_prefix,
            } => (
                json!({"meta": {"key": side.pick("iifname", "oifname")}}),
                "==",
                json!(pattern(name, *is_prefix, "*")),
            ),
            Match::Addresses(side, range) => (
                payload(ip_version(range), side.pick("saddr", "daddr")),
                "==",
                json!({"prefix": {"addr": range.addr(), "len": range.prefix_len()}}),
            ),
            Match::Port { protocol, port } => (payload(protocol, "dport"), "==", json!(port)),
            Match::Dnat => (json!({"ct": {"key": "status"}}), "in", json!("dnat")),
        };
        json!({"match": {"left": left, "op": operator, "right": right}})
    }
}

fn is_nft_identifier(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || "_.".contains(c))
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c))
}

/// `table` is the family and the name.
///
/// iptables' own chains get an iptables command, since it cannot list every rule that nft writes.
/// nft joins its arguments and parses them again, so quoting for the shell would not stop a chain
/// named `a; flush ruleset`. Only its JSON input can carry such a name.
pub fn accept(table: &str, chain: &str, rule: &[Match]) -> String {
    let spell = |tool: fn(&Match) -> String| join(rule.iter().map(tool), " ");
    let (family, table) = table.split_once(' ').unwrap_or(("ip", table));
    let is_plain = [family, table, chain].into_iter().all(is_nft_identifier)
        && rule.iter().all(Match::fits_nft);
    match (family, table, chain) {
        ("ip" | "ip6", "filter", "FORWARD" | "INPUT") => {
            format!(
                "{family}tables -I {chain} {} -j ACCEPT",
                spell(Match::iptables)
            )
        }
        _ if is_plain => {
            format!(
                "nft insert rule {family} {table} {chain} {} accept",
                spell(Match::nft)
            )
        }
        _ => {
            let verdict = json!({"accept": null});
            let steps: Vec<_> = rule.iter().map(Match::nft_json).chain([verdict]).collect();
            let rule = json!({"family": family, "table": table, "chain": chain, "expr": steps});
            let input = json!({"nftables": [{"insert": {"rule": rule}}]});
            format!("nft -j {}", quoted(&input.to_string()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_neither_the_shells_nor_nfts_to_interpret() {
        for (table, chain, link, start) in [
            (
                "ip6 filter",
                "INPUT",
                "a",
                "ip6tables -I INPUT -i a+ -j ACCEPT",
            ),
            (
                "ip filter",
                "INPUT",
                "a;b",
                "iptables -I INPUT -i 'a;b+' -j ACCEPT",
            ),
            (
                "inet t",
                "c",
                "a",
                r#"nft insert rule inet t c iifname '"a*"' accept"#,
            ),
            (
                "inet t",
                "c",
                "a'b",
                r#"nft insert rule inet t c iifname '"a'\''b*"' accept"#,
            ),
            ("inet t", "c", "a\"b", "nft -j '{"),
            ("inet t$(id)", "c", "a", "nft -j '{"),
            ("inet 1t", "c", "a", "nft -j '{"),
            ("inet t", "c; flush ruleset", "a", "nft -j '{"),
        ] {
            let rule = [Match::Link {
                side: Side::From,
                name: link.into(),
                is_prefix: true,
            }];
            let command = accept(table, chain, &rule);
            assert!(command.starts_with(start), "{command}");
        }
    }
}
