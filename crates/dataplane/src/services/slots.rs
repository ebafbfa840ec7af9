//! Gives each endpoint of a frontend a slot: its number in the endpoint map. The numbers have no
//! gaps, so that a random one below their count always finds an endpoint.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use marline_model::services::Targets;

use crate::nftables::Change;

/// Up to this many endpoints take their slots in sorted order, which needs no memory and is the
/// same after a restart. Beyond it each keeps its slot, so that one change rewrites two elements
/// and not half of them.
const MAX_SORTED_SLOTS: usize = 32;

pub enum Slots {
    Sorted(Arc<[SocketAddr]>),
    Stable(Box<Stable>),
}

#[derive(Default)]
pub struct Stable {
    order: Vec<SocketAddr>,
    places: HashMap<SocketAddr, Place>,
}

struct Place {
    slot: usize,
    /// How many EndpointSlices have the endpoint.
    slices: i32,
}

/// Is told that an endpoint takes a slot, or leaves it.
type OnChange<'a> = &'a mut dyn FnMut(usize, SocketAddr, Change);

impl Default for Slots {
    fn default() -> Self {
        Slots::Sorted(Arc::default())
    }
}

impl Slots {
    pub fn order(&self) -> &[SocketAddr] {
        match self {
            Slots::Sorted(order) => order,
            Slots::Stable(stable) => &stable.order,
        }
    }

    /// `before` is what the last call had as `now`. With `keep_slots`, even a few endpoints each
    /// keep theirs.
    pub fn update(
        &mut self,
        before: &Targets,
        now: &Targets,
        keep_slots: bool,
        on_change: OnChange,
    ) {
        let most_sorted = if keep_slots { 1 } else { MAX_SORTED_SLOTS };
        if now.mentions() <= most_sorted {
            return self.replace(now.in_order(), on_change);
        }
        if let Slots::Stable(stable) = self {
            return stable.update(before, now, on_change);
        }
        self.replace(Arc::default(), on_change);
        let mut stable = Box::<Stable>::default();
        stable.update(&Targets::default(), now, on_change);
        *self = Slots::Stable(stable);
    }

    fn replace(&mut self, now: Arc<[SocketAddr]>, on_change: OnChange) {
        let before = self.order();
        for slot in 0..before.len().max(now.len()) {
            let (old, new) = (before.get(slot), now.get(slot));
            if old != new {
                if let Some(target) = old {
                    on_change(slot, *target, Change::Remove);
                }
                if let Some(target) = new {
                    on_change(slot, *target, Change::Add);
                }
            }
        }
        *self = Slots::Sorted(now);
    }
}

impl Stable {
    /// New endpoints are appended first. Then the last endpoint moves into each slot that is freed.
    fn update(&mut self, before: &Targets, now: &Targets, on_change: OnChange) {
        let mut gone = Vec::new();
        for (target, change) in now.changes_since(before) {
            let place = self.places.entry(target).or_insert_with(|| {
                on_change(self.order.len(), target, Change::Add);
                self.order.push(target);
                Place {
                    slot: self.order.len() - 1,
                    slices: 0,
                }
            });
            place.slices += change;
            if place.slices == 0 {
                gone.push(target);
            }
        }
        for target in gone {
            let Some(Place { slot, .. }) = self.places.remove(&target) else {
                continue;
            };
            on_change(slot, self.order.swap_remove(slot), Change::Remove);
            if let Some(moved) = self.order.get(slot) {
                on_change(self.order.len(), *moved, Change::Remove);
                on_change(slot, *moved, Change::Add);
                self.places
                    .entry(*moved)
                    .and_modify(|place| place.slot = slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn the_map_has_each_endpoint_once_and_a_large_one_is_barely_touched() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut wanted, mut map) = (BTreeSet::<SocketAddr>::new(), BTreeMap::new());
        let (mut slots, mut before, mut large_steps) = (Slots::default(), Targets::default(), 0);
        for step in 0..4000 {
            // It changes seldom, as it does for a Service that gains or loses ports.
            let keep_slots = step / 500 % 2 == 1;
            let toggles = if random.u8(0..5) == 0 { 20 } else { 1 };
            for _ in 0..toggles {
                let toggled = ([10, 0, 0, 1], random.u16(0..70)).into();
                if !wanted.remove(&toggled) {
                    wanted.insert(toggled);
                }
            }
            let (now, old_map): (Targets, _) = (wanted.iter().copied().collect(), map.clone());
            slots.update(&before, &now, keep_slots, &mut |slot, target, change| {
                let present = change == Change::Add;
                let old = if present {
                    map.insert(slot, target)
                } else {
                    map.remove(&slot)
                };
                assert_eq!(old, (!present).then_some(target));
            });
            assert!(map.keys().copied().eq(0..wanted.len()) && map.values().eq(slots.order()));
            assert_eq!(map.values().copied().collect::<BTreeSet<_>>(), wanted);
            let is_large = before.mentions().min(wanted.len()) > MAX_SORTED_SLOTS;
            if toggles == 1 && (is_large || keep_slots && step % 500 > 0) {
                let rewritten = map.iter().zip(&old_map).filter(|(new, old)| new != old);
                assert!(rewritten.count() <= 1);
                large_steps += 1;
            }
            before = now;
        }
        assert!(large_steps > 100);
    }
}
