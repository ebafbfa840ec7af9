//! Keeps traffic between pods off the public link.
//!
//! A packet for a block that has no route would follow the default route, and so leave by the
//! public link with a pod's address. It is dropped, unless that link may be its intended way.

use ipnet::IpNet;

use crate::ipam::pool::Pool;
use crate::node::NodePlan;

/// A pod range that pods must not reach through `link`.
#[derive(Clone, Debug, PartialEq)]
pub struct OffLinkRange {
    pub range: IpNet,
    pub link: String,
}

pub(super) fn off_link_range(node: &NodePlan, pool: &Pool) -> Option<OffLinkRange> {
    let cluster = node.addresses.cluster()?.carrier(pool.family());
    let public = node.addresses.public()?.carrier(pool.family());
    let is_separate = cluster.link != public.link && !cluster.is_on_loopback_or_dummy();
    let holds_node = node.ports.addresses.iter().any(|it| pool.cidr.contains(it));
    // A disabled pool may stand for another network, to which nothing is to be masqueraded.
    (is_separate && !holds_node && !pool.disabled).then(|| OffLinkRange {
        range: pool.cidr,
        link: public.link.clone(),
    })
}
