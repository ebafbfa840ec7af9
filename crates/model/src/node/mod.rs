//! This node: its addresses, its ranges, and the pod network that follows from them.

pub mod address;
mod dns_address;
pub mod host;
mod network;
mod planner;
mod port_addresses;
mod publication;
pub mod ranges;
mod selection;

pub use network::{DnatExemption, Network};
pub use planner::{MtuTooLarge, NodePlan, Planner, Update};
pub use port_addresses::PortAddresses;
pub use publication::{NodeAnnotations, NodeStatusAddresses, NodeWrite};
pub use selection::{NodeAddresses, ResolvedNames};
