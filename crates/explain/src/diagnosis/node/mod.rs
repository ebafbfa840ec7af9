//! Nodes: why one has the address that it has, and what is wrong on it.

mod checks;
mod choice;
mod describe;
mod kubelet;

pub use checks::check;
pub use choice::explain;
pub use describe::describe;
