//! Which of a host's addresses stands for the node.

pub mod kubelet;
mod selector;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::IpAddr;

use selector::Rule;
pub use selector::{BadSelector, Selector};
use serde::{Deserialize, Serialize};

use crate::net::{IpFamily, POD_LINK_PREFIX, TUNNEL_LINK};
use crate::node::host::{HostAddress, HostNetwork, HostRoute, is_cluster_link, is_guest_link};
use crate::text::join;

/// What is known besides the host itself.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub internal_ips: Vec<IpAddr>,
    pub api_server: Vec<IpAddr>,
    /// The addresses of the selector's `can-reach=` host.
    pub reach: Vec<IpAddr>,
}

/// What a node remembers, which the host as it is now cannot show.
#[derive(Clone, Debug, Default)]
pub struct History {
    in_use: Vec<IpAddr>,
    /// An InternalIP that was passed over for being the default route's. Losing that route does not
    /// make it anyone's choice.
    default_internal_ip: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub address: HostAddress,
    pub chosen: bool,
    pub verdict: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub primary: HostAddress,
    /// Of the other family.
    pub secondary: Option<HostAddress>,
    pub reason: String,
    pub candidates: Vec<Candidate>,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}. This host has:\n{}", join(candidates, "\n"))]
pub struct NoUsableAddress {
    cause: String,
    candidates: Vec<Candidate>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.chosen { '*' } else { ' ' };
        write!(
            f,
            "{mark} {:<10} {:<20} {}",
            self.address.link,
            self.address.net.to_string(),
            self.verdict
        )
    }
}

impl History {
    /// Call it before each choice.
    pub fn note(&mut self, host: &HostNetwork, in_use: Vec<IpAddr>, internal_ip: Option<IpAddr>) {
        let defaults = [kubelets_default(host), self.default_internal_ip];
        self.default_internal_ip = internal_ip
            .filter(|address| defaults.contains(&Some(*address)) && !in_use.contains(address));
        self.in_use = in_use;
    }
}

impl Choice {
    pub fn addresses(&self) -> impl Iterator<Item = &HostAddress> + Clone {
        [&self.primary].into_iter().chain(&self.secondary)
    }

    pub fn of(&self, family: IpFamily) -> Option<&HostAddress> {
        self.addresses().find(|own| own.family() == family)
    }

    /// The address whose link carries that family, which without one of its own is the primary.
    pub fn carrier(&self, family: IpFamily) -> &HostAddress {
        self.of(family).unwrap_or(&self.primary)
    }
}

/// Why an address is not one of a real interface.
fn off_the_wire(host: &HostNetwork, own: &HostAddress) -> Option<&'static str> {
    let holds_default = IpFamily::BOTH.iter().any(|family| {
        host.default_route(*family)
            .is_some_and(|route| route.link == own.link)
    });
    Some(match own {
        _ if own.scoped => "valid only on this host or its link",
        _ if own.on_loopback => "on the loopback interface",
        _ if own.down => "its interface is down",
        _ if is_cluster_link(&own.link) && !holds_default => "belongs to a pod network",
        _ if is_guest_link(&own.link) && !holds_default => {
            "on a bridge for containers or virtual machines"
        }
        _ => return None,
    })
}

const FLOATING: &str = "floating: an extra address that may move to another host";

/// Why an address cannot stand for the node for long.
pub fn unfit(host: &HostNetwork, own: &HostAddress) -> Option<&'static str> {
    let has_sibling = || {
        host.addresses.iter().any(|other| {
            other.link == own.link
                && other.family() == own.family()
                && !other.is_lone()
                && !other.scoped
                && !other.deprecated
                && !other.secondary
        })
    };
    Some(match own {
        _ if let Some(why) = off_the_wire(host, own) => why,
        _ if own.deprecated => "deprecated: it is about to go",
        _ if own.secondary && own.family() == IpFamily::V6 => {
            "temporary: it changes every day or so"
        }
        _ if own.secondary || own.is_lone() && has_sibling() => FLOATING,
        _ => return None,
    })
}

/// The addresses of real interfaces, floating and deprecated ones included.
pub fn reachable_addresses(host: &HostNetwork) -> impl Iterator<Item = &HostAddress> {
    let is_temporary = |own: &HostAddress| own.secondary && own.family() == IpFamily::V6;
    (host.addresses.iter())
        .filter(move |own| off_the_wire(host, own).is_none() && !is_temporary(own))
}

