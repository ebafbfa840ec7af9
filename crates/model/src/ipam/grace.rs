//! Grace periods: something is acted on only once it has been a candidate for long enough.

use std::collections::BTreeMap;
use std::time::Instant;

pub struct GraceTimers<K> {
    deadlines: BTreeMap<K, Instant>,
}

impl<K> Default for GraceTimers<K> {
    fn default() -> Self {
        GraceTimers {
            deadlines: BTreeMap::new(),
        }
    }
}

impl<K: Ord + Clone> GraceTimers<K> {
    /// Starts a timer for each new candidate, and stops those of all that are no longer listed.
    pub fn track(
        &mut self,
        candidates: impl IntoIterator<Item = K>,
        mut deadline: impl FnMut() -> Instant,
    ) {
        let old = std::mem::take(&mut self.deadlines);
        for key in candidates {
            let kept = old.get(&key).copied();
            self.deadlines
                .insert(key, kept.unwrap_or_else(&mut deadline));
        }
    }

    pub fn expired(&self, now: Instant) -> Vec<K> {
        let expired = self.deadlines.iter().filter(|(_, due)| **due <= now);
        expired.map(|(key, _)| key.clone()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.deadlines.is_empty()
    }
}
