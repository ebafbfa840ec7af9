//! Follows a connection: to the node where it enters, through that node's DNAT, and on to each
//! endpoint's socket.

mod delivery;
mod dnat;
mod entry;

pub use dnat::trace;
pub use entry::service_dialled;
