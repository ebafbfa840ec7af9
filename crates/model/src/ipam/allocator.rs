//! Where a pod's next address comes from: this node's blocks, a new block, or a loan.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::blocks::Blocks;
use super::pool::{Block, Loan, Pool};
use crate::finding::{Code, Finding};
use crate::net::{IpFamily, nth, size};
use crate::objects::IpamRequest;
use crate::objects::labels::Labels;
use crate::pods::leases::Leases;
use crate::text::join;

/// What to do next for one family.
pub(super) enum Step {
    Take(IpAddr),
    Acquire(Acquisition),
}

/// A request to the API that brings this node more addresses.
#[derive(Debug, PartialEq)]
pub enum Acquisition {
    Claim {
        pool: String,
        range: IpNet,
    },
    Borrow {
        pool: String,
        address: IpAddr,
        lender: IpNet,
        /// The address is not a fixed one, so another of the lender's would do.
        takes_any: bool,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoAddress {
    #[error("{0}")]
    BadAnnotation(String),
    #[error("no AddressPool is named {0:?} or has that range; see `kubectl get addresspools`")]
    UnknownPool(String),
    #[error("no enabled AddressPool serves this pod on node {0}; see `kubectl get addresspools`")]
    NoPool(String),
    #[error("the fixed address {0} is not one that any AddressPool gives out")]
    OutsidePools(IpAddr),
    #[error("the fixed address {address} is in use {place}")]
    InUse { address: IpAddr, place: String },
    #[error("no address is free in {0}; add an AddressPool")]
    Exhausted(String),
    #[error("no address is free in the podCIDRs of Node {0}, or it has none")]
    PodCidrsFull(String),
    #[error(
        "no address is free in pool {pools}, as far as {asked} of its blocks on other nodes show; \
         add an AddressPool"
    )]
    NoLender { pools: String, asked: usize },
    #[error("other nodes took every block that this one asked for")]
    Outrun,
    #[error("Node {0} does not exist")]
    NoNode(String),
}

impl NoAddress {
    /// Whether the same request may succeed later, with nothing changed by the user.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::InUse { .. } | Self::Outrun | Self::NoNode(_))
    }

    /// Set if the fault is the node's, and not just this pod's.
    pub fn finding(&self) -> Option<Finding> {
        let is_full = matches!(
            self,
            Self::Exhausted(_) | Self::PodCidrsFull(_) | Self::NoLender { .. }
        );
        let fix = "Add an AddressPool, or remove pods.";
        is_full.then(|| Finding::error(Code::PoolExhausted, self, fix))
    }
}

/// What the annotations of a pod and of its namespace ask for. The pod's count first.
#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub pod: Option<Box<IpamRequest>>,
    pub namespace: Option<Box<IpamRequest>>,
}

impl Requests {
    fn iter(&self) -> impl Iterator<Item = &IpamRequest> {
        self.pod
            .as_deref()
            .into_iter()
            .chain(self.namespace.as_deref())
    }

    /// Only a pod can ask for those.
    fn fixed_addresses(&self) -> &[IpAddr] {
        self.pod.as_ref().map_or(&[], |request| &request.addresses)
    }
}

/// What a pod needs in one family.
#[derive(Debug)]
pub(super) struct Need<'a> {
    pools: Vec<&'a Pool>,
    fixed: Option<IpAddr>,
}

/// One node's view of pools, blocks and leases.
pub struct Allocator<'a> {
    pub(crate) node: &'a str,
    pub(crate) node_uid: &'a str,
    pub(crate) node_labels: &'a Labels,
    pub(crate) pools: &'a [Pool],
    pub(crate) blocks: &'a Blocks,
    pub(crate) releasing: &'a HashSet<IpNet>,
    pub(crate) leases: &'a Leases,
    /// The ranges in which no pod may get an address.
    pub(crate) avoid: Vec<IpNet>,
    /// The family of the cluster's first Service range.
    pub(crate) primary_family: Option<IpFamily>,
    /// False where the Node's `podCIDRs` are all that it has.
    pub(crate) may_claim: bool,
}

