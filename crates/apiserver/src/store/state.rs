//! Every object and the indexes over them, as the writer sees them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound;
use std::sync::Arc;

use marline_model::objects::well_known::SERVICE_NAME_LABEL;

use super::{Facts, Labels, Object};
use crate::allocation::{self, Allocated};
use crate::kind::{Kind, Kinds};

/// The objects of one kind, in the order in which Kubernetes lists them.
#[derive(Clone, Default)]
pub struct Objects(BTreeMap<Arc<str>, Arc<Object>>);

impl Objects {
    pub fn get(&self, key: &str) -> Option<&Arc<Object>> {
        self.0.get(key)
    }

    pub fn set(&mut self, key: &Arc<str>, object: Option<Arc<Object>>) -> Option<Arc<Object>> {
        match object {
            Some(object) => self.0.insert(key.clone(), object),
            None => self.0.remove(key),
        }
    }

    /// Those whose keys start with `prefix` and sort after `after`.
    pub fn scan<'a>(
        &'a self,
        prefix: &'a str,
        after: &str,
    ) -> impl Iterator<Item = &'a Arc<Object>> + use<'a> {
        let start = if after < prefix {
            Bound::Included(prefix)
        } else {
            Bound::Excluded(after)
        };
        self.0
            .range::<str, _>((start, Bound::Unbounded))
            .map(|(_, object)| object)
            .take_while(move |object| object.key.starts_with(prefix))
    }
}

/// Indexes change only in `set`, so putting an old object back undoes everything about a write.
pub struct State {
    pub kinds: Kinds,
    pub revision: u64,
    pub addresses: Allocated,
    pub node_ports: Allocated,
    objects: BTreeMap<Kind, Objects>,
    /// Pods by each label, slices by their Service, Services by the first pair of their selector,
    /// and all by their owners. The key is hashed to save memory, so whoever looks one up checks
    /// what is found.
    by_label: BTreeSet<(u64, Arc<str>)>,
    hasher: RandomState,
    events_by_age: BTreeMap<u64, Arc<str>>,
}

impl State {
    pub fn new(kinds: Kinds) -> State {
        State {
            kinds,
            revision: 0,
            addresses: Allocated::default(),
            node_ports: Allocated::default(),
            objects: kinds
                .iter()
                .map(|kind| (kind, Objects::default()))
                .collect(),
            by_label: BTreeSet::new(),
            hasher: RandomState::new(),
            events_by_age: BTreeMap::new(),
        }
    }

    pub fn objects(&self, kind: Kind) -> &Objects {
        &self.objects[&kind]
    }

