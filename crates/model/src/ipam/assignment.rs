//! The steps by which one pod comes by its addresses.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::allocator::{Acquisition, Allocator, NoAddress, Requests, Step};
use crate::text::join;

/// Each step is a claim that another node won, or a lender with nothing to lend. Lenders are drawn
/// by lot, so the runtime's next try asks others.
const MAX_STEPS: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Every family has an address at hand. The Service range's primary family is first.
    Lease(Vec<IpAddr>),
    Acquire(Acquisition),
}

pub struct Assignment {
    requests: Requests,
    steps: usize,
    /// The blocks whose owners had nothing to lend, or did not answer.
    passed: Vec<IpNet>,
    /// The pools of those blocks.
    drained: BTreeSet<String>,
}

impl Assignment {
    pub fn new(requests: Requests) -> Self {
        Assignment {
            requests,
            steps: 0,
            passed: Vec::new(),
            drained: BTreeSet::new(),
        }
    }

    pub fn note_refusal(&mut self, pool: String, lender: IpNet) {
        self.passed.push(lender);
        self.drained.insert(pool);
    }

    /// The addresses, if the pod can have them without a request to the API.
    pub fn at_hand(&self, allocator: &Allocator) -> Option<Vec<IpAddr>> {
        match self.action(allocator, 0) {
            Ok(Action::Lease(addresses)) => Some(addresses),
            _ => None,
        }
    }

    /// Call it again after each claim or loan. `draw` is any random number.
    pub fn next(&mut self, allocator: &Allocator, draw: usize) -> Result<Action, NoAddress> {
        let action = self.action(allocator, draw)?;
        self.steps += 1;
        match action {
            Action::Lease(_) => Ok(action),
            _ if !allocator.may_claim => Err(NoAddress::PodCidrsFull(allocator.node.to_owned())),
            _ if self.steps <= MAX_STEPS => Ok(action),
            _ if self.drained.is_empty() => Err(NoAddress::Outrun),
            _ => Err(NoAddress::NoLender {
                pools: join(&self.drained, " or "),
                asked: self.passed.len(),
            }),
        }
    }

    fn action(&self, allocator: &Allocator, draw: usize) -> Result<Action, NoAddress> {
        let needs = allocator.needs(&self.requests)?;
        let steps = needs
            .iter()
            .map(|it| allocator.next_step(it, &self.passed, draw));
        let mut addresses = Vec::new();
        for step in steps.collect::<Result<Vec<_>, _>>()? {
            match step {
                Step::Take(address) => addresses.push(address),
                Step::Acquire(more) => return Ok(Action::Acquire(more)),
            }
        }
        if let Some(primary) = allocator.primary_family {
            addresses.sort_by_key(|address| !primary.holds(*address));
        }
        Ok(Action::Lease(addresses))
    }
}
