//! Work on blocks that no pod waits for: adopting, lending, reclaiming and releasing.

use std::net::IpAddr;

use ipnet::IpNet;

use super::allocator::Allocator;
use super::pool::{Block, Loan};
use crate::finding::{Code, Finding};

/// A change that this node owes to an AddressBlock.
#[derive(Debug, PartialEq)]
pub enum BlockEdit {
    /// Its Node was deleted and made anew, so the block gets the new UID. The new version of the
    /// block also stops any other node from freeing it.
    Adopt {
        node_uid: String,
    },
    Grant,
    /// With another address of the same block that this node would lend.
    Refuse {
        offer: Option<IpAddr>,
    },
    /// Refuses a loan that says it was granted, though a pod here has the address.
    Revoke,
}

/// A local pod's address that is in none of this node's blocks. Pods outlive their block if the
/// Node was gone for longer than the grace time.
#[derive(Debug, PartialEq)]
pub struct UnownedAddress(pub IpAddr);

impl UnownedAddress {
    pub fn finding(&self) -> Finding {
        Finding::error(
            Code::AddressNotOwned,
            format!(
                "a pod here has {}, which is in none of this node's blocks",
                self.0
            ),
            "Delete the pod, so that it gets a new address.",
        )
    }
}

impl Allocator<'_> {
    pub fn block_edits(&self) -> Vec<(Block, BlockEdit)> {
        let mut edits = Vec::new();
        for block in self.blocks.of_node(self.node) {
            if block.node_uid != self.node_uid {
                let node_uid = self.node_uid.to_owned();
                edits.push((block.clone(), BlockEdit::Adopt { node_uid }));
            } else if block.may_lend() {
                for other in self.blocks.within(block.cidr) {
                    let edit = self.edit_of_loan(other);
                    edits.extend(edit.map(|edit| (other.clone(), edit)));
                }
            }
        }
        edits
    }

    /// For a block within one of this node's.
    fn edit_of_loan(&self, block: &Block) -> Option<BlockEdit> {
        let address = block.cidr.addr();
        match block.loan.filter(|_| block.refusal.is_none())? {
            Loan::Requested => Some(self.answer(address)),
            Loan::Granted if block.node != self.node => {
                self.leases.holder(address).map(|_| BlockEdit::Revoke)
            }
            Loan::Granted | Loan::Refused => None,
        }
    }

    /// While a request exists, this node does not use that address itself.
    fn answer(&self, address: IpAddr) -> BlockEdit {
        let is_releasing = self.releasing.iter().any(|range| range.contains(&address));
        if self.leases.holder(address).is_none() && !is_releasing {
            return BlockEdit::Grant;
        }
        let pool = self.pools.iter().find(|pool| pool.cidr.contains(&address));
        BlockEdit::Refuse {
            offer: pool.and_then(|pool| self.free_within(pool, pool.block_of(address))),
        }
    }

    /// The pool and the block to claim so that `address` is this node's again, if no node has it.
    pub fn block_to_reclaim(&self, address: IpAddr) -> Option<(String, IpNet)> {
        let pool = self
            .pools
            .iter()
            .find(|pool| pool.cidr.contains(&address))?;
        let is_free = self.blocks.around(address.into()).next().is_none();
        is_free.then(|| (pool.name.clone(), pool.block_of(address)))
    }
}
