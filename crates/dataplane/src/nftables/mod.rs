//! What marline's nftables tables have in common. The features' own rules are in their folders.

pub mod hooks;
pub mod keys;
pub mod nodes;
pub mod rules;
mod slotted;
mod table;
mod tracked_set;

pub use table::{Table, kernel_family};
pub use tracked_set::Change;
