//! Pauses between attempts.

use std::time::Duration;

use crate::error::ApiError;

/// The first pause is up to 40 ms, so the longest is about five seconds.
const MAX_DOUBLINGS: u32 = 8;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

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
        let asked = match error {
            ApiError::Refused { retry_after, .. } => retry_after.unwrap_or_default(),
            _ => Duration::ZERO,
        };
        tokio::time::sleep(self.next_pause() + asked.min(MAX_RETRY_AFTER)).await;
    }
}
