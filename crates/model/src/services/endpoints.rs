//! Which endpoints get new connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use super::NodeView;
use super::targets::{Part, Targets, part};
use crate::objects::{Endpoint, EndpointExtra, Slice};

/// The endpoints that one EndpointSlice has for one port, as one node sees it.
pub struct SliceEndpoints {
    all: ByState,
    local: ByState,
    /// The ready ones whose hints name this node. `None` if a ready one has no node hints.
    for_this_node: Option<Group>,
    /// Likewise for this zone.
    for_this_zone: Option<Group>,
}

struct ByState {
    ready: Group,
    /// Shutting down, and still serving.
    draining: Group,
}

struct Group {
    members: Part,
    /// Those of them that name no node.
    unplaced: Part,
}

/// The groups that get the traffic, one from each slice.
pub struct Chosen<'a>(Vec<&'a Group>);

impl Chosen<'_> {
    pub fn targets(&self) -> Targets {
        Targets::of(self.0.iter().map(|group| &group.members))
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(|group| group.members.is_empty())
    }
}

impl SliceEndpoints {
    fn of(endpoints: &[Endpoint], port: u16, node: &NodeView) -> SliceEndpoints {
        let pick = |wanted: &dyn Fn(&Endpoint) -> bool| {
            let picked = endpoints.iter().filter(|endpoint| wanted(endpoint));
            let target = |endpoint: &Endpoint| SocketAddr::new(endpoint.address, port);
            Group {
                members: part(picked.clone().map(target)),
                unplaced: part(picked.filter(|one| one.node.is_none()).map(target)),
            }
        };
        let by_state = |within: &dyn Fn(&Endpoint) -> bool| ByState {
            ready: pick(&|one| one.ready && within(one)),
            draining: pick(&|one| one.serving && one.terminating && within(one)),
        };
        let hinted = |hints: fn(&EndpointExtra) -> &Vec<String>, here: &str| {
            let has = |one: &Endpoint, test: &dyn Fn(&str) -> bool| {
                let mut all = one.extra.as_deref().into_iter().flat_map(hints);
                all.any(|hint| test(hint))
            };
            let complete = endpoints
                .iter()
                .all(|one| !one.ready || has(one, &|_| true));
            complete.then(|| pick(&|one| one.ready && has(one, &|hint| hint == here)))
        };
        let zone = node.zone.as_deref();
        SliceEndpoints {
            all: by_state(&|_| true),
            local: by_state(&|one| one.is_on(&node.name)),
            for_this_node: hinted(|extra| &extra.for_nodes, &node.name),
            for_this_zone: zone.and_then(|zone| hinted(|extra| &extra.for_zones, zone)),
        }
    }
}

/// What one Service's slices hold, by each slice's address in memory and the target port, so that
/// a change reads only its own slice. It is valid for one `NodeView`.
#[derive(Default)]
pub struct SliceCache(HashMap<(usize, u16), (Weak<Slice>, Arc<SliceEndpoints>)>);

impl SliceCache {
    pub fn forget_replaced_slices(&mut self) {
        self.0.retain(|_, (slice, _)| slice.strong_count() > 0);
    }

    pub fn get(&mut self, slice: &Arc<Slice>, port: u16, node: &NodeView) -> Arc<SliceEndpoints> {
        // The weak reference keeps another slice from getting this address.
        let known = self.0.entry((Arc::as_ptr(slice).addr(), port));
        let read = || Arc::new(SliceEndpoints::of(&slice.endpoints, port, node));
        let (_, endpoints) = known.or_insert_with(|| (Arc::downgrade(slice), read()));
        endpoints.clone()
    }
}

/// The ready ones, or failing that those that drain.
fn usable(slices: &[Arc<SliceEndpoints>], which: fn(&SliceEndpoints) -> &ByState) -> Chosen<'_> {
    let ready = Chosen(slices.iter().map(|slice| &which(slice).ready).collect());
    if ready.is_empty() {
        Chosen(slices.iter().map(|slice| &which(slice).draining).collect())
    } else {
        ready
    }
}

pub fn local(slices: &[Arc<SliceEndpoints>]) -> Chosen<'_> {
    usable(slices, |slice| &slice.local)
}

/// Hints narrow the choice only if every ready endpoint has them and some point here.
pub fn cluster_wide(slices: &[Arc<SliceEndpoints>]) -> Chosen<'_> {
    let narrowed = |hinted: fn(&SliceEndpoints) -> Option<&Group>| {
        let groups: Option<Vec<_>> = slices.iter().map(|slice| hinted(slice)).collect();
        groups.map(Chosen).filter(|near| !near.is_empty())
    };
    narrowed(|slice| slice.for_this_node.as_ref())
        .or_else(|| narrowed(|slice| slice.for_this_zone.as_ref()))
        .unwrap_or_else(|| usable(slices, |slice| &slice.all))
}

/// The chosen ones that are on this node, or may be.
pub fn nearby(wide: &Chosen, local: &Chosen) -> Targets {
    let unplaced = wide.0.iter().map(|group| &group.unplaced);
    Targets::of(unplaced.chain(local.0.iter().map(|group| &group.members)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Letters: ready, terminating but serving, on this node; hinted for this zone or another,
    /// and for this node or another.
    fn endpoint(traits: &str) -> Endpoint {
        let hints = |pairs: [(char, &str); 2]| {
            pairs
                .iter()
                .filter(|(letter, _)| traits.contains(*letter))
                .map(|(_, hint)| hint.to_string())
                .collect()
        };
        Endpoint {
            ready: traits.contains('r'),
            serving: traits.contains(['r', 't']),
            terminating: traits.contains('t'),
            node: traits.contains('l').then(|| "here".into()),
            extra: Some(Box::new(EndpointExtra {
                hostname: None,
                for_zones: hints([('z', "zone"), ('y', "other")]),
                for_nodes: hints([('n', "here"), ('m', "other")]),
            })),
            ..Endpoint::ready([10, 0, 0, 1].into())
        }
    }

    #[test]
    fn readiness_comes_first_then_hints() {
        let node = NodeView {
            name: "here".into(),
            zone: Some("zone".into()),
            ..NodeView::default()
        };
        let cases: [(&[&str], &[u8], &[u8]); 8] = [
            (&["r", "rl", "l"], &[0, 1], &[1]),
            (&["r", "tl"], &[0], &[1]),
            (&["t", ""], &[0], &[]),
            (&["rz", "ryl", ""], &[0], &[1]),
            (&["rz", "r"], &[0, 1], &[]),
            (&["ry", "ry"], &[0, 1], &[]),
            (&["rzn", "rzm"], &[0], &[]),
            (&["rzm", "rym"], &[0], &[]),
        ];
        for (traits, wide, near) in cases {
            let numbered = |(index, traits): (u8, &&str)| Endpoint {
                address: [10, 0, 0, index].into(),
                ..endpoint(traits)
            };
            let endpoints: Vec<_> = (0..).zip(traits).map(numbered).collect();
            let at = |indexes: &[u8]| {
                indexes
                    .iter()
                    .map(|index| ([10, 0, 0, *index], 80).into())
                    .collect()
            };
            for slice_size in 1..=3 {
                let slices = endpoints.chunks(slice_size);
                let slices: Vec<_> = slices
                    .map(|slice| Arc::new(SliceEndpoints::of(slice, 80, &node)))
                    .collect();
                assert_eq!(
                    cluster_wide(&slices).targets().in_order(),
                    at(wide),
                    "{traits:?}"
                );
                assert_eq!(local(&slices).targets().in_order(), at(near), "{traits:?}");
            }
        }
    }
}
