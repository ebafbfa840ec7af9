//! The cluster's AddressBlocks, indexed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::pool::{Block, Pool};
use super::refusal::{Refusal, judge};

/// The cluster's blocks, by range and by node.
#[derive(Default)]
pub struct Blocks {
    by_range: BTreeMap<IpNet, Block>,
    by_node: HashMap<String, BTreeSet<IpNet>>,
}

impl Blocks {
    /// Returns the block that had the range before.
    pub fn set(&mut self, range: IpNet, block: Option<Block>) -> Option<Block> {
        let old = self.by_range.remove(&range);
        if let Some(node) = old.as_ref().map(|old| &old.node)
            && self
                .by_node
                .get_mut(node)
                .is_some_and(|ranges| ranges.remove(&range) && ranges.is_empty())
        {
            self.by_node.remove(node);
        }
        if let Some(block) = block {
            self.by_node
                .entry(block.node.clone())
                .or_default()
                .insert(range);
            self.by_range.insert(range, block);
        }
        old
    }

    /// Works out which blocks within `range` are refused, after a pool or block with that range has
    /// changed. Returns those for which the answer is new.
    pub fn judge_within(&mut self, range: IpNet, pools: &[Pool]) -> Vec<Block> {
        let mut changed = Vec::new();
        for block in self.within(range) {
            let refusal = judge(block, pools, self);
            if refusal != block.refusal {
                changed.push(Block {
                    refusal,
                    ..block.clone()
                });
            }
        }
        for block in &changed {
            self.by_range.insert(block.cidr, block.clone());
        }
        changed
    }

    pub fn get(&self, range: IpNet) -> Option<&Block> {
        self.by_range.get(&range)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Block> {
        self.by_range.values()
    }

    pub fn of_node(&self, node: &str) -> impl Iterator<Item = &Block> {
        self.by_node
            .get(node)
            .into_iter()
            .flatten()
            .filter_map(|range| self.by_range.get(range))
    }

    /// The blocks and loans that lie within `range`.
    pub fn within(&self, range: IpNet) -> impl Iterator<Item = &Block> {
        self.by_range
            .range(range..=IpNet::from(range.broadcast()))
            .map(|(_, block)| block)
    }

    /// The blocks and loans that hold `range`, the smallest first. One that is too large is left
    /// out, or it would keep every node from claiming a block.
    pub fn around(&self, range: IpNet) -> impl Iterator<Item = &Block> {
        std::iter::successors(Some(range), IpNet::supernet)
            .filter_map(|range| self.get(range))
            .filter(|block| block.refusal != Some(Refusal::TooLarge))
    }

    /// Whether traffic for `address` belongs on `node`.
    pub fn is_routed_to(&self, address: IpAddr, node: &str) -> bool {
        self.routed(address).is_some_and(|block| block.node == node)
    }

    /// The block or loan whose node gets the traffic for `address`.
    pub fn routed(&self, address: IpAddr) -> Option<&Block> {
        self.around(address.into()).find(|block| block.is_routed())
    }
}
