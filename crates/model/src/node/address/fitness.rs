//! Which of a host's addresses are real and lasting, judged from the host alone.

use crate::net::IpFamily;
use crate::node::host::{HostAddress, HostNetwork, is_cluster_link, is_guest_link};

/// Why an address is not one of a real interface.
fn why_not_real(host: &HostNetwork, own: &HostAddress) -> Option<&'static str> {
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

pub(super) const FLOATING: &str = "floating: an extra address that may move to another host";

/// Why an address cannot stand for the node for long.
pub fn unfit(host: &HostNetwork, own: &HostAddress) -> Option<&'static str> {
    let has_sibling = || {
        host.addresses.iter().any(|other| {
            other.link == own.link
                && other.family() == own.family()
                && !other.is_host_prefix()
                && !other.scoped
                && !other.deprecated
                && !other.secondary
        })
    };
    Some(match own {
        _ if let Some(why) = why_not_real(host, own) => why,
        _ if own.deprecated => "deprecated: it is about to go",
        _ if own.secondary && own.family() == IpFamily::V6 => {
            "temporary: it changes every day or so"
        }
        _ if own.secondary || own.is_host_prefix() && has_sibling() => FLOATING,
        _ => return None,
    })
}

/// The addresses of real interfaces, floating and deprecated ones included.
pub fn reachable_addresses(host: &HostNetwork) -> impl Iterator<Item = &HostAddress> {
    let is_temporary = |own: &HostAddress| own.secondary && own.family() == IpFamily::V6;
    (host.addresses.iter())
        .filter(move |own| why_not_real(host, own).is_none() && !is_temporary(own))
}

/// The MTU for traffic from this address, which may leave by any real link if its own leads
/// nowhere.
pub fn carrying_mtu(host: &HostNetwork, own: &HostAddress) -> u32 {
    let real = reachable_addresses(host).filter(|_| own.is_on_loopback_or_dummy());
    real.map(|other| other.mtu).fold(own.mtu, u32::min)
}
