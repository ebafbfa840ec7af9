//! Hosts and networks made of private namespaces, with no link to the machine's own network.

mod host;
mod isolation;
mod network;
mod supervisor;

pub use host::Host;
pub use isolation::{IsolationError, Privilege, cover, fork_into, isolate};
pub use network::{GATEWAY, Lan, Network, OUTSIDE, PRIVATE, PUBLIC};
pub use supervisor::exit_code;
