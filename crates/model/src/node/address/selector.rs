//! The values of `--cluster-network` and `--public-network`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use regex_lite::Regex;

#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    pub(super) rule: Rule,
}

#[derive(Clone, Debug)]
pub(super) enum Rule {
    Within(Vec<IpNet>),
    Link(String),
    Links(Vec<Regex>),
    OtherLinks(Vec<Regex>),
    /// An address, or a name that the caller resolves.
    Reaching(String),
    InternalIp,
    FirstFound,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0}; give a CIDR, an address, an interface name, cidr=, interface=, skip-interface=, \
     can-reach=, kubernetes-internal-ip or first-found"
)]
pub struct BadSelector(String);

fn ranges(list: &str) -> Result<Rule, BadSelector> {
    let range = |text: &str| {
        text.parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| BadSelector(format!("{text:?} is not a CIDR or an address")))
    };
    list.split(',')
        .map(|text| range(text.trim()))
        .collect::<Result<_, _>>()
        .map(Rule::Within)
}

/// As in Calico, a pattern may match anywhere in the name.
fn patterns(list: &str) -> Result<Vec<Regex>, BadSelector> {
    list.split(',')
        .map(|text| {
            Regex::new(text.trim())
                .map_err(|error| BadSelector(format!("{text:?} is not a pattern: {error}")))
        })
        .collect()
}

impl FromStr for Selector {
    type Err = BadSelector;

    fn from_str(text: &str) -> Result<Self, BadSelector> {
        let text = text.trim();
        let numeric = text.contains(['/', ':'])
            || text.chars().all(|c| c.is_ascii_digit() || ".,".contains(c));
        let rule = match text.split_once('=') {
            Some((_, "")) => return Err(BadSelector(format!("{text:?} has no value"))),
            Some(("cidr", list)) => ranges(list)?,
            Some(("interface", list)) => Rule::Links(patterns(list)?),
            Some(("skip-interface", list)) => Rule::OtherLinks(patterns(list)?),
            Some(("can-reach", target)) => Rule::Reaching(target.to_owned()),
            Some((method, _)) => return Err(BadSelector(format!("{method:?} is not a method"))),
            None if text == "kubernetes-internal-ip" => Rule::InternalIp,
            None if text == "first-found" => Rule::FirstFound,
            None if numeric => ranges(text)?,
            None => Rule::Link(text.to_owned()),
        };
        Ok(Selector {
            text: text.to_owned(),
            rule,
        })
    }
}

impl Selector {
    /// Whether it names a link, and so all its addresses, rather than one network.
    pub fn names_links(&self) -> bool {
        matches!(self.rule, Rule::Link(_) | Rule::Links(_))
    }

    /// The host whose addresses `Evidence::reach` must hold.
    pub fn host_to_reach(&self) -> Option<&str> {
        match &self.rule {
            Rule::Reaching(host) => Some(host),
            _ => None,
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
