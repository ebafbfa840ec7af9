//! The kernel's switches for IP forwarding.

use marline_model::net::IpFamily;
use marline_model::node::Network;
use marline_netlink::sysctl;

use super::entries::Links;

pub fn sysctl_name(family: IpFamily) -> &'static str {
    match family {
        IpFamily::V4 => "net/ipv4/ip_forward",
        IpFamily::V6 => "net/ipv6/conf/all/forwarding",
    }
}

/// Turns forwarding on for the families that have a pool. Returns whether it was off for any.
pub fn ensure(network: &Network, links: &Links) -> Result<bool, sysctl::Error> {
    let mut written = false;
    for family in IpFamily::BOTH {
        let name = sysctl_name(family);
        if !network
            .pools
            .iter()
            .any(|(range, _)| family.holds(range.addr()))
        {
            continue;
        }
        if family == IpFamily::V6 && sysctl::get(name).as_deref() != Some("1") {
            keep_accepting_router_advertisements(links)?;
        }
        written |= sysctl::ensure(name, "1")?;
    }
    Ok(written)
}

/// A host that forwards ignores router advertisements unless `accept_ra` is 2, and would lose the
/// default route that it has from them.
fn keep_accepting_router_advertisements(links: &Links) -> Result<(), sysctl::Error> {
    for link in links.keys() {
        let name = format!("net/ipv6/conf/{link}/accept_ra");
        if sysctl::get(&name).as_deref() == Some("1") {
            sysctl::ensure(&name, "2")?;
        }
    }
    Ok(())
}
