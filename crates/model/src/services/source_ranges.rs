//! The clients that `loadBalancerSourceRanges` admits.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::NodeView;
use crate::net::{IpFamily, stable_hash};
use crate::objects::Exposure;
use crate::text::join;

/// One family's ranges. All frontends of a Service share them, so that cloning, hashing and
/// comparing them for each frontend does not read them.
#[derive(Clone, Debug, Eq)]
pub struct SourceRanges(Arc<List>);

#[derive(Debug, PartialEq, Eq)]
struct List {
    fingerprint: u64,
    /// In order, and none within another.
    ranges: Vec<IpNet>,
}

impl PartialEq for SourceRanges {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Hash for SourceRanges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.fingerprint.hash(state);
    }
}

impl SourceRanges {
    /// `None` admits everyone.
    ///
    /// A node that has a load balancer's address on a link uses it as the source of its own
    /// connections to it. So where the ranges admit the node, those addresses are admitted too.
    pub(super) fn of(exposure: &Exposure, family: IpFamily, node: &NodeView) -> Option<Self> {
        let stated = exposure.source_ranges.as_ref()?;
        let mut ranges = stated.clone();
        ranges.retain(|range| family.holds(range.addr()));
        let is_admitted = |own| ranges.iter().any(|range| range.contains(own));
        if node.node_port_addresses.iter().any(is_admitted) {
            let balancers = exposure.load_balancer_ips.iter().copied();
            ranges.extend(balancers.filter(|it| family.holds(*it)).map(IpNet::from));
        }
        let ranges = IpNet::aggregate(&ranges);
        Some(SourceRanges(Arc::new(List {
            fingerprint: stable_hash(&[&join(&ranges, ",")]),
            ranges,
        })))
    }

    pub fn ranges(&self) -> &[IpNet] {
        &self.0.ranges
    }

    /// The same on every node and in every run. Different ranges can be made to have the same one.
    pub fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        self.0.ranges.iter().any(|range| range.contains(&client))
    }
}
