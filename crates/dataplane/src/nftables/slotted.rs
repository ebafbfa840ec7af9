//! Reads a map whose keys are a frontend and a slot number, without a dump.
//!
//! A frontend's slots count up from zero, so they can be found by asking for one after the other.
//! What that misses has no frontend or lies beyond a gap, and no packet is sent to it.

use std::collections::HashMap;

use marline_netlink::Error;
use marline_netlink::nftables::{Datum, Element, Field, Nftables, Set, TableId};

use super::tracked_set::TrackedSet;

/// The part of the key before the slot. `None` if the set has no slots.
pub fn frontend_fields(set: &Set) -> Option<&[Field]> {
    match set.key {
        [frontend @ .., Field::Random(_)] => Some(frontend),
        _ => None,
    }
}

/// Finds the desired elements of `map`, and any further slots of these frontends.
pub fn read<'a>(
    kernel: &mut Nftables,
    table: &TableId,
    map: &TrackedSet,
    frontends: impl Iterator<Item = &'a Datum>,
) -> Result<Vec<Element>, Error> {
    let desired: Vec<_> = map.keys().collect();
    let mut found = kernel.look_up(table, &map.set.name, &desired)?;
    let next_undesired = |frontend: &'a Datum, from: u32| {
        let mut keys = (from..).map(|slot| (frontend.clone().number(slot), (frontend, slot)));
        keys.find(|(key, _)| !map.contains(key))
    };
    let mut next: HashMap<_, _> = frontends.filter_map(|it| next_undesired(it, 0)).collect();
    while !next.is_empty() {
        let keys: Vec<_> = next.keys().collect();
        let surplus = kernel.look_up(table, &map.set.name, &keys)?;
        let places = surplus.iter().filter_map(|(key, _)| next.get(key));
        next = places
            .filter_map(|(frontend, slot)| next_undesired(frontend, slot + 1))
            .collect();
        found.extend(surplus);
    }
    Ok(found)
}
