//! From an address to the Services that have it, as a ClusterIP or as a ready endpoint.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr};

use crate::objects::{Name, Slice};
use crate::services::Entry;

/// Stands for a Service in the index, which has an element for every endpoint of the cluster.
type Id = u32;

#[derive(Default)]
pub struct ReverseIndex {
    /// How often the Service has the address. An endpoint may be in two slices for a while.
    counts: BTreeMap<(IpAddr, Id), u32>,
    ids: HashMap<Name, Id>,
    names: Vec<Name>,
    free_ids: Vec<Id>,
}

/// The addresses that `entry` has, except in the slices that it shares with `other`. So a change
/// costs what the changed slices do.
fn addresses_apart_from<'a>(
    entry: &'a Entry,
    other: Option<&Entry>,
) -> impl Iterator<Item = IpAddr> + use<'a> {
    let others = other.into_iter().flat_map(Entry::slices);
    let shared: HashSet<*const Slice> = others.map(std::ptr::from_ref).collect();
    let endpoints = (entry.slices())
        .filter(move |slice| !shared.contains(&std::ptr::from_ref(*slice)))
        .flat_map(|slice| &slice.endpoints)
        .filter_map(|endpoint| endpoint.ready.then_some(endpoint.address));
    let cluster_ips = entry.service.iter().flat_map(|it| it.cluster_ips.iter());
    cluster_ips.copied().chain(endpoints)
}

impl ReverseIndex {
    /// `old` is what the last call for this Service had as `new`.
    pub fn update(&mut self, service: &Name, old: Option<&Entry>, new: Option<&Entry>) {
        let id = self.id_of(service);
        for address in new.iter().flat_map(|new| addresses_apart_from(new, old)) {
            *self.counts.entry((address, id)).or_default() += 1;
        }
        for address in old.iter().flat_map(|old| addresses_apart_from(old, new)) {
            match self.counts.get_mut(&(address, id)) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.counts.remove(&(address, id)),
            }
        }
        if new.is_none() {
            self.ids.remove(service);
            self.free_ids.push(id);
        }
    }

    fn id_of(&mut self, service: &Name) -> Id {
        *self.ids.entry(service.clone()).or_insert_with(|| {
            let id = self.free_ids.pop().unwrap_or(self.names.len() as Id);
            match self.names.get_mut(id as usize) {
                Some(name) => *name = service.clone(),
                None => self.names.push(service.clone()),
            }
            id
        })
    }

    pub fn services_with(&self, address: IpAddr) -> impl Iterator<Item = &Name> {
        let found = self.counts.range((address, Id::MIN)..=(address, Id::MAX));
        found.filter_map(|((_, id), _)| self.names.get(*id as usize))
    }
}

/// The address that a name under in-addr.arpa or ip6.arpa stands for.
pub fn reversed_address(name: &str) -> Option<IpAddr> {
    /// 32 nibbles and the dots between them.
    const NIBBLES_LENGTH: usize = 63;
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        let octets: Vec<_> = octets.rsplit('.').collect();
        return octets.join(".").parse().ok();
    }
    let nibbles = name.strip_suffix(".ip6.arpa")?;
    if nibbles.len() != NIBBLES_LENGTH {
        return None;
    }
    let mut bits = 0;
    for nibble in nibbles.rsplit('.') {
        if nibble.len() != 1 {
            return None;
        }
        bits = bits << 4 | u128::from_str_radix(nibble, 16).ok()?;
    }
    Some(Ipv6Addr::from_bits(bits).into())
}