/// The MTU for traffic from this address, which may leave by any real link if its own leads
/// nowhere.
pub fn carrying_mtu(host: &HostNetwork, own: &HostAddress) -> u32 {
    let real = reachable_addresses(host).filter(|_| own.is_on_no_wire());
    real.map(|other| other.mtu).fold(own.mtu, u32::min)
}

/// The kubelet falls back on the first address of the default route's interface.
fn kubelets_default(host: &HostNetwork) -> Option<IpAddr> {
    let found = kubelet::choose(host, &kubelet::Flags::default());
    found.ok().map(|(address, _)| address)
}

struct Search<'a> {
    host: &'a HostNetwork,
    evidence: &'a Evidence,
    history: &'a History,
    /// IPv4 first.
    all: Vec<&'a HostAddress>,
}

impl<'a> Search<'a> {
    /// Linux flags no IPv6 address as a subnet's second, and lists the newest first.
    fn unfit(&self, own: &HostAddress) -> Option<&'static str> {
        let in_use = |other: &HostAddress| self.history.in_use.contains(&other.address());
        let is_beside = |other: &&HostAddress| {
            other.link == own.link
                && (other.net.trunc() == own.net.trunc()
                    || own.is_lone() && other.family() == own.family())
        };
        let is_extra = !in_use(own)
            && (!self.evidence.internal_ips.contains(&own.address())
                || self.history.default_internal_ip == Some(own.address()))
            && (self.host.addresses.iter().filter(is_beside))
                .any(|other| in_use(other) && unfit(self.host, other).is_none());
        unfit(self.host, own).or(is_extra.then_some(FLOATING))
    }

    fn fit(&self) -> impl Iterator<Item = &'a HostAddress> {
        self.all
            .iter()
            .copied()
            .filter(|own| self.unfit(own).is_none())
    }

    /// The address that suits packets which take `route` towards `target`.
    fn on_route(&self, route: &HostRoute, target: IpAddr) -> Option<&'a HostAddress> {
        let on_link = || {
            self.fit()
                .filter(|own| own.link == route.link && own.family() == IpFamily::of(target))
        };
        let stated = self.fit().find(|own| Some(own.address()) == route.source);
        stated
            .or_else(|| on_link().find(|own| own.net.contains(&route.gateway.unwrap_or(target))))
            .or_else(|| on_link().next())
    }

    fn towards(&self, targets: &[IpAddr]) -> Option<&'a HostAddress> {
        targets
            .iter()
            .filter(|target| !target.is_loopback())
            .find_map(|target| match self.host.find(*target) {
                Some(own) => self
                    .fit()
                    .filter(|other| other.link == own.link && other.family() == own.family())
                    .min_by_key(|other| *other != own),
                None => self.on_route(self.host.route_to(*target)?, *target),
            })
    }

    fn by_default_route(&self, family: IpFamily) -> Option<&'a HostAddress> {
        let route = self.host.default_route(family)?;
        self.on_route(route, route.destination.addr())
    }

    fn matches(&self, rule: &Rule, own: &HostAddress) -> bool {
        let fit = self.unfit(own).is_none();
        match rule {
            Rule::Within(ranges) => ranges.iter().any(|range| range.contains(&own.address())),
            Rule::Link(name) => own.link == *name,
            Rule::Links(patterns) => {
                patterns.iter().any(|pattern| pattern.is_match(&own.link))
                    && !is_cluster_link(&own.link)
            }
            Rule::OtherLinks(patterns) => {
                fit && !patterns.iter().any(|pattern| pattern.is_match(&own.link))
            }
            Rule::Reaching(_) => self.towards(&self.evidence.reach) == Some(own),
            Rule::InternalIp => self.evidence.internal_ips.contains(&own.address()),
            Rule::FirstFound => fit,
        }
    }

    /// An address that is asked for may be unfit, if no fit one matches.
    fn selected(&self, rule: &Rule, family: IpFamily) -> Option<&'a HostAddress> {
        let matching = self
            .all
            .iter()
            .copied()
            .filter(|own| own.family() == family && !own.scoped && self.matches(rule, own));
        matching.min_by_key(|own| (self.unfit(own).is_some(), own.down))
    }

    fn unasked(&self) -> Result<(&'a HostAddress, &'static str), &'static str> {
        let by_default = |own: &HostAddress| {
            self.by_default_route(own.family()) == Some(own)
                || [
                    kubelets_default(self.host),
                    self.history.default_internal_ip,
                ]
                .contains(&Some(own.address()))
        };
        let chosen = self
            .evidence
            .internal_ips
            .first()
            .and_then(|address| self.fit().find(|own| own.address() == *address));
        if let Some(own) = chosen.filter(|own| !by_default(own)) {
            return Ok((
                own,
                "it is the Node's InternalIP, which someone chose: it is not the default route's",
            ));
        }
        if let Some(own) = self.towards(&self.evidence.api_server) {
            return Ok((own, "it is on the route to the API server"));
        }
        if let Some(own) = IpFamily::BOTH
            .into_iter()
            .find_map(|family| self.by_default_route(family))
        {
            return Ok((own, "it is on the default route"));
        }
        let first = self
            .fit()
            .next()
            .ok_or("no address can stand for this node")?;
        match self
            .fit()
            .filter(|own| own.family() == first.family())
            .count()
        {
            1 => Ok((first, "it is the only real candidate")),
            _ => Err(
                "several addresses could stand for this node, and no route prefers one; name one \
                 with --cluster-network",
            ),
        }
    }

    fn candidates(
        &self,
        chosen: &[&HostAddress],
        reason: &str,
        wanted: Option<&Selector>,
    ) -> Vec<Candidate> {
        let verdict = |own: &HostAddress| match (
            chosen.iter().position(|other| *other == own),
            self.unfit(own),
            wanted,
        ) {
            (Some(0), ..) => format!("chosen: {reason}"),
            (Some(_), ..) => format!("chosen for {}", own.family()),
            (None, Some(why), _) => why.to_owned(),
            (None, None, Some(selector)) if !self.matches(&selector.rule, own) => {
                format!("does not match {selector}")
            }
            (None, None, _) if self.by_default_route(own.family()) == Some(own) => {
                "usable; it is on the default route".to_owned()
            }
            (None, None, _) => "usable".to_owned(),
        };
        self.all
            .iter()
            .map(|own| Candidate {
                address: (*own).clone(),
                chosen: chosen.contains(own),
                verdict: verdict(own),
            })
            .collect()
    }
}

