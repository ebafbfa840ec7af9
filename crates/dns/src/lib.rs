//! The node's DNS server.
//!
//! A query comes in through `udp` or `tcp`, and `resolver` turns its bytes into a reply's. Names of
//! the cluster are answered by `authority`. All others go to an upstream server through `forward`,
//! whose answer `relay` passes on without decoding it. `shares`, `backlog` and `cache` see to it
//! that a client, which is a source address, gets no more than its share.

mod authority;
mod backlog;
mod cache;
mod client;
mod edns;
mod encode;
mod exchange;
mod forward;
mod listener;
mod packet;
mod relay;
mod request;
mod resolv_conf;
mod resolver;
mod response_cache;
mod server;
mod shares;
mod tcp;
mod telemetry;
#[cfg(test)]
mod tests;
mod udp;
mod upstream_health;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use client::ask;
pub use resolv_conf::search_domains;
pub use server::Server;
pub use telemetry::Telemetry;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
