//! The table `marline-policy`, which enforces NetworkPolicy.
//!
//! A verdict map sends an isolated pod's packets to that pod's chain for the direction. That jumps
//! to a chain for each `podSelector` that selects the pod, and then drops. Those jump to a chain
//! for each of their policies, such as `ingress/shop/web`, which has the rules. Rules share sets.

mod base_chains;
mod chains;
mod drops;
mod picked_up;
mod rules;
mod sets;
mod table;

pub use drops::{Drops, read_drops};
pub use picked_up::FIRST_EPHEMERAL_PORT;
pub use table::PolicyTable;
