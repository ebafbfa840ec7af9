//! Other software's packet filters, and what they would do with the first packet of a connection.
//!
//! Accepting in marline's tables cannot undo a drop in another, so a drop is reported, with the
//! rules that would mend it. A test that cannot be judged is followed both ways.

mod advice;
mod packet;
mod read;

use std::collections::{BTreeMap, HashMap};

pub use packet::{Packet, Part};
pub use read::read;
use serde::{Deserialize, Serialize};

use marline_model::finding::Finding;
use marline_model::net::IpFamily;
use marline_model::services::PodSources;

/// One table, for one family.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Firewall {
    pub table: String,
    pub family: IpFamily,
    pub gates: Vec<BaseChain>,
    pub chains: BTreeMap<String, Vec<Rule>>,
}

/// A chain that packets enter by themselves.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BaseChain {
    pub chain: String,
    /// Otherwise it sees the packets for the host itself.
    pub forwards: bool,
    pub drops_by_default: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    /// `None` is a test that could not be read.
    pub tests: Vec<Option<Test>>,
    pub action: Action,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Test {
    pub part: Part,
    pub mask: Vec<u8>,
    /// Ends that are shorter than the part test only its start.
    pub ranges: Vec<(Vec<u8>, Vec<u8>)>,
    pub inverted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// The ways in which a chain may end, as bits.
type Ends = u8;
const ACCEPTED: Ends = 1;
const DROPPED: Ends = 2;
const RETURNED: Ends = 4;
/// The kernel's own limit on jumps is 16.
const MAX_DEPTH: usize = 64;

impl Test {
    fn holds(&self, packet: &Packet) -> Option<bool> {
        let mut bytes = packet.bytes(self.part)?;
        bytes
            .iter_mut()
            .zip(&self.mask)
            .for_each(|(byte, mask)| *byte &= mask);
        let mut inside = false;
        for (first, last) in &self.ranges {
            inside |= (&first[..]..=&last[..]).contains(&bytes.get(..first.len())?);
        }
        Some(inside != self.inverted)
    }
}

struct Walk<'a> {
    chains: &'a BTreeMap<String, Vec<Rule>>,
    packet: &'a Packet,
    known: HashMap<&'a str, Ends>,
}

impl<'a> Walk<'a> {
    fn ends(&mut self, chain: &'a str, depth: usize) -> Ends {
        if let Some(ends) = self.known.get(chain) {
            return *ends;
        }
        let Some(rules) = self.chains.get(chain).filter(|_| depth < MAX_DEPTH) else {
            return ACCEPTED | DROPPED;
        };
        let (mut ends, mut reaches_end) = (0, true);
        for rule in rules {
            let outcomes = || {
                rule.tests
                    .iter()
                    .map(|test| test.as_ref()?.holds(self.packet))
            };
            if outcomes().any(|holds| holds == Some(false)) {
                continue;
            }
            let certain = outcomes().all(|holds| holds.is_some());
            let (found, goes_on) = match &rule.action {
                Action::Accept => (ACCEPTED, false),
                Action::Drop => (DROPPED, false),
                Action::Return => (RETURNED, false),
                Action::Goto(next) => (self.ends(next, depth + 1), false),
                Action::Jump(next) => {
                    let found = self.ends(next, depth + 1);
                    (found & !RETURNED, found & RETURNED != 0)
                }
            };
            ends |= found;
            if certain && !goes_on {
                reaches_end = false;
                break;
            }
        }
        ends |= if reaches_end { RETURNED } else { 0 };
        self.known.insert(chain, ends);
        ends
    }
}

/// An error for each chain that drops the packet, and a note for each that may. `pods` is how the
/// fix tells pods' traffic from the rest.
pub fn judge(firewalls: &[Firewall], packet: &Packet, pods: &PodSources) -> Vec<Finding> {
    let mut findings = Vec::new();
    for firewall in firewalls
        .iter()
        .filter(|firewall| firewall.family.holds(packet.destination))
    {
        let mut walk = Walk {
            chains: &firewall.chains,
            packet,
            known: HashMap::new(),
        };
        for gate in firewall
            .gates
            .iter()
            .filter(|gate| gate.forwards == packet.forwarded)
        {
            let ends = walk.ends(&gate.chain, 0);
            let by_default = match (ends & RETURNED, gate.drops_by_default) {
                (0, _) => 0,
                (_, true) => DROPPED,
                (_, false) => ACCEPTED,
            };
            match ends & !RETURNED | by_default {
                ACCEPTED => {}
                DROPPED => findings.push(advice::dropped(firewall, gate, packet, pods)),
                _ => findings.push(advice::undecided(firewall, gate)),
            }
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rule is a letter for its test (true, false, unreadable) and one for its action (accept,
    /// drop, return, or jump or go to the second chain).
    fn chain(text: &str) -> Vec<Rule> {
        let rule = |word: &str| {
            let port = |inverted| Test {
                part: Part::Port,
                mask: Vec::new(),
                ranges: vec![(vec![0, 50], vec![0, 60])],
                inverted,
            };
            Rule {
                tests: vec![(!word.starts_with('u')).then(|| port(word.starts_with('f')))],
                action: match &word[1..] {
                    "a" => Action::Accept,
                    "d" => Action::Drop,
                    "r" => Action::Return,
                    "j" => Action::Jump("second".into()),
                    _ => Action::Goto("second".into()),
                },
            }
        };
        text.split_whitespace().map(rule).collect()
    }

    #[test]
    fn a_drop_is_an_error_only_when_every_way_ends_in_one() {
        let (dropped, undecided) = (Some("foreign-firewall-drop"), Some("not-inspected"));
        let packet = Packet::question("mln1", [10, 0, 0, 1].into(), [10, 96, 0, 10].into());
        for (first, second, drops_by_default, expected) in [
            ("", "", false, None),
            ("", "", true, dropped),
            ("fa", "", true, dropped),
            ("ta td", "", true, None),
            ("ua", "", true, undecided),
            ("ua", "", false, None),
            ("ud", "", true, dropped),
            ("tj ta", "ur ud", true, undecided),
            ("tj td", "ur ud", false, dropped),
            ("tj td", "ta", false, None),
            ("tg td", "", false, None),
            ("tj", "tj", false, undecided),
        ] {
            let firewall = Firewall {
                table: "ip filter".into(),
                family: IpFamily::V4,
                gates: vec![BaseChain {
                    chain: "first".into(),
                    forwards: false,
                    drops_by_default,
                }],
                chains: [
                    ("first".into(), chain(first)),
                    ("second".into(), chain(second)),
                ]
                .into(),
            };
            let findings = judge(&[firewall], &packet, &PodSources::Unknown);
            assert_eq!(
                findings.first().map(|finding| finding.code.as_str()),
                expected,
                "{first} / {second}"
            );
        }
    }
}
