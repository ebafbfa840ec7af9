//! Which changes would cut pods off. The others need no more than the new flag.

use ipnet::IpNet;

use super::evidence::Evidence;
use super::record::Setting;
use crate::config::{DnsConfig, PodsConfig};
use crate::net::{Encapsulation, IpFamily};
use crate::routing::{Path, Site, path};

pub(super) struct Change<'a> {
    pub before: &'a PodsConfig,
    pub after: &'a PodsConfig,
    pub evidence: &'a Evidence,
}

impl Change<'_> {
    /// What the change would do, if it does harm.
    pub fn harm(&self, setting: Setting) -> Option<&'static str> {
        let (before, after, evidence) = (self.before, self.after, self.evidence);
        let has_pods = !evidence.host.pod_addresses.is_empty();
        if !has_pods && evidence.peers.is_empty() {
            return None;
        }
        let dns = before.dns.as_ref().zip(after.dns.as_ref());
        let (is_harmful, harm) = match setting {
            Setting::Ipam => (
                before.node_cidr != after.node_cidr,
                "nodes that differ in it have no routes to each other's pods",
            ),
            Setting::PodCidr if after.node_cidr => (
                !covers(&after.pod_ranges, &before.pod_ranges),
                "traffic between pods would be masqueraded",
            ),
            Setting::PodCidr => (
                self.names_no_pool(),
                "pods get their addresses from the AddressPools, and none has that range",
            ),
            Setting::ServiceCidr => (
                !covers(&after.service_ranges, &before.service_ranges),
                "Services and DNS keep their addresses in the old range",
            ),
            Setting::Encapsulation => (
                after.encapsulation == Encapsulation::None && self.has_peer_off_link(),
                "only the tunnel is known to reach the nodes on other links",
            ),
            Setting::Dns => (
                has_pods
                    && before.dns.is_some()
                    && after.dns.is_none()
                    && !evidence.has_dns_fallback,
                "no Service has the address at which running pods look names up",
            ),
            Setting::DnsAddress => (
                dns.is_some_and(|(before, after)| moves_dns(before, after)),
                "running pods look names up at the old address",
            ),
            Setting::ClusterDomain => (
                dns.is_some_and(|(before, after)| before.domain != after.domain),
                "running pods look names up under the old domain",
            ),
            _ => return None,
        };
        is_harmful.then_some(harm)
    }

    /// A range of a family that has no pool yet is the way to dual stack.
    fn names_no_pool(&self) -> bool {
        let pools = &self.evidence.pools;
        self.after.pod_ranges.iter().any(|range| {
            let family = IpFamily::of(range.addr());
            pools.iter().any(|pool| family.holds(pool.addr()))
                && !pools.contains(range)
                && !self.before.pod_ranges.contains(range)
        })
    }

    fn has_peer_off_link(&self) -> bool {
        let Some(own) = self.evidence.own_published() else {
            return false;
        };
        let site = |addresses, encapsulation| Site {
            addresses,
            encapsulation,
        };
        self.evidence.peers.iter().any(|peer| {
            let theirs = site(&peer.published, peer.encapsulation);
            let way = |mode, family| path(site(&own.published, mode), theirs, family);
            let ranges = self.evidence.pools.iter().chain(&own.pod_cidrs);
            ranges
                .map(|range| IpFamily::of(range.addr()))
                .any(|family| {
                    matches!(way(own.encapsulation, family), Path::Tunnel { .. })
                        && way(Encapsulation::None, family) == Path::Underlay
                })
        })
    }
}

/// To name an address where none was named is the cure for kubelets that use another one.
fn moves_dns(before: &DnsConfig, after: &DnsConfig) -> bool {
    before.address.is_some() && before.address != after.address
}

fn covers(new: &[IpNet], old: &[IpNet]) -> bool {
    old.iter()
        .all(|old| new.iter().any(|new| new.contains(old)))
}
