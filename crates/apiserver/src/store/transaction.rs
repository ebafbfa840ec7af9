//! Changes to the state that stand or fall together.

use std::ops::Deref;
use std::sync::Arc;

use serde_json::Value;

use super::{Object, State};
use crate::kind::Kind;

#[derive(Clone)]
pub struct Change {
    pub kind: Kind,
    pub revision: u64,
    pub old: Option<Arc<Object>>,
    pub new: Option<Arc<Object>>,
}

impl Change {
    /// The object as it is now, or as it was last.
    pub fn object(&self) -> &Arc<Object> {
        self.new
            .as_ref()
            .or(self.old.as_ref())
            .expect("a change has a before or an after")
    }

    pub fn versions(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.old.iter().chain(&self.new)
    }
}

pub struct Transaction<'a> {
    state: &'a mut State,
    pub(super) changes: Vec<Change>,
}

impl Deref for Transaction<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state
    }
}

impl<'a> Transaction<'a> {
    pub fn new(state: &'a mut State) -> Self {
        Transaction {
            state,
            changes: Vec::new(),
        }
    }

    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// Stores a valid object under the next resource version.
    pub fn put(&mut self, kind: Kind, mut value: Value) -> Arc<Object> {
        self.state.revision += 1;
        let revision = self.state.revision;
        value["metadata"]["resourceVersion"] = revision.to_string().into();
        let object = Arc::new(Object::new(kind, revision, &value));
        let old = self.state.set(kind, &object.key, Some(object.clone()));
        self.changes.push(Change {
            kind,
            revision,
            old,
            new: Some(object.clone()),
        });
        object
    }

    pub fn remove(&mut self, kind: Kind, key: &str) {
        if let Some(object) = self.state.get(kind, key) {
            self.state.revision += 1;
            let old = self.state.set(kind, &object.key, None);
            self.changes.push(Change {
                kind,
                revision: self.state.revision,
                old,
                new: None,
            });
        }
    }

    pub fn roll_back(&mut self) {
        for change in self.changes.drain(..).rev() {
            self.state
                .set(change.kind, &change.object().key, change.old.clone());
            self.state.revision = change.revision - 1;
        }
    }
}
