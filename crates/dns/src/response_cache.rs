//! Replies from the cluster's zone, kept as bytes for when the very same query comes again.
//! Decoding and encoding are a third of a query's cost.

use std::collections::HashMap;

/// Past this, all go at once. With the limit on their size, they take 4 MiB at most.
const MAX_ENTRIES: usize = 8192;
const MAX_BYTES: usize = 400;
const ID_BYTES: usize = 2;

#[derive(Default)]
pub struct ResponseCache {
    /// The zone's, when these were made.
    version: u64,
    /// By the query without its ID.
    replies: HashMap<Box<[u8]>, Vec<u8>>,
}

impl ResponseCache {
    pub fn get(&mut self, version: u64, query: &[u8]) -> Option<&[u8]> {
        if std::mem::replace(&mut self.version, version) != version {
            self.replies = HashMap::new();
        }
        let (id, rest) = query.split_at_checked(ID_BYTES)?;
        let reply = self.replies.get_mut(rest)?;
        reply[..ID_BYTES].copy_from_slice(id);
        Some(reply)
    }

    /// Call it after a `get` that found nothing. Several answers are shuffled each time, and so not
    /// kept.
    pub fn keep(&mut self, query: &[u8], reply: &[u8]) {
        let has_one_order = matches!(reply.get(6..8), Some([0, 0 | 1]));
        if let Some(rest) = query
            .get(ID_BYTES..)
            .filter(|_| has_one_order && query.len() + reply.len() <= MAX_BYTES)
        {
            if self.replies.len() == MAX_ENTRIES {
                self.replies.clear();
            }
            self.replies.insert(rest.into(), reply.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_gets_the_new_id_and_lasts_until_the_zone_changes() {
        let mut responses = ResponseCache::default();
        responses.keep(&[1, 1, 7], &[1, 1, 0, 0, 0, 1, 0, 1]);
        responses.keep(&[1, 1, 8], &[1, 1, 0, 0, 0, 1, 0, 2]);
        assert_eq!(
            responses.get(0, &[5, 6, 7]),
            Some(&[5, 6, 0, 0, 0, 1, 0, 1][..])
        );
        assert_eq!(responses.get(0, &[5, 6, 8]), None);
        assert_eq!(responses.get(1, &[5, 6, 7]), None);
    }
}
