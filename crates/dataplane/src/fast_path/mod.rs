//! Takes busy TCP connections between pods past the node's routing and netfilter.
//!
//! It only caches how the kernel forwards, so nothing depends on it: a link
//! without the programs is only slower.

mod attacher;
mod handle;
mod headers;
mod layout;
mod links;
mod lookup;
mod plan;
mod programs;

pub use handle::FastPath;
pub use links::remove;
pub use programs::DO_NOT_LEARN_PRIORITY;
