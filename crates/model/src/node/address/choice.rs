//! The outcome of choosing a node's address, with the reason for each candidate.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::net::IpFamily;
use crate::node::host::HostAddress;
use crate::text::join;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub address: HostAddress,
    pub chosen: bool,
    pub verdict: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub primary: HostAddress,
    /// Of the other family.
    pub secondary: Option<HostAddress>,
    pub reason: String,
    pub candidates: Vec<Candidate>,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}. This host has:\n{}", join(candidates, "\n"))]
pub struct NoUsableAddress {
    pub(super) cause: String,
    pub(super) candidates: Vec<Candidate>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.chosen { '*' } else { ' ' };
        write!(
            f,
            "{mark} {:<10} {:<20} {}",
            self.address.link,
            self.address.net.to_string(),
            self.verdict
        )
    }
}

impl Choice {
    pub fn addresses(&self) -> impl Iterator<Item = &HostAddress> + Clone {
        [&self.primary].into_iter().chain(&self.secondary)
    }

    pub fn of(&self, family: IpFamily) -> Option<&HostAddress> {
        self.addresses().find(|own| own.family() == family)
    }

    /// The address whose link carries that family, which without one of its own is the primary.
    pub fn carrier(&self, family: IpFamily) -> &HostAddress {
        self.of(family).unwrap_or(&self.primary)
    }
}
