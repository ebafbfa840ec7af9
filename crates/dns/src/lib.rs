//! The node's DNS server.
//!
//! A query comes in through `listener`, and `resolver` turns its bytes into a reply's. Names of the
//! cluster are answered by `authority`, and all others by an upstream server, through `forward`.

mod authority;
mod cache;
mod client;
mod forward;
mod listener;
mod resolv_conf;
mod resolver;
mod response_cache;
mod server;
mod telemetry;
#[cfg(test)]
mod tests;
mod upstream_health;
mod wire;

pub use client::ask;
pub use resolv_conf::search_domains;
pub use server::Server;
pub use telemetry::Telemetry;
