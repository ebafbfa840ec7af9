//! The one VXLAN device.

use ipnet::IpNet;
use marline_model::net::{TUNNEL_LINK, TUNNEL_PORT};
use marline_netlink::route::{Routing, Vxlan};
use marline_netlink::{Error, sysctl};

use super::entries::{Links, tunnel_mac};
use marline_model::net::TUNNEL_ID;
use marline_model::node::Network;

/// Makes the device what it should be, or removes it. Returns whether anything was amiss.
pub fn ensure(
    routing: &mut Routing,
    network: &Network,
    needed: bool,
    links: &mut Links,
) -> Result<bool, Error> {
    let own = network
        .tunnel_end
        .filter(|_| needed)
        .and_then(|end| network.address_like(end));
    let wanted = own.and_then(|own| {
        Some(Vxlan {
            id: TUNNEL_ID,
            port: TUNNEL_PORT,
            local: own.address(),
            parent: *links.get(&own.link)?,
        })
    });
    let mut found = routing.link_if_present(TUNNEL_LINK)?;
    links.remove(TUNNEL_LINK);
    if found
        .take_if(|link| wanted.is_none() || link.vxlan != wanted)
        .is_some()
    {
        routing.delete_link(TUNNEL_LINK)?;
    }
    let Some(wanted) = wanted else {
        return Ok(false);
    };
    let mac = tunnel_mac(&network.node);
    let amiss = found
        .as_ref()
        .is_none_or(|link| link.mac != Some(mac) || link.mtu != network.pod_mtu || !link.up);
    let link = match found {
        Some(link) => link,
        None => routing.add_vxlan(TUNNEL_LINK, mac, wanted)?,
    };
    if amiss {
        routing.set_mac(&link, mac)?;
        routing.set_mtu(&link, network.pod_mtu)?;
        let _ = sysctl::ensure(&format!("net/ipv6/conf/{TUNNEL_LINK}/accept_ra"), "0");
        routing.bring_up(&link)?;
    }
    if !network.tunnel_checksum_offload {
        link.disable_checksum_offload()?;
    }
    // Masquerade takes its address from the outgoing device, and peers know the node by these.
    let mut missing: Vec<IpNet> = network
        .addresses
        .iter()
        .map(|own| own.address().into())
        .collect();
    for found in routing
        .addresses()?
        .into_iter()
        .filter(|found| found.link == link.index && found.global)
    {
        if missing
            .extract_if(.., |wanted| *wanted == found.net)
            .count()
            == 0
        {
            routing.delete_address(link.index, found.net)?;
        }
    }
    missing
        .into_iter()
        .try_for_each(|address| routing.add_address(link.index, address))?;
    links.insert(TUNNEL_LINK.to_owned(), link.index);
    Ok(amiss)
}
