//! The pools that the first agent of a cluster creates.

use ipnet::IpNet;

use super::pool::Pool;
use crate::node::host::HostNetwork;
use crate::node::ranges::{DEFAULT_POD_RANGE, Overlap, Role, overlaps};
use crate::objects::well_known::DEFAULT_POOLS;

#[derive(Debug, Default, PartialEq)]
pub struct DefaultPools {
    pub missing: Vec<Pool>,
    /// The ranges of `--pod-cidr` whose family has other pools already.
    pub ignored: Vec<IpNet>,
}

/// One pool for each range of `--pod-cidr` whose family has none.
pub fn default_pools(
    given: &[IpNet],
    existing: &[Pool],
    service_ranges: &[IpNet],
    host: &HostNetwork,
) -> Result<DefaultPools, Overlap> {
    let use_default = given.is_empty() && existing.is_empty();
    let wanted = if use_default {
        &[DEFAULT_POD_RANGE]
    } else {
        given
    };
    let mut pools = DefaultPools::default();
    for range in wanted {
        if !existing
            .iter()
            .any(|pool| pool.family().holds(range.addr()))
        {
            let mut found = overlaps(&[*range], service_ranges, host).into_iter();
            if let Some(overlap) = found.find(|overlap| overlap.role == Role::Pod) {
                return Err(overlap);
            }
            let name = DEFAULT_POOLS[usize::from(range.addr().is_ipv6())];
            pools.missing.push(Pool::new(name, *range));
        } else if !existing.iter().any(|pool| pool.cidr == *range) {
            pools.ignored.push(*range);
        }
    }
    Ok(pools)
}