    pub fn get(&self, kind: Kind, key: &str) -> Option<Arc<Object>> {
        self.objects(kind).get(key).cloned()
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Arc<Object>> {
        self.objects(kind).scan("", "")
    }

    pub(super) fn set(
        &mut self,
        kind: Kind,
        key: &Arc<str>,
        new: Option<Arc<Object>>,
    ) -> Option<Arc<Object>> {
        let old = self.objects.entry(kind).or_default().set(key, new.clone());
        if let Some(old) = &old {
            self.index(kind, old, false);
        }
        if let Some(new) = &new {
            self.index(kind, new, true);
        }
        old
    }

    fn index(&mut self, kind: Kind, object: &Object, present: bool) {
        let mark = if present {
            Allocated::insert
        } else {
            Allocated::remove
        };
        let mut pairs = Vec::new();
        match (kind, &object.facts) {
            (
                _,
                Facts::Service {
                    selector,
                    node_ports,
                },
            ) => {
                for port in node_ports {
                    mark(&mut self.node_ports, u128::from(*port));
                }
                pairs.extend(selector.iter().take(1));
            }
            (Kind::IpAddress, _) => {
                if let Ok(address) = object.name().parse() {
                    mark(&mut self.addresses, allocation::number(address));
                }
            }
            (Kind::Pod, _) => pairs.extend(object.labels.iter()),
            (Kind::EndpointSlice, _) => pairs.extend(
                object
                    .labels
                    .iter()
                    .filter(|(key, _)| *key == SERVICE_NAME_LABEL),
            ),
            (Kind::Event, _) if present => {
                self.events_by_age
                    .insert(object.revision, object.key.clone());
            }
            (Kind::Event, _) => {
                self.events_by_age.remove(&object.revision);
            }
            _ => {}
        }
        let of_labels = pairs
            .into_iter()
            .map(|pair| self.hasher.hash_one((kind, object.namespace(), pair)));
        let of_owners = object
            .owners
            .iter()
            .map(|uid| self.hasher.hash_one((kind, &**uid)));
        for hash in of_labels.chain(of_owners) {
            let entry = (hash, object.key.clone());
            if present {
                self.by_label.insert(entry);
            } else {
                self.by_label.remove(&entry);
            }
        }
    }

    fn indexed<'a>(
        &'a self,
        kind: Kind,
        namespace: &'a str,
        pair: (&str, &str),
    ) -> impl Iterator<Item = &'a Arc<Object>> + use<'a> {
        self.hashed(kind, self.hasher.hash_one((kind, namespace, pair)))
            .filter(move |object| object.namespace() == namespace)
    }

    fn hashed(&self, kind: Kind, hash: u64) -> impl Iterator<Item = &Arc<Object>> {
        (self.by_label.range((hash, Arc::default())..))
            .take_while(move |(found, _)| *found == hash)
            .filter_map(move |(_, key)| self.objects(kind).get(key))
    }

    pub fn dependents_of(&self, owner: &str) -> Vec<(Kind, Arc<Object>)> {
        let of_kind = |kind| {
            self.hashed(kind, self.hasher.hash_one((kind, owner)))
                .filter(|object| object.owners.iter().any(|uid| **uid == *owner))
                .map(move |object| (kind, object.clone()))
        };
        self.kinds.iter().flat_map(of_kind).collect()
    }

    pub fn pods_selected_by(&self, namespace: &str, selector: &Labels) -> Vec<Arc<Object>> {
        // Stepping through all pairs together finds the rarest without counting the common ones.
        let candidates = |pair| self.indexed(Kind::Pod, namespace, pair);
        let mut walks: Vec<_> = selector
            .iter()
            .map(|pair| (pair, candidates(pair)))
            .collect();
        while !walks.is_empty() {
            if let Some(rarest) = walks
                .iter_mut()
                .find_map(|(pair, walk)| walk.next().is_none().then_some(*pair))
            {
                return candidates(rarest)
                    .filter(|pod| selector.selects(&pod.labels))
                    .cloned()
                    .collect();
            }
        }
        Vec::new()
    }

    pub fn services_selecting<'a>(
        &'a self,
        pod: &'a Object,
    ) -> impl Iterator<Item = &'a Arc<Object>> {
        (pod.labels.iter())
            .flat_map(|pair| self.indexed(Kind::Service, pod.namespace(), pair))
            .filter(|service| {
                service
                    .selector()
                    .is_some_and(|selector| selector.selects(&pod.labels))
            })
    }

    pub fn slices_of<'a>(
        &'a self,
        namespace: &'a str,
        service: &'a str,
    ) -> impl Iterator<Item = &'a Arc<Object>> {
        self.indexed(
            Kind::EndpointSlice,
            namespace,
            (SERVICE_NAME_LABEL, service),
        )
        .filter(move |slice| slice.labels.get(SERVICE_NAME_LABEL) == Some(service))
    }

    /// The Event written longest ago, if there are more than `limit`.
    pub fn event_beyond(&self, limit: usize) -> Option<Arc<str>> {
        self.events_by_age
            .values()
            .next()
            .filter(|_| self.events_by_age.len() > limit)
            .cloned()
    }
}
