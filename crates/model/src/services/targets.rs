//! A set of endpoints, held as one part for each slice. Two versions share the parts of the slices
//! that did not change, so comparing them costs no more than reading those that did.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

/// In order, with none twice.
pub(super) type Part = Arc<[SocketAddr]>;

#[derive(Clone, Debug)]
pub struct Targets(Parts);

/// Most Services have one slice, and there are many Services.
#[derive(Clone, Debug)]
enum Parts {
    One(Part),
    Several(Arc<[Part]>),
}

pub(super) fn part(targets: impl Iterator<Item = SocketAddr>) -> Part {
    let mut targets: Vec<_> = targets.collect();
    if targets.is_empty() {
        return Part::default();
    }
    targets.sort_unstable();
    targets.dedup();
    targets.into()
}

impl Default for Targets {
    fn default() -> Self {
        Targets(Parts::One(Part::default()))
    }
}

impl FromIterator<SocketAddr> for Targets {
    fn from_iter<I: IntoIterator<Item = SocketAddr>>(targets: I) -> Self {
        Targets(Parts::One(part(targets.into_iter())))
    }
}

impl PartialEq for Targets {
    fn eq(&self, other: &Self) -> bool {
        let (these, those) = (self.parts(), other.parts());
        let is_same = |(this, that)| Arc::ptr_eq(this, that) || this == that;
        these.len() == those.len() && these.iter().zip(those).all(is_same)
    }
}

impl Targets {
    pub(super) fn of<'a>(parts: impl Iterator<Item = &'a Part>) -> Targets {
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).cloned().collect();
        match &parts[..] {
            [] => Targets::default(),
            [only] => Targets(Parts::One(only.clone())),
            _ => Targets(Parts::Several(parts.into())),
        }
    }

    fn parts(&self) -> &[Part] {
        match &self.0 {
            Parts::One(part) => std::slice::from_ref(part),
            Parts::Several(parts) => parts,
        }
    }

    /// An endpoint that is in two slices counts twice.
    pub fn mentions(&self) -> usize {
        self.parts().iter().map(|part| part.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.parts().iter().all(|part| part.is_empty())
    }

    pub fn contains(&self, target: SocketAddr) -> bool {
        let has = |part: &Part| part.binary_search(&target).is_ok();
        self.parts().iter().any(has)
    }

    /// Each once.
    pub fn in_order(&self) -> Arc<[SocketAddr]> {
        match &self.0 {
            Parts::One(part) => part.clone(),
            Parts::Several(parts) => part(parts.iter().flat_map(|part| part.iter().copied())),
        }
    }

    /// For each endpoint that differs, how many more slices have it now.
    pub fn changes_since(&self, before: &Targets) -> BTreeMap<SocketAddr, i32> {
        let mut changes = BTreeMap::new();
        if self == before {
            return changes;
        }
        if let (Parts::One(now), Parts::One(before)) = (&self.0, &before.0) {
            for (these, those, step) in [(now, before, 1), (before, now, -1)] {
                let own = these.iter().filter(|it| those.binary_search(it).is_err());
                changes.extend(own.map(|target| (*target, step)));
            }
            return changes;
        }
        for (these, those, step) in [(self, before, 1), (before, self, -1)] {
            let shared: HashSet<_> = those.parts().iter().map(|part| part.as_ptr()).collect();
            let is_own = |part: &&Part| !shared.contains(&part.as_ptr());
            for target in these.parts().iter().filter(is_own).flat_map(|part| &**part) {
                *changes.entry(*target).or_default() += step;
            }
        }
        changes.retain(|_, change| *change != 0);
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_that_moves_between_slices_is_no_change() {
        let at = |port| SocketAddr::from(([10, 0, 0, 1], port));
        let [kept, a, b, c, d] = [&[1, 2][..], &[3, 4], &[5], &[3, 1], &[4, 6]]
            .map(|ports| part(ports.iter().copied().map(at)));
        let before = Targets::of([&kept, &a, &b].into_iter());
        let now = Targets::of([&c, &kept, &d].into_iter());
        assert_eq!(
            now.changes_since(&before),
            [(at(1), 1), (at(5), -1), (at(6), 1)].into()
        );
        assert_eq!(*now.in_order(), [1, 2, 3, 4, 6].map(at));
        assert!(now.contains(at(6)) && !now.contains(at(5)));
    }
}
