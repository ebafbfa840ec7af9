//! The cluster's DNS: whether a pod can reach it, and what becomes of a name.

mod names;
mod server;

pub use names::explain_name;
pub use server::{check_access, describe_server, is_for_built_in_server};
