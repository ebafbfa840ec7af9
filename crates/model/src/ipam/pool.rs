//! Pools of pod addresses, and the blocks in which nodes hold them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::refusal::Refusal;
use crate::net::{IpFamily, nth, overlap, size, stable_hash};
use crate::objects::labels::{LabelSelector, Labels};

/// A node looks through a block address by address, so blocks stay this small.
pub(super) const MAX_BLOCK_BITS: u8 = 12;

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    pub cidr: IpNet,
    /// The prefix length of its blocks.
    pub block_size: u8,
    pub node_selector: LabelSelector,
    pub nat_outgoing: bool,
    /// Serves pods that name no pool.
    pub automatic: bool,
    pub disabled: bool,
    /// Its range was inferred from the Nodes' `podCIDRs`, and may hold more than the cluster.
    pub is_guessed: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Block {
    pub cidr: IpNet,
    pub pool: String,
    pub node: String,
    pub node_uid: String,
    /// Set for a single address out of another node's block.
    pub loan: Option<Loan>,
    /// With a refusal: an address that the owner would lend instead.
    pub offer: Option<IpAddr>,
    pub uid: String,
    pub version: String,
    /// Why no node routes or uses it. The store works this out, and the object does not say.
    pub refusal: Option<Refusal>,
}

/// A borrower asks, and only the block's owner answers, since only it knows what is free.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loan {
    Requested,
    Granted,
    Refused,
}

#[derive(Debug, thiserror::Error)]
#[error("must be between {0} and {1} for this range")]
pub struct BadBlockSize(u8, u8);

pub fn check_block_size(range: IpNet, length: i64) -> Result<u8, BadBlockSize> {
    let (shortest, longest) = (
        range
            .prefix_len()
            .max(range.max_prefix_len() - MAX_BLOCK_BITS),
        range.max_prefix_len(),
    );
    u8::try_from(length)
        .ok()
        .filter(|length| (shortest..=longest).contains(length))
        .ok_or(BadBlockSize(shortest, longest))
}

/// 64 addresses, or the whole of a smaller range.
pub fn default_block_size(range: IpNet) -> u8 {
    range.prefix_len().max(range.max_prefix_len() - 6)
}

/// One range has one name, so the API lets only one node create its AddressBlock.
pub fn block_name(cidr: IpNet) -> String {
    let address = match cidr.network() {
        IpAddr::V4(address) => address.to_string().replace('.', "-"),
        IpAddr::V6(address) => crate::text::join(
            address.segments().map(|segment| format!("{segment:x}")),
            "-",
        ),
    };
    format!("{address}-{}", cidr.prefix_len())
}

impl Block {
    /// Whether it is a whole block, as opposed to a loan, and in force.
    pub fn may_lend(&self) -> bool {
        self.loan.is_none() && self.refusal.is_none()
    }

    /// Whether traffic for its range belongs on its node.
    pub fn is_routed(&self) -> bool {
        self.refusal.is_none() && matches!(self.loan, None | Some(Loan::Granted))
    }
}

impl Pool {
    pub fn new(name: &str, cidr: IpNet) -> Self {
        Pool {
            name: name.to_owned(),
            cidr,
            block_size: default_block_size(cidr),
            node_selector: LabelSelector::default(),
            nat_outgoing: true,
            automatic: true,
            disabled: false,
            is_guessed: false,
        }
    }

    pub fn family(&self) -> IpFamily {
        IpFamily::of(self.cidr.addr())
    }

    pub fn serves(&self, node_labels: &Labels) -> bool {
        !self.disabled && self.node_selector.matches(node_labels)
    }

    pub fn block_count(&self) -> u128 {
        1u128
            .checked_shl((self.block_size - self.cidr.prefix_len()).into())
            .unwrap_or(u128::MAX)
    }

    pub fn block_of(&self, address: IpAddr) -> IpNet {
        IpNet::new(address, self.block_size).map_or(address.into(), |block| block.trunc())
    }

    /// Its first and last address look like a network's and a broadcast address to other hosts.
    pub fn may_assign(&self, address: IpAddr) -> bool {
        self.cidr.contains(&address)
            && (size(self.cidr) <= 2
                || address != self.cidr.network() && address != self.cidr.broadcast())
    }

    /// A block that is not claimed and touches nothing in `avoid`. Each node starts its search
    /// somewhere else, so that nodes which start together seldom ask for the same one.
    pub fn free_block(
        &self,
        node: &str,
        is_claimed: impl Fn(IpNet) -> bool,
        avoid: &[IpNet],
    ) -> Option<IpNet> {
        let (count, step) = (self.block_count(), size(self.block_of(self.cidr.network())));
        let start = u128::from(stable_hash(&[node])) % count;
        let mut passed = 0;
        while passed < count {
            let index = (start + passed) % count;
            let block = self.block_of(nth(self.cidr, index * step)?);
            match avoid.iter().find(|other| overlap(**other, block)) {
                Some(other) => {
                    let span = (size(*other) / step).max(1);
                    passed = passed.saturating_add(span - index % span);
                }
                None if is_claimed(block) => passed += 1,
                None => return Some(block),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_is_found_once_and_none_that_is_to_be_avoided() {
        let pool = Pool::new("p", "10.0.0.0/22".parse().unwrap());
        let avoid = [
            "10.0.1.0/24".parse().unwrap(),
            "10.0.3.7/32".parse().unwrap(),
        ];
        for node in ["a", "b", "c", "d", "e"] {
            let mut claimed = Vec::new();
            while let Some(block) = pool.free_block(node, |block| claimed.contains(&block), &avoid)
            {
                assert!(!avoid.iter().any(|other| overlap(*other, block)));
                claimed.push(block);
            }
            assert_eq!(claimed.len(), 16 - 4 - 1);
        }
    }

    #[test]
    fn a_huge_pool_that_is_wholly_avoided_is_given_up_at_once() {
        let pool = Pool::new("p", "fd00::/48".parse().unwrap());
        assert_eq!(
            pool.free_block("a", |_| false, &["fd00::/8".parse().unwrap()]),
            None
        );
    }
}
