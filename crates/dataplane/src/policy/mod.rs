//! The table `marline-policy`, which enforces NetworkPolicy.
//!
//! A verdict map sends an isolated pod's packets to that pod's chain for the direction. That jumps
//! to a chain for each rule that applies, and then drops. Pods share the rules' chains, and rules
//! share the IP sets of their peers.

mod base_chains;
mod drops;
mod rules;
mod table;

pub use drops::{Drops, read_drops};
pub use table::PolicyTable;
