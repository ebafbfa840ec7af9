//! What readers see: the committed objects and their recent history.
//!
//! A watcher is only a position in that history. One that falls behind it costs no memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Change, Object, Objects, State};
use crate::kind::Kind;
use crate::selector::Selection;
use crate::status::StatusError;

/// History is bounded for each kind, so that a busy kind does not expire a quiet one's watches.
const MAX_CHANGES: usize = 10_000;
const MAX_HISTORY_BYTES: usize = 8 << 20;

pub struct View {
    pub revision: u64,
    kinds: BTreeMap<Kind, Collection>,
}

#[derive(Default)]
struct Collection {
    objects: Objects,
    history: VecDeque<Change>,
    history_bytes: usize,
    /// Every change after this revision is in `history`.
    horizon: u64,
}

fn size_in_history(change: &Change) -> usize {
    change
        .versions()
        .map(|object| object.json.len())
        .max()
        .unwrap_or(0)
}

impl View {
    pub fn new(state: &State) -> View {
        let collection = |kind| Collection {
            objects: state.objects(kind).clone(),
            history: VecDeque::new(),
            history_bytes: 0,
            horizon: state.revision,
        };
        View {
            revision: state.revision,
            kinds: state
                .kinds
                .iter()
                .map(|kind| (kind, collection(kind)))
                .collect(),
        }
    }

    pub fn record(&mut self, change: Change) {
        self.revision = change.revision;
        let collection = self.kinds.entry(change.kind).or_default();
        collection
            .objects
            .set(&change.object().key, change.new.clone());
        collection.history_bytes += size_in_history(&change);
        collection.history.push_back(change);
        while (collection.history.len() > MAX_CHANGES
            || collection.history_bytes > MAX_HISTORY_BYTES)
            && let Some(oldest) = collection.history.pop_front()
        {
            collection.history_bytes -= size_in_history(&oldest);
            collection.horizon = oldest.revision;
        }
    }

    pub fn get(&self, kind: Kind, key: &str) -> Option<Arc<Object>> {
        self.kinds[&kind].objects.get(key).cloned()
    }

    pub fn changes_after(
        &self,
        kind: Kind,
        revision: u64,
    ) -> Result<impl Iterator<Item = &Change>, StatusError> {
        let Collection {
            history, horizon, ..
        } = &self.kinds[&kind];
        if revision < *horizon {
            return Err(StatusError::expired(format!(
                "too old resource version: {revision} ({horizon})"
            )));
        }
        if revision > self.revision {
            return Err(StatusError::expired(format!(
                "resource version {revision} is not from this store, which is at {}",
                self.revision
            )));
        }
        Ok(history.range(history.partition_point(|change| change.revision <= revision)..))
    }

    /// The objects in the selection's namespace as they were at `revision`, from the key after
    /// `after`. The caller applies the selectors, which can be slow, once it has let go of the
    /// view.
    pub fn snapshot(
        &self,
        selection: &Selection,
        revision: u64,
        after: &str,
    ) -> Result<Vec<Arc<Object>>, StatusError> {
        let mut earlier = BTreeMap::new();
        for change in self.changes_after(selection.kind, revision)? {
            earlier.entry(&*change.object().key).or_insert(&change.old);
        }
        let current = self.kinds[&selection.kind]
            .objects
            .scan(&selection.prefix, after);
        let mut objects: Vec<_> = current
            .filter(|object| object.revision <= revision)
            .cloned()
            .collect();
        if !earlier.is_empty() {
            let in_range = |object: &&Arc<Object>| {
                object.key.starts_with(&selection.prefix) && *object.key > *after
            };
            objects.extend(earlier.into_values().flatten().filter(in_range).cloned());
            objects.sort_by(|a, b| a.key.cmp(&b.key));
        }
        Ok(objects)
    }
}
