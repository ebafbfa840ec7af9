//! Pods: their addresses, the pools that those come from, and their sockets and host ports.

mod describe;
mod host_ports;
mod ipam;
mod listeners;

pub use describe::describe;
pub use host_ports::locate_host_port;
pub use ipam::{check_pools, note_range};
pub use listeners::{check_listener, list_sockets};
