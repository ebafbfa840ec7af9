//! Sorts what other software changes in the kernel into what it means for us.

use marline_model::net::{POD_LINK_PREFIX, ROUTE_OWNER};
use marline_model::node::host::is_cluster_link;
use marline_netlink::route::{Change, MAIN_TABLE};

use crate::Dataplane;
use crate::hooks::TABLES;
use crate::services::AFFINITY;

#[derive(Debug, Default)]
pub struct Observed {
    /// Its addresses or routes may differ.
    pub host: bool,
    /// Another firewall's rules may differ.
    pub firewall: bool,
    pub removed_pod_links: Vec<String>,
    /// Notices were lost, so any pod link may be gone.
    pub overrun: bool,
}

impl Dataplane {
    /// Whatever of ours was touched is written again by the next `apply`.
    pub fn observe(&mut self) -> Observed {
        let (mut seen, mut touched) = (Observed::default(), Vec::new());
        let rules = self.rule_monitor.drain(|change| {
            if !TABLES.contains(&change.table.name.as_str()) {
                seen.firewall |= change.elements_of.is_none();
            } else if change.elements_of.as_deref() != Some(&AFFINITY.name)
                && !touched.contains(&change.table)
            {
                touched.push(change.table);
            }
        });
        seen.firewall |= rules.is_err();
        let mut doubted = false;
        for table in self
            .tables
            .each()
            .filter(|table| rules.is_err() || touched.contains(&table.id))
        {
            table.doubt();
            doubted = true;
        }
        self.rules_disturbed |= doubted;

        let mut disturbed = false;
        let routes = self.route_monitor.drain(|change| match change {
            Change::Link { link, removed: true } if link.name.starts_with(POD_LINK_PREFIX) => seen.removed_pod_links.push(link.name),
            Change::Link { link, .. } if link.name.starts_with(POD_LINK_PREFIX) => self.routes.renew_pod(&link.name),
            Change::Link { link, .. } if self.routes.is_tunnel(link.index) => disturbed = true,
            Change::Link { link, .. } => seen.host |= !is_cluster_link(&link.name) && !link.name.starts_with("veth"),
            Change::Address(address) => seen.host |= address.global,
            Change::Route { route, .. } if route.protocol == ROUTE_OWNER => disturbed = true,
            Change::Route { route, .. } => {
                let on_link_only = matches!(route.destination.addr(), std::net::IpAddr::V6(net) if net.is_unicast_link_local() || net.is_multicast());
                seen.host |= route.table == MAIN_TABLE && !on_link_only;
            }
            Change::Neighbour { link, address, entry, removed } => disturbed |= self.routes.is_tunnel(link) && !self.routes.is_as_planned(address, entry, removed),
            Change::RuleRemoved | Change::Netconf => disturbed = true,
        });
        seen.overrun = routes.is_err();
        seen.host |= seen.overrun;
        if disturbed {
            self.doubt_routes();
        }
        seen
    }

    pub fn doubt_routes(&mut self) {
        self.routes.doubt();
        self.routes_disturbed = true;
    }
}
