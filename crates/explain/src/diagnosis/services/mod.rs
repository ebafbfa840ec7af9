//! Services: their addresses and ports, their endpoints, and their rules in the kernel.

mod describe;
mod dispatch;
mod endpoints;
mod ports;
mod selector;

pub use describe::{describe, list_endpoints, note_range};
pub use dispatch::{check_dispatch, check_kernel_rules};
pub use endpoints::why_no_endpoints;
pub use ports::{check_cluster_ip_from_outside, external_target, missed_node_port, wrong_port};
