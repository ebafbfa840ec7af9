//! Services: their addresses and ports, their endpoints, and their rules in the kernel.

mod conflicts;
mod describe;
mod dispatch;
mod endpoints;
mod ports;
mod selector;

pub use conflicts::{check_lost_ports, first_holder, keeps_port};
pub use describe::{describe, list_endpoints, note_range};
pub use dispatch::{check_dispatch, check_kernel_rules};
pub use endpoints::why_no_endpoints;
pub use ports::{
    check_arrival_link, check_cluster_ip_from_outside, external_target, missed_node_port,
    missed_on_loopback, wrong_port,
};
