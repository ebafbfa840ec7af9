//! Tracked connections that lead to where nothing should go any more. An established TCP
//! connection stays with its endpoint until one of its ends closes it.

use std::collections::HashSet;
use std::net::IpAddr;

use marline_model::net::{IpFamily, Protocol};
use marline_model::services::Frontend;
use marline_netlink::conntrack::{Conntrack, Filter, Flow};
use marline_netlink::nftables::{Nftables, TableId};
use marline_netlink::{Error, sysctl};

use super::{Changed, Recent};
use crate::hooks::{SERVICES_TABLE, kernel_family, key_of};
use crate::services::CONTACTED;

fn is_stale(recent: &Recent, flow: &Flow) -> bool {
    let Some(protocol) = Protocol::from_number(flow.protocol)
        .filter(|protocol| *protocol == Protocol::Udp || !flow.seen_reply)
    else {
        return false;
    };
    let frontend = Frontend {
        address: flow.destination.ip(),
        protocol,
        port: flow.destination.port(),
    };
    recent
        .get(&frontend)
        .is_some_and(|changed| match &changed.now {
            Some(dispatch) => !dispatch.leads_to(flow.backend),
            None => flow.backend != flow.destination,
        })
}

fn of_kind(recent: &Recent, family: IpFamily, udp: bool) -> impl Iterator<Item = &Changed> {
    let all = recent.iter().filter(move |(frontend, _)| {
        family.holds(frontend.address) && udp == (frontend.protocol == Protocol::Udp)
    });
    all.map(|(_, changed)| changed)
}

pub fn sweep_udp(conntrack: &mut Conntrack, recent: &Recent) -> Result<(), Error> {
    let only = Filter::Protocol(Protocol::Udp.number());
    IpFamily::BOTH
        .into_iter()
        .filter(|family| of_kind(recent, *family, true).next().is_some())
        .try_for_each(|family| delete(conntrack, family, only, |flow| is_stale(recent, flow)))
}

/// One walk costs as much as fifty changes, and a node talks to few of a cluster's endpoints. So
/// it is left out when no connection has lately been opened to any that went.
pub fn sweep_unanswered(
    conntrack: &mut Conntrack,
    nftables: &mut Nftables,
    recent: &Recent,
) -> Result<(), Error> {
    for family in IpFamily::BOTH {
        let table = TableId::new(kernel_family(family), SERVICES_TABLE);
        let mut was_contacted = |address: &IpAddr| {
            let found = nftables.contains(&table, &CONTACTED.name, &key_of(*address));
            found.unwrap_or(true)
        };
        if of_kind(recent, family, false)
            .any(|changed| changed.is_new || changed.departed.iter().any(&mut was_contacted))
        {
            delete(conntrack, family, Filter::Unreplied, |flow| {
                is_stale(recent, flow)
            })?;
        }
    }
    Ok(())
}

/// Deletes every connection from or to these addresses.
pub fn forget(conntrack: &mut Conntrack, addresses: &HashSet<IpAddr>) -> Result<(), Error> {
    let concerns = |flow: &Flow| {
        addresses.contains(&flow.client.ip()) || addresses.contains(&flow.backend.ip())
    };
    IpFamily::BOTH
        .into_iter()
        .filter(|family| addresses.iter().any(|address| family.holds(*address)))
        .try_for_each(|family| delete(conntrack, family, Filter::All, concerns))
}

fn delete(
    conntrack: &mut Conntrack,
    family: IpFamily,
    only: Filter,
    doomed: impl Fn(&Flow) -> bool,
) -> Result<(), Error> {
    if sysctl::get("net/netfilter/nf_conntrack_count").as_deref() == Some("0") {
        return Ok(());
    }
    let flows = conntrack.flows(kernel_family(family), only, doomed)?;
    flows.iter().try_for_each(|flow| conntrack.delete(flow))
}
