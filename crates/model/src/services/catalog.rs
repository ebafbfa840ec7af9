//! Services joined with their slices, which may arrive in any order.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::objects::{Endpoint, Name, Service, Slice};

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub service: Option<Service>,
    /// In order, so that a plan does not depend on which changed last. Most Services have one.
    slices: SmallVec<[(Name, Arc<Slice>); 1]>,
}

impl Entry {
    pub fn slices(&self) -> impl Iterator<Item = &Slice> + Clone {
        self.slices.iter().map(|(_, slice)| &**slice)
    }

    pub fn named_slices(&self) -> impl Iterator<Item = (&Name, &Slice)> {
        self.slices.iter().map(|(name, slice)| (name, &**slice))
    }

    pub(super) fn shared_slices(&self) -> impl ExactSizeIterator<Item = &Arc<Slice>> {
        self.slices.iter().map(|(_, slice)| slice)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> + Clone {
        self.slices().flat_map(|slice| &slice.endpoints)
    }
}

/// Entries are shared, so that readers on other threads can hold one at no cost.
#[derive(Default)]
pub struct Catalog {
    entries: HashMap<Name, Arc<Entry>>,
    service_of_slice: HashMap<Name, Name>,
}

impl Catalog {
    pub fn get(&self, service: &Name) -> Option<&Arc<Entry>> {
        self.entries.get(service)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Arc<Entry>)> {
        self.entries.iter()
    }

    fn edit(&mut self, service: &Name, edit: impl FnOnce(&mut Entry)) {
        let entry = Arc::make_mut(self.entries.entry(service.clone()).or_default());
        edit(entry);
        entry.slices.shrink_to_fit();
        if entry.service.is_none() && entry.slices.is_empty() {
            self.entries.remove(service);
        }
    }

    pub fn set_service(&mut self, name: &Name, service: Option<Service>) {
        self.edit(name, |entry| entry.service = service);
    }

    /// Returns the Services that the slice belonged to and belongs to.
    pub fn set_slice(
        &mut self,
        name: &Name,
        mut slice: Option<Slice>,
    ) -> impl Iterator<Item = Name> + use<> {
        let before = self.service_of_slice.remove(name);
        if let Some(service) = &before {
            self.edit(service, |entry| {
                entry.slices.retain(|(other, _)| other != name)
            });
        }
        // One copy of the Service's name serves all its slices.
        if let Some(slice) = &mut slice
            && let Some((known, _)) = self.entries.get_key_value(&slice.service)
        {
            slice.service = known.clone();
        }
        let now = slice.as_ref().map(|slice| slice.service.clone());
        if let Some((service, slice)) = now.as_ref().zip(slice) {
            self.service_of_slice.insert(name.clone(), service.clone());
            self.edit(service, |entry| {
                let place = entry.slices.partition_point(|(other, _)| other < name);
                entry.slices.insert(place, (name.clone(), Arc::new(slice)));
            });
        }
        before.into_iter().chain(now)
    }
}
