//! AddressBlocks that no agent would have written, and whose routes would take others' traffic.

use ipnet::IpNet;

use super::blocks::Blocks;
use super::pool::{Block, MAX_BLOCK_BITS, Pool};

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it lies within {0}, which is another node's block")]
    Nested(IpNet),
    #[error("it is larger than any pool's blocks can be")]
    TooLarge,
    #[error("a loan is for a single address")]
    WideLoan,
    #[error("it is in no pool, and would take the traffic of the nodes' route to {0}")]
    Shadows(IpNet),
    #[error("the lender has a pod with that address, and did not grant this loan")]
    InUse,
}

/// What the Event about a refused block needs.
#[derive(Clone, Debug, PartialEq)]
pub struct RefusedBlock {
    pub cidr: IpNet,
    pub uid: String,
    pub why: Refusal,
}

impl RefusedBlock {
    pub fn new(block: &Block, why: Refusal) -> Self {
        RefusedBlock {
            cidr: block.cidr,
            uid: block.uid.clone(),
            why,
        }
    }
}

/// Goes by the API's objects alone, whatever their order, so that all nodes agree.
pub(super) fn judge(block: &Block, pools: &[Pool], blocks: &Blocks) -> Option<Refusal> {
    let host_bits = block.cidr.max_prefix_len() - block.cidr.prefix_len();
    let is_cut_from_pool = |range: IpNet| {
        let mut pools = pools.iter();
        pools.any(|pool| pool.cidr.contains(&range) && pool.block_size == range.prefix_len())
    };
    if host_bits > MAX_BLOCK_BITS {
        return Some(Refusal::TooLarge);
    }
    if block.loan.is_some() {
        return (host_bits > 0).then_some(Refusal::WideLoan);
    }
    if is_cut_from_pool(block.cidr) {
        return None;
    }
    let mut around = blocks.around(block.cidr);
    let outer = around.find(|it| it.node != block.node && is_cut_from_pool(it.cidr))?;
    Some(Refusal::Nested(outer.cidr))
}
