//! Routes to pods and peers, with the routing rules and neighbour entries that they need.

pub mod entries;
pub mod forwarding;
mod ledger;
mod routes;

pub use routes::Routes;
