//! Merges a burst of notices into one wake-up.

use std::time::Duration;

use tokio::sync::Notify;

#[derive(Default)]
pub struct Debounce(Notify);

impl Debounce {
    pub fn trigger(&self) {
        self.0.notify_one();
    }

    /// Returns `delay` after the first trigger. One that comes after the return is kept for the
    /// next call.
    pub async fn wait(&self, delay: Duration) {
        self.0.notified().await;
        tokio::time::sleep(delay).await;
        // This consumes a trigger that came during the delay, if there was one.
        std::pin::pin!(self.0.notified()).enable();
    }
}
