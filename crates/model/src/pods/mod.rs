//! The pods: which of them holds which address, and what the local ones need of the node.

mod host_ports;
pub mod leases;
mod planner;
mod store;

pub use host_ports::HostPortChange;
pub use planner::{Planner, Update};
pub use store::{Changes, Holder, Identity, Pods};
