//! What all listeners have in common.

use std::io;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use crate::Seats;

/// An error such as EMFILE would come again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A process has up to five pools for strangers, and needs descriptors for its own work.
const STRANGERS_PART: usize = 16;

/// How many files the process may have open.
pub fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit
        .and_then(|limit| limit.try_into().ok())
        .unwrap_or(usize::MAX)
}

/// Seats for connections that anyone can open: `wanted`, or fewer if descriptors are scarce.
pub fn stranger_seats(wanted: usize) -> Seats {
    Seats::new(wanted.min(descriptor_limit() / STRANGERS_PART))
}

/// The next connection that `try_accept` gives.
pub async fn accept<T, F: Future<Output = io::Result<T>>>(try_accept: impl Fn() -> F) -> T {
    // The last connection gets to read its request, and the one that it displaced to close.
    tokio::task::yield_now().await;
    let mut has_warned = false;
    loop {
        match try_accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !has_warned => {
                tracing::warn!("cannot accept a connection: {error}");
                has_warned = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}
