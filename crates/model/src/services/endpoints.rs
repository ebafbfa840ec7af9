//! Which endpoints get new connections.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};

use super::targets::{Part, Targets, part};
use super::{Entry, NodeView};
use crate::net::IpFamily;
use crate::objects::{Endpoint, EndpointExtra, ServicePort, Slice};

/// The endpoints that one EndpointSlice has for one port, as one node sees it.
pub struct SliceEndpoints {
    all: ByState,
    local: ByState,
    /// The ready ones whose hints name this node. `None` if a ready one has no node hints.
    for_this_node: Option<Part>,
    /// Likewise for this zone.
    for_this_zone: Option<Part>,
    /// Those that name no node.
    unplaced: Part,
}

struct ByState {
    ready: Part,
    /// Shutting down, and still serving.
    draining: Part,
}

impl SliceEndpoints {
    fn of(endpoints: &[Endpoint], port: u16, node: &NodeView) -> SliceEndpoints {
        let pick = |wanted: &dyn Fn(&Endpoint) -> bool| {
            let picked = endpoints.iter().filter(|endpoint| wanted(endpoint));
            part(picked.map(|endpoint| SocketAddr::new(endpoint.address, port)))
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
            unplaced: pick(&|one| one.node.is_none()),
        }
    }
}

/// What one Service's slices hold, by each slice's address in memory and the target port, so that
/// a change reads only its own slice. It is valid for one `NodeView`.
#[derive(Default)]
pub struct SliceCache(HashMap<(usize, u16), (Weak<Slice>, Arc<SliceEndpoints>)>);

impl SliceCache {
    pub fn get(
        &mut self,
        entry: &Entry,
        port: &ServicePort,
        family: IpFamily,
        node: &NodeView,
    ) -> Vec<Arc<SliceEndpoints>> {
        self.0.retain(|_, (slice, _)| slice.strong_count() > 0);
        let endpoints_of = |slice: &Arc<Slice>| {
            let mut ports = slice.ports.iter();
            let target = ports
                .find(|target| target.name == port.name && target.protocol == port.protocol)?;
            // The weak reference keeps another slice from getting this address.
            let known = self.0.entry((Arc::as_ptr(slice).addr(), target.port));
            let read = || Arc::new(SliceEndpoints::of(&slice.endpoints, target.port, node));
            Some(
                known
                    .or_insert_with(|| (Arc::downgrade(slice), read()))
                    .1
                    .clone(),
            )
        };
        let slices = entry.shared_slices().filter(|slice| slice.family == family);
        slices.filter_map(endpoints_of).collect()
    }
}

/// The ready ones, or failing that those that drain.
fn usable(slices: &[Arc<SliceEndpoints>], which: fn(&SliceEndpoints) -> &ByState) -> Targets {
    let ready = Targets::of(slices.iter().map(|slice| &which(slice).ready));
    if ready.is_empty() {
        Targets::of(slices.iter().map(|slice| &which(slice).draining))
    } else {
        ready
    }
}

pub fn local(slices: &[Arc<SliceEndpoints>]) -> Targets {
    usable(slices, |slice| &slice.local)
}

/// Hints narrow the choice only if every ready endpoint has them and some point here.
pub fn cluster_wide(slices: &[Arc<SliceEndpoints>]) -> Targets {
    let narrowed = |hinted: fn(&SliceEndpoints) -> Option<&Part>| {
        let parts: Option<Vec<_>> = slices.iter().map(|slice| hinted(slice)).collect();
        Some(Targets::of(parts?.into_iter())).filter(|near| !near.is_empty())
    };
    narrowed(|slice| slice.for_this_node.as_ref())
        .or_else(|| narrowed(|slice| slice.for_this_zone.as_ref()))
        .unwrap_or_else(|| usable(slices, |slice| &slice.all))
}

/// The chosen ones that are on this node, or may be.
pub fn nearby(slices: &[Arc<SliceEndpoints>], wide: &Targets, local: &Targets) -> Vec<IpAddr> {
    let (unplaced, local) = (
        slices.iter().flat_map(|slice| &*slice.unplaced),
        local.in_order(),
    );
    let chosen = unplaced
        .filter(|target| wide.contains(**target))
        .chain(&*local);
    let mut addresses: Vec<_> = chosen.map(SocketAddr::ip).collect();
    addresses.sort();
    addresses.dedup();
    addresses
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
                assert_eq!(cluster_wide(&slices).in_order(), at(wide), "{traits:?}");
                assert_eq!(local(&slices).in_order(), at(near), "{traits:?}");
            }
        }
    }
}