impl<'a> Allocator<'a> {
    /// One for each family in which the pod gets an address.
    pub(super) fn needs(&self, requests: &Requests) -> Result<Vec<Need<'a>>, NoAddress> {
        if let Some(fault) = requests.iter().find_map(|request| request.fault.clone()) {
            return Err(NoAddress::BadAnnotation(fault));
        }
        let mut named: Vec<Vec<&Pool>> = Vec::new();
        for request in requests.iter() {
            let pools = request.pools.iter().map(|name| self.pool_named(name));
            named.push(pools.collect::<Result<_, _>>()?);
        }
        let mut needs = Vec::new();
        for family in IpFamily::BOTH {
            let of_family = |pool: &&Pool| pool.family() == family;
            let asked = named.iter().find(|pools| pools.iter().any(of_family));
            let mut fixed = requests.fixed_addresses().iter().copied();
            let fixed = fixed.find(|address| family.holds(*address));
            let mut pools = match (fixed, asked) {
                (Some(address), _) => vec![self.pool_of_fixed(address)?],
                (None, Some(asked)) => asked.iter().copied().filter(|it| !it.disabled).collect(),
                (None, None) => self.automatic_pools().collect(),
            };
            pools.retain(of_family);
            if !pools.is_empty() {
                needs.push(Need { pools, fixed });
            } else if asked.is_some() {
                return Err(NoAddress::NoPool(self.node.to_owned()));
            }
        }
        if needs.is_empty() {
            return Err(NoAddress::NoPool(self.node.to_owned()));
        }
        Ok(needs)
    }

    /// An annotation may name a pool by its range too.
    fn pool_named(&self, name: &str) -> Result<&'a Pool, NoAddress> {
        let mut pools = self.pools.iter();
        let found = pools.find(|pool| pool.name == name || pool.cidr.to_string() == name);
        found.ok_or_else(|| NoAddress::UnknownPool(name.to_owned()))
    }

    fn pool_of_fixed(&self, address: IpAddr) -> Result<&'a Pool, NoAddress> {
        let mut pools = self.pools.iter();
        let found = pools.find(|pool| !pool.disabled && self.may_assign(pool, address));
        found.ok_or(NoAddress::OutsidePools(address))
    }

    fn automatic_pools(&self) -> impl Iterator<Item = &'a Pool> {
        let pools = self.pools.iter();
        pools.filter(|pool| pool.automatic && pool.serves(self.node_labels))
    }

    fn may_assign(&self, pool: &Pool, address: IpAddr) -> bool {
        pool.may_assign(address) && !self.avoid.iter().any(|range| range.contains(&address))
    }

    fn is_ours(&self, block: &Block) -> bool {
        block.node == self.node && block.node_uid == self.node_uid
    }

    /// A free address of this node's within `range`, which it may use or lend.
    pub(super) fn free_within(&self, pool: &Pool, range: IpNet) -> Option<IpAddr> {
        let own = self.blocks.of_node(self.node).filter(|block| {
            self.is_ours(block) && block.is_routed() && range.contains(&block.cidr)
        });
        let ranges: Vec<_> = own.map(|block| block.cidr).collect();
        self.leases.longest_free(&ranges, |address| {
            self.may_assign(pool, address)
                && self
                    .blocks
                    .around(address.into())
                    .next()
                    .is_some_and(|block| self.is_ours(block))
        })
    }

    /// `passed` holds the blocks whose owners had nothing to lend, or did not answer.
    /// `draw`, which may be any number, picks the lender to ask.
    pub(super) fn next_step(
        &self,
        need: &Need,
        passed: &[IpNet],
        draw: usize,
    ) -> Result<Step, NoAddress> {
        if let (Some(address), [pool]) = (need.fixed, &need.pools[..]) {
            return self.step_to(pool, address, passed);
        }
        let pools = || need.pools.iter();
        let is_claimed = |range| {
            self.blocks.around(range).next().is_some()
                || self.blocks.within(range).any(|block| block.loan.is_none())
        };
        let claim = |pool: &&Pool| {
            Some(Step::Acquire(Acquisition::Claim {
                pool: pool.name.clone(),
                range: pool.free_block(self.node, is_claimed, &self.avoid)?,
            }))
        };
        let step = (pools()
            .find_map(|pool| self.free_within(pool, pool.cidr))
            .map(Step::Take))
        .or_else(|| pools().find_map(claim))
        .or_else(|| pools().find_map(|pool| self.borrow(pool, passed, draw)));
        let describe = |pool: &&Pool| {
            format!(
                "pool {} ({}, {} blocks of /{})",
                pool.name,
                pool.cidr,
                pool.block_count(),
                pool.block_size
            )
        };
        step.ok_or_else(|| NoAddress::Exhausted(join(pools().map(describe), " or ")))
    }

    /// Owners use their blocks from the bottom, so a borrower asks from the top.
    fn borrow(&self, pool: &Pool, passed: &[IpNet], draw: usize) -> Option<Step> {
        let lenders = self.blocks.within(pool.cidr).filter(|block| {
            block.may_lend() && block.node != self.node && !passed.contains(&block.cidr)
        });
        let lenders: Vec<_> = lenders.collect();
        let (later, first) = lenders.split_at(draw % lenders.len().max(1));
        first.iter().chain(later).find_map(|block| {
            let mut addresses = (0..size(block.cidr))
                .rev()
                .filter_map(|offset| nth(block.cidr, offset));
            let address = addresses.find(|address| {
                self.may_assign(pool, *address) && self.blocks.get((*address).into()).is_none()
            })?;
            Some(Step::Acquire(Acquisition::Borrow {
                pool: pool.name.clone(),
                address,
                lender: block.cidr,
                takes_any: true,
            }))
        })
    }

    fn step_to(&self, pool: &Pool, address: IpAddr, passed: &[IpNet]) -> Result<Step, NoAddress> {
        let in_use = |place: String| Err(NoAddress::InUse { address, place });
        if let Some(lease) = self.leases.holder(address) {
            return in_use(
                lease
                    .pod
                    .as_ref()
                    .map_or("on this node".to_owned(), |pod| format!("by pod {pod}")),
            );
        }
        match self
            .blocks
            .around(address.into())
            .find(|block| block.loan != Some(Loan::Refused))
        {
            // Such blocks are left from a pool of the same range and another block size.
            None if let Some(other) = self
                .blocks
                .within(pool.block_of(address))
                .find(|block| block.loan.is_none()) =>
            {
                in_use(format!(
                    "beside the block {} of node {}",
                    other.cidr, other.node
                ))
            }
            None => Ok(Step::Acquire(Acquisition::Claim {
                pool: pool.name.clone(),
                range: pool.block_of(address),
            })),
            Some(block) if self.is_ours(block) && block.is_routed() => Ok(Step::Take(address)),
            Some(block) if block.cidr == address.into() || passed.contains(&block.cidr) => {
                in_use(format!(
                    "on node {}, or that node's agent does not answer",
                    block.node
                ))
            }
            Some(block) => Ok(Step::Acquire(Acquisition::Borrow {
                pool: pool.name.clone(),
                address,
                lender: block.cidr,
                takes_any: false,
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(range: &str, node: &str, loan: Option<Loan>) -> Block {
        Block {
            cidr: range.parse().unwrap(),
            pool: "p".into(),
            node: node.into(),
            node_uid: node.into(),
            loan,
            offer: None,
            uid: String::new(),
            version: String::new(),
            refusal: None,
        }
    }

    fn step(claimed: &[Block], fixed: &str, passed: &[IpNet]) -> String {
        let mut blocks = Blocks::default();
        claimed
            .iter()
            .for_each(|block| drop(blocks.set(block.cidr, Some(block.clone()))));
        let pools = [Pool {
            block_size: 30,
            ..Pool::new("p", "10.0.0.0/29".parse().unwrap())
        }];
        let allocator = Allocator {
            node: "a",
            node_uid: "a",
            node_labels: &Labels::new(),
            pools: &pools,
            blocks: &blocks,
            leases: &Leases::default(),
            releasing: &HashSet::new(),
            avoid: vec!["10.0.0.2/32".parse().unwrap()],
            primary_family: None,
            may_claim: true,
        };
        let request = IpamRequest {
            addresses: fixed.parse().into_iter().collect(),
            ..IpamRequest::default()
        };
        match allocator
            .needs(&Requests {
                pod: Some(Box::new(request)),
                namespace: None,
            })
            .and_then(|needs| allocator.next_step(&needs[0], passed, 0))
        {
            Ok(Step::Take(address)) => format!("take {address}"),
            Ok(Step::Acquire(Acquisition::Claim { range, .. })) => format!("claim {range}"),
            Ok(Step::Acquire(Acquisition::Borrow { address, .. })) => format!("borrow {address}"),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn own_blocks_come_first_then_a_claim_then_a_loan() {
        let (ours, theirs, lent) = (
            block("10.0.0.0/30", "a", None),
            block("10.0.0.4/30", "b", None),
            block("10.0.0.1/32", "b", Some(Loan::Requested)),
        );
        assert_eq!(step(std::slice::from_ref(&ours), "", &[]), "take 10.0.0.1");
        assert_eq!(step(&[ours, lent], "", &[]), "take 10.0.0.3");
        assert_eq!(step(&[], "", &[]), "claim 10.0.0.4/30");
        assert_eq!(
            step(std::slice::from_ref(&theirs), "", &[]),
            "borrow 10.0.0.6"
        );
        assert!(
            step(std::slice::from_ref(&theirs), "", &[theirs.cidr])
                .contains("pool p (10.0.0.0/29, 2 blocks of /30)")
        );
    }

    #[test]
    fn a_smaller_block_of_another_node_is_never_drawn_on() {
        let theirs = block("10.0.0.0/31", "b", None);
        assert_eq!(
            step(&[block("10.0.0.0/30", "a", None), theirs.clone()], "", &[]),
            "take 10.0.0.3"
        );
        assert!(step(&[theirs], "10.0.0.3", &[]).contains("beside the block 10.0.0.0/31"));
    }

    #[test]
    fn a_fixed_address_is_claimed_borrowed_or_refused() {
        let theirs = block("10.0.0.4/30", "b", None);
        assert_eq!(step(&[], "10.0.0.5", &[]), "claim 10.0.0.4/30");
        assert_eq!(
            step(std::slice::from_ref(&theirs), "10.0.0.5", &[]),
            "borrow 10.0.0.5"
        );
        assert_eq!(
            step(
                &[
                    theirs.clone(),
                    block("10.0.0.5/32", "a", Some(Loan::Granted))
                ],
                "10.0.0.5",
                &[]
            ),
            "take 10.0.0.5"
        );
        assert!(
            step(
                &[theirs, block("10.0.0.5/32", "c", Some(Loan::Granted))],
                "10.0.0.5",
                &[]
            )
            .contains("in use on node c")
        );
        assert!(step(&[], "10.0.0.2", &[]).contains("not one that any AddressPool gives out"));
    }
}
