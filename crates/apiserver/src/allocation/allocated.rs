//! A set of numbers, kept as runs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// The number after a run is always free, so finding a free one takes two look-ups at most,
/// however full the range is, and an IPv6 range costs no more than a small one.
#[derive(Clone, Debug, Default)]
pub struct Allocated {
    /// First to last number of each run. No two runs touch.
    runs: BTreeMap<u128, u128>,
}

impl Allocated {
    fn run_of(&self, number: u128) -> Option<(u128, u128)> {
        let (first, last) = self.runs.range(..=number).next_back()?;
        (number <= *last).then_some((*first, *last))
    }

    pub fn contains(&self, number: u128) -> bool {
        self.run_of(number).is_some()
    }

    pub fn insert(&mut self, number: u128) {
        if self.contains(number) {
            return;
        }
        let before = number
            .checked_sub(1)
            .and_then(|previous| self.run_of(previous));
        let after = number
            .checked_add(1)
            .and_then(|next| self.runs.remove(&next));
        self.runs.insert(
            before.map_or(number, |(first, _)| first),
            after.unwrap_or(number),
        );
    }

    pub fn remove(&mut self, number: u128) {
        let Some((first, last)) = self.run_of(number) else {
            return;
        };
        self.runs.remove(&first);
        if first < number {
            self.runs.insert(first, number - 1);
        }
        if number < last {
            self.runs.insert(number + 1, last);
        }
    }

    /// The taken numbers within `range`, in order.
    pub fn within(&self, range: RangeInclusive<u128>) -> impl Iterator<Item = u128> {
        let (low, high) = range.into_inner();
        let start = self.run_of(low).map_or(low, |(first, _)| first);
        self.runs
            .range(start..)
            .take_while(move |(first, _)| **first <= high)
            .flat_map(move |(first, last)| low.max(*first)..=high.min(*last))
    }

    /// The first free number from a random place in `band`, so that a freed one is not soon reused.
    pub fn any_free(&self, band: RangeInclusive<u128>) -> Option<u128> {
        if band.is_empty() {
            return None;
        }
        let free_from = |number| match self.run_of(number) {
            None => Some(number),
            Some((_, last)) => last.checked_add(1).filter(|next| band.contains(next)),
        };
        free_from(fastrand::u128(band.clone())).or_else(|| free_from(*band.start()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn runs_behave_as_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut taken, mut plain) = (Allocated::default(), BTreeSet::new());
        for _ in 0..5000 {
            let number = random.u128(0..24);
            if random.u8(0..4) > 0 {
                taken.insert(number);
                plain.insert(number);
            } else {
                taken.remove(number);
                plain.remove(&number);
            }
            assert!(taken.within(5..=12).eq(plain.range(5..=12).copied()));
            match taken.any_free(5..=12) {
                Some(free) => assert!((5..=12).contains(&free) && !plain.contains(&free)),
                None => assert_eq!(plain.range(5..=12).count(), 8),
            }
        }
    }
}
