//! Pauses between attempts.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::ApiError;
use crate::request::Reply;

/// The first pause is up to 40 ms, so the longest is about five seconds.
const MAX_DOUBLINGS: u32 = 8;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(15);

/// Pauses that double, with jitter, so that a fleet does not return all at once.
#[derive(Default)]
pub struct Backoff {
    doublings: u32,
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        Duration::from_millis(20 << self.doublings).mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// Sleeps for the next pause, and for as long again as the API asked with `Retry-After`.
    pub async fn pause(&mut self, error: &ApiError) {
        let asked = error.retry_after().unwrap_or_default();
        tokio::time::sleep(self.next_pause() + asked.min(MAX_RETRY_AFTER)).await;
    }
}

/// Repeats a request that a daemon cannot start without, while the API may only be starting too.
/// It must be safe to make twice.
pub async fn patiently<'a, T>(request: impl Fn() -> Reply<'a, T>) -> Result<T, ApiError> {
    let (started, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        match request().await {
            Err(error) if error.may_pass() && started.elapsed() < PATIENCE => {
                backoff.pause(&error).await;
            }
            outcome => return outcome,
        }
    }
}
