//! Pods: their addresses, the pools that those come from, and their sockets.

mod describe;
mod ipam;
mod listeners;

pub use describe::describe;
pub use ipam::{check_pools, note_range};
pub use listeners::{check_listener, list_sockets};
