//! The way to other nodes and their pods.

mod path;
mod peer;

pub use path::{Path, Site, path};
pub use peer::Peer;