/// Picks the node's addresses. Every candidate comes back with its verdict.
pub fn choose(
    host: &HostNetwork,
    wanted: Option<&Selector>,
    evidence: &Evidence,
) -> Result<Choice, NoUsableAddress> {
    choose_after(&History::default(), host, wanted, evidence)
}

/// As `choose`, for a node that may have chosen before.
pub fn choose_after(
    history: &History,
    host: &HostNetwork,
    wanted: Option<&Selector>,
    evidence: &Evidence,
) -> Result<Choice, NoUsableAddress> {
    let ours = |own: &HostAddress| own.link == TUNNEL_LINK || own.link.starts_with(POD_LINK_PREFIX);
    let mut all: Vec<_> = host
        .addresses
        .iter()
        .filter(|own| !ours(own) && (!own.scoped || own.family() == IpFamily::V4))
        .collect();
    all.sort_by_key(|own| own.family());
    let search = Search {
        host,
        evidence,
        history,
        all,
    };
    let found = match wanted {
        Some(selector) => (IpFamily::BOTH
            .into_iter()
            .find_map(|family| search.selected(&selector.rule, family)))
        .map(|own| (own, format!("it matches {selector}")))
        .ok_or_else(|| format!("no address matches {selector}")),
        None => search
            .unasked()
            .map(|(own, reason)| (own, reason.to_owned()))
            .map_err(str::to_owned),
    };
    let (primary, reason) = found.map_err(|cause| NoUsableAddress {
        cause,
        candidates: search.candidates(&[], "", wanted),
    })?;
    let other = IpFamily::BOTH
        .into_iter()
        .find(|family| *family != primary.family())
        .unwrap_or(IpFamily::V6);
    let named =
        wanted.filter(|selector| matches!(selector.rule, Rule::Within(_) | Rule::InternalIp));
    let beside = search
        .fit()
        .filter(|own| own.family() == other && own.link == primary.link);
    let secondary = named
        .and_then(|selector| search.selected(&selector.rule, other))
        .or(beside.min_by_key(|own| !evidence.internal_ips.contains(&own.address())));
    let chosen: Vec<_> = [primary].into_iter().chain(secondary).collect();
    Ok(Choice {
        candidates: search.candidates(&chosen, &reason, wanted),
        primary: primary.clone(),
        secondary: secondary.cloned(),
        reason,
    })
}
