//! Which of a host's addresses stands for the node.

mod choice;
mod fitness;
pub mod kubelet;
mod search;
mod selector;
#[cfg(test)]
mod tests;

pub use choice::{Candidate, Choice, NoUsableAddress};
pub use fitness::{carrying_mtu, reachable_addresses, unfit};
pub use search::{Evidence, History, choose, choose_after};
pub use selector::{BadSelector, Selector};
