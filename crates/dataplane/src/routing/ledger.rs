//! Who wants which entry, and what the kernel has. Nothing here touches the kernel.
//!
//! Several owners may want entries with one key, as two Nodes with one address do. The kernel gets
//! one of them, and the next when that goes, so that no owner replaces or removes another's entry.

use std::collections::HashMap;

use super::entries::{Entry, Key};

/// What an entry is there for. An owner's entries are worked out together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Node,
    Peer(String),
    /// By the name of its link.
    Pod(String),
}

#[derive(Clone, Copy, PartialEq)]
struct Claim {
    entry: Entry,
    /// It is this node's or a local pod's, and so wins over a peer's.
    is_local: bool,
}

#[derive(Debug, PartialEq)]
pub enum Write {
    /// Replaces the entry with the same key. Deleting that first would lose packets.
    Set(Entry),
    Delete(Entry),
}

#[derive(Default)]
pub struct Ledger {
    owned: HashMap<Owner, Vec<Entry>>,
    claims: HashMap<Key, Vec<Claim>>,
    in_kernel: HashMap<Key, Entry>,
    /// The keys at which the kernel may differ, in the order in which to write them.
    pending: Vec<Key>,
}

impl Ledger {
    /// For a kernel that has these entries, which no one has claimed yet.
    pub fn new(found: &[Entry]) -> Self {
        Ledger {
            in_kernel: found.iter().map(|entry| (entry.key(), *entry)).collect(),
            ..Ledger::default()
        }
    }

    pub fn set(&mut self, owner: Owner, entries: Vec<Entry>) {
        let is_local = !matches!(owner, Owner::Peer(_));
        for &entry in &entries {
            let claims = self.claims.entry(entry.key());
            let claims = claims.or_insert_with(|| Vec::with_capacity(1));
            claims.push(Claim { entry, is_local });
            self.pending.push(entry.key());
        }
        // The new entries are written before the old ones are deleted.
        for entry in self.owned.remove(&owner).unwrap_or_default() {
            self.withdraw(Claim { entry, is_local });
        }
        if !entries.is_empty() {
            self.owned.insert(owner, entries);
        }
    }

    fn withdraw(&mut self, claim: Claim) {
        let key = claim.entry.key();
        if let Some(claims) = self.claims.get_mut(&key) {
            if let Some(place) = claims.iter().position(|other| *other == claim) {
                claims.swap_remove(place);
            }
            if claims.is_empty() {
                self.claims.remove(&key);
            }
        }
        self.pending.push(key);
    }

    /// Among equals, the entry that the kernel has stays.
    pub fn wanted(&self, key: &Key) -> Option<Entry> {
        let rank = |claim: &&Claim| {
            (
                claim.is_local,
                self.in_kernel.get(key) == Some(&claim.entry),
            )
        };
        Some(self.claims.get(key)?.iter().max_by_key(rank)?.entry)
    }

    /// Whether the owner has entries, and the kernel has them all.
    pub fn is_installed(&self, owner: &Owner) -> bool {
        let is_in_kernel = |entry: &Entry| self.in_kernel.get(&entry.key()) == Some(entry);
        let entries = self.owned.get(owner);
        entries.is_some_and(|entries| entries.iter().all(is_in_kernel))
    }

    /// For when the kernel may have dropped the owner's entries.
    pub fn forget_installed(&mut self, owner: &Owner) {
        for entry in self.owned.get(owner).into_iter().flatten() {
            self.in_kernel.remove(&entry.key());
        }
    }

    pub fn take_pending(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.pending)
    }

    /// `None` if the kernel is right at this key.
    pub fn write_for(&self, key: &Key) -> Option<Write> {
        match (self.wanted(key), self.in_kernel.get(key).copied()) {
            (wanted, found) if wanted == found => None,
            (Some(wanted), _) => Some(Write::Set(wanted)),
            (None, found) => found.map(Write::Delete),
        }
    }

    pub fn note_written(&mut self, write: &Write) {
        match write {
            Write::Set(entry) => self.in_kernel.insert(entry.key(), *entry),
            Write::Delete(entry) => self.in_kernel.remove(&entry.key()),
        };
    }
}

#[cfg(test)]
mod tests {
    use marline_netlink::route::{NextHop, Route};

    use super::*;

    fn by_link(link: u32) -> Entry {
        let destination = "10.244.0.1/32".parse().unwrap();
        Entry::Route(Route::new(destination, NextHop::Link(link), 0))
    }

    #[test]
    fn no_owner_replaces_or_removes_the_entry_of_another() {
        let (pod, peer) = (Owner::Pod("p".into()), |name: &str| {
            Owner::Peer(name.into())
        });
        let mut ledger = Ledger::default();
        for (owner, link, expected) in [
            (peer("a"), Some(1), Some(Write::Set(by_link(1)))),
            (peer("b"), Some(2), None),
            (peer("a"), Some(1), None),
            (pod.clone(), Some(3), Some(Write::Set(by_link(3)))),
            (peer("a"), None, None),
            (peer("c"), Some(2), None),
            (pod, None, Some(Write::Set(by_link(2)))),
            (peer("b"), None, None),
            (peer("c"), None, Some(Write::Delete(by_link(2)))),
        ] {
            ledger.set(owner.clone(), link.map(by_link).into_iter().collect());
            let pending = ledger.take_pending();
            let write = pending.iter().find_map(|key| ledger.write_for(key));
            assert_eq!(write, expected, "{owner:?} {link:?}");
            write.inspect(|write| ledger.note_written(write));
        }
    }
}
