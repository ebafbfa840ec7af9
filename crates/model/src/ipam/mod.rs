//! IPAM: pools, the blocks that nodes claim from them, and the choice of a pod's address.

mod allocator;
mod assignment;
mod blocks;
mod default_pools;
mod grace;
pub mod pool;
mod reconcile;
mod refusal;
mod store;

pub use allocator::{Acquisition, Allocator, NoAddress, Requests};
pub use assignment::{Action, Assignment};
pub use blocks::Blocks;
pub use default_pools::{DefaultPools, default_pools};
pub use grace::GraceTimers;
pub use reconcile::{BlockEdit, UnownedAddress};
pub use refusal::{Refusal, RefusedBlock};
pub use store::{Changes, Departure, Ipam};
