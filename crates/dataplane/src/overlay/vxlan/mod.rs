//! The VXLAN overlay. One device serves all peers; `routing` holds the entries for each of them.

pub mod device;
pub mod filter;
