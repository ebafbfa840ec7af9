//! The table `marline`, which does the work of kube-proxy.
//!
//! The chains are shared among Services, and a frontend is a few elements in shared maps, so a
//! change costs the same in a cluster of any size.

mod affinity;
mod dnat;
mod features;
mod load_balancing;
mod read;
mod sets;
mod slots;
mod snat;
mod source_ranges;
mod table;
mod treatment;

pub use read::read_frontends;
pub use sets::{AFFINITY, CONTACTED};
pub use table::ServiceTable;
