//! The ranges from which pods get their addresses.

use std::net::IpAddr;

use marline_model::finding::Code;

use crate::diagnosis::explanation::Explanation;
use crate::evidence::{IpamProvider, Snapshot};

/// If the address is in a pod range, notes that range and returns who assigns its addresses.
pub fn note_range(
    snapshot: &Snapshot,
    out: &mut Explanation,
    address: IpAddr,
) -> Option<IpamProvider> {
    note_pool(snapshot, out, address).or_else(|| note_pod_cidr(snapshot, out, address))
}

fn note_pool(snapshot: &Snapshot, out: &mut Explanation, address: IpAddr) -> Option<IpamProvider> {
    let pool = snapshot
        .pools
        .iter()
        .find(|pool| pool.cidr.contains(&address))?;
    let (range, name, provider) = (pool.cidr, &pool.name, snapshot.ipam_provider);
    out.range = Some(range);
    out.fact(
        "range",
        format!("{range}, the pod range: {provider}'s pool {name}"),
    );
    let blocks = snapshot.blocks.around(address.into());
    for block in blocks.filter(|block| block.is_routed()) {
        let tenure = if block.loan.is_some() {
            "lent to"
        } else {
            "held by"
        };
        out.fact(
            "block",
            format!("{}, {tenure} node {}", block.cidr, block.node),
        );
    }
    Some(provider)
}

fn note_pod_cidr(
    snapshot: &Snapshot,
    out: &mut Explanation,
    address: IpAddr,
) -> Option<IpamProvider> {
    let (name, range) = snapshot.nodes.iter().find_map(|(name, node)| {
        let range = node.pod_cidrs.iter().find(|cidr| cidr.contains(&address))?;
        Some((name, *range))
    })?;
    out.range = Some(range);
    let text = format!("{range}, the podCIDR that the controller manager gave node {name}");
    out.fact("range", text);
    if snapshot.runs_marline(name) {
        Some(IpamProvider::Marline)
    } else {
        Some(IpamProvider::OtherPlugin)
    }
}

pub fn check_pools(snapshot: &Snapshot, out: &mut Explanation) {
    for pool in &snapshot.pools {
        let blocks = snapshot.blocks.within(pool.cidr);
        let claimed = blocks.filter(|block| block.loan.is_none()).count();
        if claimed as u128 >= pool.block_count() {
            let message = format!(
                "all {} blocks of pool {} ({}) are claimed, so further nodes have to borrow",
                pool.block_count(),
                pool.name,
                pool.cidr
            );
            out.warning(Code::PoolExhausted, message, "Add an AddressPool.");
        }
    }
}
