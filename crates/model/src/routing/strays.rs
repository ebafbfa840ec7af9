//! Keeps packets for a pod address that no node has from following the default route.
//!
//! A blackhole route for the pool would do that too. But it would also swallow the replies to an
//! outside client whose address is like a pod's, which is common with 192.168.0.0/16.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::ipam::pool::Pool;
use crate::net::overlap;
use crate::node::NodePlan;
use crate::node::host::{HostNetwork, HostRoute};
use crate::node::ranges::DEFAULT_POD_RANGE;

/// A route of the host's that covers a whole pool without being meant for it.
#[derive(Clone, Debug, PartialEq)]
pub struct StrayRoute {
    pub pool: IpNet,
    pub link: String,
    pub gateway: Option<IpAddr>,
    /// The parts of the pool that have routes of their own with the same next hop.
    pub intended: Vec<IpNet>,
    /// No one chose the default range, and many sites use it too. So there the node's own programs
    /// keep their way to the site's file servers, registries and clocks.
    pub spares_node: bool,
}

impl StrayRoute {
    /// Whether a packet for `address` that takes `route` is dropped.
    pub fn catches(&self, route: &HostRoute, address: IpAddr) -> bool {
        self.pool.contains(&address)
            && (&self.link, self.gateway) == (&route.link, route.gateway)
            && !self.intended.iter().any(|range| range.contains(&address))
    }
}

pub(super) fn stray_routes(node: &NodePlan, host: &HostNetwork, pool: &Pool) -> Vec<StrayRoute> {
    // In each of these cases, hosts outside the cluster may have addresses of the pool.
    if pool.disabled || pool.is_guessed || node.is_reserved(pool.cidr) {
        return Vec::new();
    }
    let routes = host.routes.iter();
    let (inside, covering): (Vec<_>, Vec<_>) = routes
        .filter(|route| overlap(route.destination, pool.cidr))
        .partition(|route| pool.cidr.contains(&route.destination));
    let mut found = Vec::new();
    for HostRoute { link, gateway, .. } in covering {
        let alike = inside
            .iter()
            .filter(|it| it.link == *link && it.gateway == *gateway);
        let stray = StrayRoute {
            pool: pool.cidr,
            spares_node: pool.cidr == DEFAULT_POD_RANGE,
            link: link.clone(),
            gateway: *gateway,
            intended: IpNet::aggregate(&alike.map(|it| it.destination).collect()),
        };
        if !found.contains(&stray) {
            found.push(stray);
        }
    }
    found
}
