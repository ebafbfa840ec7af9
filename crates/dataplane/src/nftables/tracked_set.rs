//! The desired elements of one set or map, and how the kernel's differ from them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use marline_netlink::nftables::{Datum, Element, Set, SetKind, Value};

/// Elements are reference-counted, since several Services or pods may need the same one.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Add,
    Remove,
}

/// A key, its value in the kernel, and its desired value.
pub type ElementChange<'a> = (&'a Datum, Option<&'a Value>, Option<&'a Value>);

struct Counted {
    value: Value,
    references: u32,
}

pub struct TrackedSet {
    pub set: Set,
    pub wanted: bool,
    pub in_kernel: bool,
    elements: HashMap<Datum, Counted>,
    /// What the kernel has for each key that was edited since the last write.
    edited: HashMap<Datum, Option<Value>>,
}

impl TrackedSet {
    pub fn new(set: Set) -> Self {
        TrackedSet {
            set,
            wanted: true,
            in_kernel: false,
            elements: HashMap::new(),
            edited: HashMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Packets fill a dynamic set, and a set of ranges is always written as a whole.
    pub fn is_compared(&self) -> bool {
        !self.set.is_dynamic() && self.set.kind != SetKind::Ranges
    }

    pub fn keys(&self) -> impl Iterator<Item = &Datum> {
        self.elements.keys()
    }

    /// The keys that the kernel has, and that are to go.
    pub fn surplus_keys(&self) -> impl Iterator<Item = &Datum> {
        self.edited.keys().filter(|key| !self.contains(key))
    }

    pub fn contains(&self, key: &Datum) -> bool {
        self.elements.contains_key(key)
    }

    fn value(&self, key: &Datum) -> Option<&Value> {
        self.elements.get(key).map(|counted| &counted.value)
    }

    /// Adds or removes one reference to an element. The value of the last addition counts.
    pub fn change(&mut self, key: Datum, value: Value, change: Change) {
        if self.in_kernel && !self.edited.contains_key(&key) {
            self.edited.insert(key.clone(), self.value(&key).cloned());
        }
        match (self.elements.entry(key), change) {
            (Entry::Vacant(entry), Change::Add) => {
                entry.insert(Counted {
                    value,
                    references: 1,
                });
            }
            (Entry::Occupied(entry), Change::Add) => {
                let counted = entry.into_mut();
                counted.value = value;
                counted.references += 1;
            }
            (Entry::Occupied(mut entry), Change::Remove) => {
                entry.get_mut().references -= 1;
                if entry.get().references == 0 {
                    entry.remove();
                }
            }
            (Entry::Vacant(_), Change::Remove) => {}
        }
    }

    /// Removes every element, however many references it has.
    pub fn clear(&mut self) {
        for (key, counted) in self.elements.drain() {
            if self.in_kernel {
                self.edited.entry(key).or_insert(Some(counted.value));
            }
        }
    }

    /// What has to be written into an empty set.
    fn all(&self) -> Vec<ElementChange<'_>> {
        let all = self.elements.iter();
        all.map(|(key, counted)| (key, None, Some(&counted.value)))
            .collect()
    }

    /// The first and the last key of each range.
    pub fn ranges(&self) -> Vec<(&Datum, &Datum)> {
        let elements = self.elements.iter();
        let ranges = elements.map(|(first, counted)| match &counted.value {
            Value::KeyEnd(last) => (first, last),
            _ => (first, first),
        });
        ranges.collect()
    }

    /// What has to be written for the kernel's set to equal this one.
    pub fn pending(&self) -> Vec<ElementChange<'_>> {
        if !self.wanted {
            return Vec::new();
        }
        if !self.in_kernel {
            return self.all();
        }
        self.edited
            .iter()
            .map(|(key, old)| (key, old.as_ref(), self.value(key)))
            .filter(|(_, old, new)| old != new)
            .collect()
    }

    /// Records that the kernel has the whole set as it is now, or does not have it at all.
    pub fn assume_in_kernel(&mut self, in_kernel: bool) {
        self.in_kernel = in_kernel;
        // `clear` would keep the capacity of the largest change so far, and every later write would
        // walk it.
        self.edited = HashMap::new();
    }

    /// Records how the elements that were read from the kernel differ from the desired ones.
    pub fn compare(&mut self, found: Vec<Element>) {
        let mut found: HashMap<_, _> = found.into_iter().collect();
        for (key, counted) in &self.elements {
            let value = found.remove(key);
            if value.as_ref() != Some(&counted.value) {
                self.edited.insert(key.clone(), value);
            }
        }
        for (key, value) in found {
            self.edited.insert(key, Some(value));
        }
    }
}
