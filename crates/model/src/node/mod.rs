//! This node: its addresses, its ranges, and the pod network that follows from them.

pub mod address;
pub mod host;
mod network;
pub mod ranges;

pub use network::{Hidden, Network};
