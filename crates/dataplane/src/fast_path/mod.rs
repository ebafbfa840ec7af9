//! Takes busy TCP connections between pods past the node's routing and netfilter.
//!
//! It is a cache of what the kernel does by the ordinary way, so nothing depends on it: a link
//! without the programs is only slower.

mod cache;
mod keeper;
mod programs;

use std::collections::HashSet;

use ipnet::IpNet;
use keeper::Keeper;
use marline_model::net::TUNNEL_LINK;
use marline_model::policy::{Direction, Update};
use marline_netlink::bpf::{self, Program};
use marline_netlink::route::{Link, Routing};
use marline_netlink::{Error, sysctl};

use marline_model::node::Network;

/// Connection tracking sees only a sample of such a connection, and loses count of its bytes. It
/// would take the later samples for invalid, and after 2 GiB a reset too.
const SETTINGS: [&str; 2] = [
    "net/netfilter/nf_conntrack_tcp_be_liberal",
    "net/netfilter/nf_conntrack_tcp_ignore_invalid_rst",
];

const TRACKING_RESUMES: &str = "net/netfilter/nf_conntrack_tcp_loose";

/// A priority that no qdisc is likely to know, for packets whose way says nothing about their
/// flow's.
pub const NO_EXAMPLE: u32 = 0x6d6c_0000;

#[derive(Clone, Default)]
struct Plan {
    /// With none, no link has the programs.
    pools: Vec<IpNet>,
    cluster_links: Vec<String>,
    pods: HashSet<String>,
    /// Their policies need connections that are tracked in full: the kernel would forget a sampled
    /// one after five idle minutes, and then judge the answer as a new connection.
    isolated: HashSet<String>,
}

impl Plan {
    /// `is_filtered` says that it has an ingress qdisc, as the `bandwidth` plugin adds. The
    /// programs come before that, and would take packets past it.
    fn wants(&self, link: &Link, is_filtered: bool) -> bool {
        let name = &link.name;
        let carries_pods = name == TUNNEL_LINK
            || self.cluster_links.contains(name)
            || self.pods.contains(name) && !self.isolated.contains(name);
        let is_ethernet = link.mac.is_some() && !link.loopback;
        carries_pods && is_ethernet && !is_filtered && !self.pools.is_empty()
    }
}

#[derive(Default)]
pub struct FastPath {
    plan: Plan,
    changed: bool,
    wanted: bool,
    keeper: Option<Keeper>,
}

impl FastPath {
    /// If it is not wanted, or cannot work, what an earlier agent left is removed.
    pub fn start(&mut self, wanted: bool, report: impl Fn(usize) + Send + 'static) {
        match bpf::check().map(|()| Keeper::start(Box::new(report))) {
            Ok(Ok(keeper)) => self.keeper = Some(keeper),
            Ok(Err(error)) => tracing::warn!("no fast path: {error}"),
            // This is normal in a lab, and must not read as a failure.
            Err(error) if wanted => tracing::info!(
                "no fast path, which needs Linux 6.6 and root outside any user namespace: {}",
                error.errno
            ),
            Err(_) => {}
        }
        self.wanted = wanted
            && self.keeper.is_some()
            && prepare_tracking()
                .inspect_err(|error| tracing::warn!("no fast path: {error}"))
                .is_ok();
        self.changed = true;
    }

    pub fn configure(&mut self, network: &Network) {
        self.plan.pools = network.pools.iter().map(|(range, _)| *range).collect();
        self.plan.cluster_links = (network.addresses.iter())
            .map(|own| own.link.clone())
            .collect();
        self.changed = true;
    }

    pub fn set_pod(&mut self, link: &str, present: bool) {
        self.changed |= mark(&mut self.plan.pods, link, present);
    }

    pub fn update_policy(&mut self, update: &Update) {
        for (link, guard) in &update.pods {
            let isolates = |direction| guard.as_ref().and_then(|it| it.rules(direction));
            let is_isolated = Direction::BOTH.into_iter().any(|it| isolates(it).is_some());
            self.changed |= mark(&mut self.plan.isolated, link, is_isolated);
        }
    }

    /// The links follow in the background.
    pub fn apply(&mut self) {
        if let Some(keeper) = self.keeper.as_ref().filter(|_| self.changed) {
            keeper.send(if self.wanted {
                self.plan.clone()
            } else {
                Plan::default()
            });
        }
        self.changed = false;
    }
}

fn prepare_tracking() -> Result<(), String> {
    if sysctl::get(TRACKING_RESUMES).as_deref() == Some("0") {
        return Err(format!(
            "with {TRACKING_RESUMES} at 0, a connection that the kernel has forgotten would be \
             invalid"
        ));
    }
    let mut each = SETTINGS.into_iter();
    each.try_for_each(|name| sysctl::ensure(name, "1").map(drop))
        .map_err(|error| error.to_string())
}

/// Returns whether that changed the set.
fn mark(links: &mut HashSet<String>, link: &str, present: bool) -> bool {
    if present {
        links.insert(link.to_owned())
    } else {
        links.remove(link)
    }
}

/// Returns whether the link had either program.
fn detach(link: &Link) -> Result<bool, Error> {
    let mut found = false;
    for (name, side) in programs::NAMES {
        found |= Program::detach(name, link.index, side)?;
    }
    Ok(found)
}

/// Returns the links that had the programs.
pub fn remove(routing: &mut Routing) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    if bpf::check().is_ok() {
        for link in routing.links()? {
            names.extend(detach(&link)?.then_some(link.name));
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_go_on_ethernet_links_that_carry_pods_and_have_no_other_filter() {
        let plan = Plan {
            pools: vec!["10.244.0.0/16".parse().unwrap()],
            cluster_links: ["eth0", "wg0", "lo"].map(String::from).into(),
            pods: ["mln1", "mln2"].map(String::from).into(),
            isolated: ["mln2".to_owned()].into(),
        };
        for (name, is_filtered, expected) in [
            ("eth0", false, true),
            ("eth0", true, false),
            ("eth1", false, false),
            ("wg0", false, false),
            ("lo", false, false),
            (TUNNEL_LINK, false, true),
            ("mln1", false, true),
            ("mln1", true, false),
            ("mln2", false, false),
            ("mln3", false, false),
        ] {
            let link = Link {
                index: 1,
                name: name.to_owned(),
                kind: None,
                mac: (name != "wg0").then_some([2; 6]),
                mtu: 1500,
                up: true,
                loopback: name == "lo",
                vxlan: None,
            };
            assert_eq!(plan.wants(&link, is_filtered), expected, "{name}");
            assert!(!Plan::default().wants(&link, is_filtered), "{name}");
        }
    }
}
