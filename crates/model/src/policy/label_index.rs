//! Finds the few selectors that may match a pod, without trying all of them.

use std::collections::BTreeMap;

use super::spec::{PodSet, Scope};
use crate::net::stable_hash;
use crate::objects::labels::{LabelSelector, Operator};
use crate::pods::Identity;

/// Up to this many items, trying each is quicker than working out a pod's traits.
const MAX_SCANNED: usize = 8;

/// The hash of something that a pod has, such as a label. A collision only adds a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Trait(u64);

impl Trait {
    /// Every pod has it.
    pub const ANY: Trait = Trait(0);

    pub fn namespace(name: &str) -> Trait {
        Trait(stable_hash(&[name]))
    }

    /// `namespace` is empty for a label of a pod in any namespace.
    fn pod_label(namespace: &str, key: &str, value: &str) -> Trait {
        Trait(stable_hash(&[namespace, key, value]))
    }

    fn namespace_label(key: &str, value: &str) -> Trait {
        Trait(stable_hash(&[key, value]))
    }

    fn all_of(pod: &Identity) -> Vec<Trait> {
        let mut all = vec![Trait::ANY, Trait::namespace(pod.namespace)];
        for (key, value) in pod.labels {
            all.extend([pod.namespace, ""].map(|scope| Trait::pod_label(scope, key, value)));
        }
        let labels = pod.namespace_labels.into_iter().flatten();
        all.extend(labels.map(|(key, value)| Trait::namespace_label(key, value)));
        all
    }

    /// A pod that the selector matches has one of these.
    pub fn needed_by(selector: &PodSet) -> Vec<Trait> {
        let of_pod = |scope| needed_labels(&selector.pods, |k, v| Trait::pod_label(scope, k, v));
        match &selector.scope {
            Scope::Namespace(name) => of_pod(name).unwrap_or(vec![Trait::namespace(name)]),
            Scope::Selected(namespaces) => of_pod("")
                .or_else(|| needed_labels(namespaces, Trait::namespace_label))
                .unwrap_or(vec![Trait::ANY]),
        }
    }
}

/// `None` if the selector asks for no label's value.
fn needed_labels(selector: &LabelSelector, of: impl Fn(&str, &str) -> Trait) -> Option<Vec<Trait>> {
    if let Some((key, value)) = selector.match_labels.first_key_value() {
        return Some(vec![of(key, value)]);
    }
    let mut requirements = selector.match_expressions.iter();
    let among = requirements.find(|it| it.operator == Operator::In)?;
    Some(among.values.iter().map(|it| of(&among.key, it)).collect())
}

/// Items, each under the traits of which a pod needs one to concern it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LabelIndex<T> {
    by_trait: BTreeMap<Trait, Vec<T>>,
    entries: usize,
}

impl<T> Default for LabelIndex<T> {
    fn default() -> Self {
        LabelIndex {
            by_trait: BTreeMap::new(),
            entries: 0,
        }
    }
}

impl<T: Clone + Eq> LabelIndex<T> {
    pub fn insert(&mut self, item: &T, traits: &[Trait]) {
        for needed in traits {
            self.by_trait.entry(*needed).or_default().push(item.clone());
            self.entries += 1;
        }
    }

    /// `traits` are those that it was inserted with.
    pub fn remove(&mut self, item: &T, traits: &[Trait]) {
        for needed in traits {
            let items = self.by_trait.entry(*needed).or_default();
            self.entries -= items.extract_if(.., |other| other == item).count();
            if items.is_empty() {
                self.by_trait.remove(needed);
            }
        }
    }

    pub fn traits(&self) -> impl Iterator<Item = Trait> {
        self.by_trait.keys().copied()
    }

    /// All the items that concern the pod, and perhaps others. Some may come twice.
    pub fn candidates(&self, pod: &Identity) -> impl Iterator<Item = &T> + use<'_, T> {
        let (all, traits) = if self.entries <= MAX_SCANNED {
            (Some(self.by_trait.values()), Vec::new())
        } else {
            (None, Trait::all_of(pod))
        };
        let found = traits.into_iter().filter_map(|it| self.by_trait.get(&it));
        all.into_iter().flatten().chain(found).flatten()
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::objects::labels::{Labels, Requirement};

    fn word(random: &mut Rng) -> String {
        random.u8(0..3).to_string()
    }

    fn labels(random: &mut Rng) -> Labels {
        (0..random.u8(0..3))
            .map(|_| (word(random), word(random)))
            .collect()
    }

    fn selector(random: &mut Rng) -> LabelSelector {
        let operators = [
            Operator::In,
            Operator::NotIn,
            Operator::Exists,
            Operator::DoesNotExist,
        ];
        let requirement = |random: &mut Rng| Requirement {
            key: word(random),
            operator: operators[random.usize(..4)],
            values: vec![word(random), word(random)],
        };
        LabelSelector {
            match_labels: labels(random),
            match_expressions: (0..random.u8(0..3)).map(|_| requirement(random)).collect(),
        }
    }

    fn index_of(selectors: &[PodSet]) -> LabelIndex<usize> {
        let mut index = LabelIndex::default();
        for (number, selector) in selectors.iter().enumerate() {
            index.insert(&number, &Trait::needed_by(selector));
        }
        index
    }

    #[test]
    fn every_selector_that_matches_is_a_candidate() {
        let random = &mut Rng::with_seed(3);
        let pod_set = |_| PodSet {
            scope: match random.bool() {
                true => Scope::Namespace(word(random)),
                false => Scope::Selected(selector(random)),
            },
            pods: selector(random),
        };
        let selectors: Vec<_> = (0..500).map(pod_set).collect();
        let mut index = index_of(&selectors);
        for _ in 0..200 {
            let namespace_labels = labels(random);
            let pod = Identity {
                namespace: &word(random),
                namespace_labels: random.bool().then_some(&namespace_labels),
                labels: &labels(random),
                named_ports: &[],
            };
            let found: Vec<_> = index.candidates(&pod).copied().collect();
            for (number, selector) in selectors.iter().enumerate() {
                assert!(
                    found.contains(&number) || !selector.holds(&pod),
                    "{selector:?} {pod:?}"
                );
            }
        }
        for (number, selector) in selectors.iter().enumerate() {
            index.remove(&number, &Trait::needed_by(selector));
        }
        assert_eq!(index, LabelIndex::default());
    }

    #[test]
    fn a_pod_meets_only_the_selectors_that_name_its_labels() {
        let app = |number: usize| Labels::from([("app".to_owned(), number.to_string())]);
        let pod_set = |number| PodSet {
            scope: Scope::Namespace("shop".to_owned()),
            pods: app(number).into(),
        };
        let pod = Identity {
            namespace: "shop",
            namespace_labels: None,
            labels: &app(7),
            named_ports: &[],
        };
        let index = index_of(&Vec::from_iter((0..2000).map(pod_set)));
        assert_eq!(Vec::from_iter(index.candidates(&pod)), [&7]);
    }
}
