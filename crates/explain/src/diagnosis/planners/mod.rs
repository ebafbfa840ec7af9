//! Asks the planner that each node's agent runs what that node does with a packet.

mod cluster;
mod replica;
mod settings;

pub use cluster::Cluster;
