//! Limits on connections and requests that no one client can use up.
//!
//! A plain semaphore lets whoever comes first keep everything. Here a client may fill all seats
//! while nobody else wants one, and loses them one by one to others who do. A client is a source
//! address.

mod listener;
mod pool;
#[cfg(test)]
mod tests;

pub use listener::{accept, descriptor_limit, stranger_seats};
pub use pool::{Seat, Seats};
