//! IPAM: pools, the blocks that nodes claim from them, and the choice of a pod's address.

mod allocator;
mod blocks;
pub mod pool;

pub use allocator::{Allocator, NoAddress, Step};
pub use blocks::Blocks;
