//! Sets of addresses or of ports, held as the intervals that they cover.

use std::net::IpAddr;

use ipnet::IpNet;

/// An address or a port. No address of one family is next to one of the other.
pub trait Point: Copy + Ord {
    fn next(self) -> Option<Self>;
    fn previous(self) -> Option<Self>;
}

impl Point for u16 {
    fn next(self) -> Option<Self> {
        self.checked_add(1)
    }

    fn previous(self) -> Option<Self> {
        self.checked_sub(1)
    }
}

impl Point for IpAddr {
    fn next(self) -> Option<Self> {
        Some(match self {
            IpAddr::V4(address) => IpAddr::V4(address.to_bits().checked_add(1)?.into()),
            IpAddr::V6(address) => IpAddr::V6(address.to_bits().checked_add(1)?.into()),
        })
    }

    fn previous(self) -> Option<Self> {
        Some(match self {
            IpAddr::V4(address) => IpAddr::V4(address.to_bits().checked_sub(1)?.into()),
            IpAddr::V6(address) => IpAddr::V6(address.to_bits().checked_sub(1)?.into()),
        })
    }
}

/// Each interval is its first and its last point. They are in order, and no two overlap or touch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Intervals<T>(Vec<(T, T)>);

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Intervals(Vec::new())
    }
}

/// The union of any intervals. One that ends before it starts is empty.
impl<T: Point> FromIterator<(T, T)> for Intervals<T> {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(intervals: I) -> Self {
        let mut all: Vec<_> = intervals.into_iter().collect();
        all.retain(|(first, last)| first <= last);
        all.sort_unstable();
        all.dedup_by(|(first, last), (_, end)| {
            let joins = first <= end || end.next() == Some(*first);
            if joins {
                *end = (*last).max(*end);
            }
            joins
        });
        Intervals(all)
    }
}

impl<T: Point> Intervals<T> {
    pub fn as_slice(&self) -> &[(T, T)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, point: T) -> bool {
        let index = self.0.partition_point(|(_, last)| *last < point);
        self.0.get(index).is_some_and(|(first, _)| *first <= point)
    }
}

/// What an ipBlock's exceptions leave of its range. An exception may reach beyond the range.
pub(super) fn of_block(range: IpNet, except: &[IpNet]) -> Vec<(IpAddr, IpAddr)> {
    let ends = |net: &IpNet| (net.network(), net.broadcast());
    let (mut start, end) = ends(&range);
    let holes: Intervals<_> = except.iter().map(ends).collect();
    let mut left = Vec::new();
    for (first, last) in holes.0 {
        if last < start || end < first {
            continue;
        }
        if let Some(before) = first.previous().filter(|before| start <= *before) {
            left.push((start, before));
        }
        match last.next().filter(|after| *after <= end) {
            Some(after) => start = after,
            None => return left,
        }
    }
    left.push((start, end));
    left
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::nth;

    #[test]
    fn the_intervals_hold_what_the_blocks_do() {
        let mut random = fastrand::Rng::with_seed(9);
        let spaces = [
            "0.0.0.0/26",
            "255.255.255.192/26",
            "::/122",
            "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffc0/122",
        ]
        .map(|text| text.parse::<IpNet>().unwrap());
        let net = |random: &mut fastrand::Rng| {
            let space = spaces[random.usize(..spaces.len())];
            let length = space.max_prefix_len() - random.u8(0..7);
            IpNet::new_assert(nth(space, random.u128(0..64)).unwrap(), length)
        };
        for _ in 0..300 {
            let block = |_| {
                let except: Vec<_> = (0..random.u8(0..12)).map(|_| net(&mut random)).collect();
                (net(&mut random), except)
            };
            let blocks: Vec<_> = (0..6).map(block).collect();
            let parts = blocks.iter().flat_map(|it| of_block(it.0, &it.1));
            let found: Intervals<_> = parts.collect();
            for address in spaces
                .iter()
                .flat_map(|it| (0..64).filter_map(|n| nth(*it, n)))
            {
                let expected = blocks.iter().any(|(range, except)| {
                    range.contains(&address) && !except.iter().any(|it| it.contains(&address))
                });
                assert_eq!(found.contains(address), expected, "{address}: {blocks:?}");
            }
            for pair in found.0.windows(2) {
                assert!(pair[0].1 < pair[1].0 && pair[0].1.next() != Some(pair[1].0));
            }
        }
    }
}
