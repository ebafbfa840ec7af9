//! One copy of each word that many objects repeat, such as the names of nodes and ports.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

thread_local! {
    static WORDS: RefCell<HashSet<Arc<str>>> = RefCell::default();
}

pub fn intern(word: &str) -> Arc<str> {
    WORDS.with_borrow_mut(|words| {
        if let Some(known) = words.get(word) {
            return known.clone();
        }
        // Words that no one uses any more go when the set is full. Leaving room keeps that rare.
        if words.len() == words.capacity() {
            words.retain(|known| Arc::strong_count(known) > 1);
            words.reserve(words.len());
        }
        let new = Arc::from(word);
        words.insert(Arc::clone(&new));
        new
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_in_use_stays_shared_while_unused_ones_go() {
        let kept = intern("worker");
        (0..10_000).for_each(|number| drop(intern(&format!("gone-{number}"))));
        assert!(Arc::ptr_eq(&kept, &intern("worker")));
        assert!(WORDS.with_borrow(HashSet::len) < 100);
    }
}
