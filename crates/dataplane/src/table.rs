//! One nftables table as it is wanted, and what of that the kernel still lacks.
//!
//! Edits only record. `write` turns what is pending into a batch, at a cost that follows the
//! edits and not the size of the table.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use marline_netlink::nftables::{
    Batch, ChainName, Datum, Element, Hook, Nftables, Rule, Set, SetKind, TableId, Value,
};
use marline_netlink::{Error, Family};

#[derive(PartialEq)]
struct Chain {
    hook: Option<Hook>,
    rules: Vec<Rule>,
}

struct TrackedSet {
    set: Set,
    wanted: bool,
    in_kernel: bool,
    /// Each with the number of its users.
    elements: HashMap<Datum, (Value, u32)>,
    /// What the kernel has for each edited key.
    pending: HashMap<Datum, Option<Value>>,
}

#[derive(Clone, Copy, PartialEq)]
enum InKernel {
    Unknown,
    Absent,
    Present,
}

pub struct Table {
    pub id: TableId,
    pub family: Family,
    wanted: bool,
    in_kernel: InKernel,
    sets: BTreeMap<String, TrackedSet>,
    chains: BTreeMap<ChainName, Chain>,
    kernel_chains: BTreeSet<ChainName>,
    edited_chains: BTreeSet<ChainName>,
    /// Sets in the kernel that are not ours.
    stray_sets: Vec<String>,
}

type ElementChange<'a> = (&'a Datum, Option<&'a Value>, Option<&'a Value>);

impl TrackedSet {
    fn note(&mut self, key: &Datum) {
        if self.in_kernel && !self.pending.contains_key(key) {
            self.pending.insert(
                key.clone(),
                self.elements.get(key).map(|(value, _)| value.clone()),
            );
        }
    }

    fn changes(&self) -> Vec<ElementChange<'_>> {
        match (self.wanted, self.in_kernel) {
            (false, _) => Vec::new(),
            (true, false) => self
                .elements
                .iter()
                .map(|(key, (value, _))| (key, None, Some(value)))
                .collect(),
            (true, true) => (self.pending.iter())
                .map(|(key, old)| {
                    (
                        key,
                        old.as_ref(),
                        self.elements.get(key).map(|(value, _)| value),
                    )
                })
                .filter(|(_, old, new)| old != new)
                .collect(),
        }
    }

    /// Records how the kernel's elements differ from the wanted ones.
    fn compare(&mut self, found: Vec<Element>) {
        let mut found: HashMap<_, _> = found.into_iter().collect();
        for (key, (wanted, _)) in &self.elements {
            let value = found.remove(key);
            if value.as_ref() != Some(wanted) {
                self.pending.insert(key.clone(), value);
            }
        }
        self.pending
            .extend(found.into_iter().map(|(key, value)| (key, Some(value))));
    }
}

impl Table {
    pub fn new(family: Family, name: &str) -> Self {
        Table {
            id: TableId::new(family, name),
            family,
            wanted: false,
            in_kernel: InKernel::Unknown,
            sets: BTreeMap::new(),
            chains: BTreeMap::new(),
            kernel_chains: BTreeSet::new(),
            edited_chains: BTreeSet::new(),
            stray_sets: Vec::new(),
        }
    }

    pub fn rule(&self) -> Rule {
        Rule::new(self.family)
    }

    /// A table that has no work is left out of the kernel, where its hooks would cost time.
    pub fn set_wanted(&mut self, wanted: bool) {
        self.wanted = wanted;
    }

    /// Makes the next `write` read the kernel first.
    pub fn doubt(&mut self) {
        self.in_kernel = InKernel::Unknown;
    }

    /// Whether a chain or a set has this name.
    pub fn has(&self, name: &str) -> bool {
        self.chains.contains_key(name) || self.sets.get(name).is_some_and(|tracked| tracked.wanted)
    }

    pub fn set_chain(&mut self, name: &str, hook: Option<Hook>, rules: Vec<Rule>) {
        let chain = Chain { hook, rules };
        if self.chains.get(name) != Some(&chain) {
            self.chains.insert(name.into(), chain);
            self.edited_chains.insert(name.into());
        }
    }

    pub fn remove_chain(&mut self, name: &str) {
        self.edited_chains
            .extend(self.chains.remove_entry(name).map(|(name, _)| name));
    }

    pub fn add_set(&mut self, set: &Set) {
        let new = || TrackedSet {
            set: set.clone(),
            wanted: true,
            in_kernel: false,
            elements: HashMap::new(),
            pending: HashMap::new(),
        };
        self.sets
            .entry(set.name.to_string())
            .or_insert_with(new)
            .wanted = true;
    }

    pub fn remove_set(&mut self, set: &Set) {
        if let Some(tracked) = self.sets.get_mut(&*set.name) {
            for key in tracked.elements.keys().cloned().collect::<Vec<_>>() {
                tracked.note(&key);
            }
            tracked.elements.clear();
            tracked.wanted = false;
        }
    }

    /// Adds or removes one use of an element. The last value given counts.
    pub fn mark(&mut self, set: &Set, key: Datum, value: Value, present: bool) {
        let Some(tracked) = self.sets.get_mut(&*set.name) else {
            return;
        };
        tracked.note(&key);
        match (tracked.elements.entry(key), present) {
            (Entry::Occupied(mut entry), true) => *entry.get_mut() = (value, entry.get().1 + 1),
            (Entry::Vacant(entry), true) => _ = entry.insert((value, 1)),
            (Entry::Occupied(entry), false) if entry.get().1 == 1 => _ = entry.remove(),
            (Entry::Occupied(mut entry), false) => entry.get_mut().1 -= 1,
            (Entry::Vacant(_), false) => {}
        }
    }

    pub fn contains(&self, set: &Set, key: &Datum) -> bool {
        self.sets
            .get(&*set.name)
            .is_some_and(|tracked| tracked.elements.contains_key(key))
    }

    pub fn is_empty(&self, set: &Set) -> bool {
        self.sets
            .get(&*set.name)
            .is_none_or(|tracked| tracked.elements.is_empty())
    }

    fn assume_absent(&mut self) {
        self.in_kernel = InKernel::Absent;
        self.kernel_chains.clear();
        self.stray_sets.clear();
        self.edited_chains = self.chains.keys().cloned().collect();
        for tracked in self.sets.values_mut() {
            tracked.in_kernel = false;
            tracked.pending = HashMap::new();
        }
    }

    /// Keeps what the kernel has wherever it can, so that affinity outlives a restart. Rules are
    /// written anew instead of being compared.
    fn read_back(&mut self, kernel: &mut Nftables, batch: &mut Batch) -> Result<(), Error> {
        self.assume_absent();
        if !kernel.tables()?.contains(&self.id) {
            return Ok(());
        }
        let (chains, mut sets) = (kernel.chains(&self.id)?, kernel.sets(&self.id)?);
        sets.retain(|set| !set.is_anonymous());
        let chains_fit = chains.iter().all(|found| {
            self.chains
                .get(&*found.name)
                .is_none_or(|chain| chain.hook == found.hook)
        });
        let sets_fit = sets.iter().all(|found| {
            self.sets
                .get(&found.name)
                .is_none_or(|tracked| tracked.set.matches(found, self.family))
        });
        if !(self.wanted && chains_fit && sets_fit) {
            batch.delete_table(&self.id);
            return Ok(());
        }
        self.kernel_chains = chains.into_iter().map(|chain| chain.name.into()).collect();
        self.edited_chains
            .extend(self.kernel_chains.iter().cloned());
        for found in sets {
            let Some(tracked) = self.sets.get_mut(&found.name) else {
                self.stray_sets.push(found.name);
                continue;
            };
            tracked.in_kernel = true;
            if !tracked.set.is_dynamic() {
                tracked.compare(kernel.elements(&self.id, &found.name)?);
            }
        }
        Ok(())
    }

    /// Adds the pending changes to `batch`. If the batch then fails, call `doubt`.
    pub fn write(&mut self, kernel: &mut Nftables, batch: &mut Batch) -> Result<(), Error> {
        if self.in_kernel == InKernel::Unknown {
            self.read_back(kernel, batch)
                .inspect_err(|_| self.doubt())?;
        }
        if !self.wanted {
            if self.in_kernel == InKernel::Present {
                batch.delete_table(&self.id);
                self.assume_absent();
            }
            self.sets.retain(|_, tracked| tracked.wanted);
            self.edited_chains
                .retain(|name| self.chains.contains_key(name));
            return Ok(());
        }
        if self.in_kernel == InKernel::Absent {
            batch.add_table(&self.id);
        }
        self.write_edits(batch);
        self.in_kernel = InKernel::Present;
        self.sets.retain(|_, tracked| tracked.wanted);
        for tracked in self.sets.values_mut() {
            tracked.in_kernel = true;
            tracked.pending = HashMap::new();
        }
        Ok(())
    }

    /// A large batch may be cut between chains and elements, so nothing may come before what it
    /// points to.
    fn write_edits(&mut self, batch: &mut Batch) {
        let id = &self.id;
        for tracked in self
            .sets
            .values()
            .filter(|tracked| tracked.wanted && !tracked.in_kernel)
        {
            batch.add_set(id, self.family, &tracked.set);
        }
        let edited = std::mem::take(&mut self.edited_chains);
        for (name, chain) in edited
            .iter()
            .filter_map(|name| self.chains.get_key_value(name))
        {
            batch.add_chain(id, name, chain.hook);
            batch.may_split();
        }
        // A chain in use must never be seen half written.
        for name in &edited {
            let in_use = self.kernel_chains.contains(name);
            if in_use && self.chains.contains_key(name) {
                batch.flush_chain(id, name);
            }
            if let Some(chain) = self.chains.get(name) {
                for rule in &chain.rules {
                    batch.add_rule(id, name, rule);
                    if !in_use && chain.hook.is_none() {
                        batch.may_split();
                    }
                }
                self.kernel_chains.insert(name.clone());
                batch.may_split();
            }
        }
        let (mut verdicts, mut removals) = (Vec::new(), Vec::new());
        for (name, tracked) in &self.sets {
            let (written, removed): (Vec<_>, Vec<_>) = tracked
                .changes()
                .into_iter()
                .partition(|(_, _, new)| new.is_some());
            match tracked.set.kind {
                SetKind::VerdictMap => verdicts.push((name, [written, removed].concat())),
                // The kernel refuses a range that overlaps one that is still there.
                SetKind::Interval => {
                    let all = written.iter().chain(&removed);
                    batch.change_elements(
                        id,
                        name,
                        &all.filter(|(_, old, _)| old.is_some())
                            .map(|(key, old, _)| (*key, *old, None))
                            .collect::<Vec<_>>(),
                    );
                    batch.change_elements(
                        id,
                        name,
                        &written
                            .iter()
                            .map(|(key, _, new)| (*key, None, *new))
                            .collect::<Vec<_>>(),
                    );
                }
                _ => {
                    batch.change_elements(id, name, &written);
                    removals.push((name, removed));
                }
            }
        }
        for (name, changes) in verdicts.iter().chain(&removals) {
            batch.change_elements(id, name, changes);
        }
        // Rules go first, since they hold on to the sets and chains that they name.
        let gone: Vec<_> = edited
            .iter()
            .filter(|name| !self.chains.contains_key(*name) && self.kernel_chains.remove(*name))
            .collect();
        gone.iter().for_each(|name| batch.flush_chain(id, name));
        let unwanted = self
            .sets
            .iter()
            .filter(|(_, tracked)| !tracked.wanted && tracked.in_kernel)
            .map(|(name, _)| name.clone());
        unwanted
            .chain(self.stray_sets.drain(..))
            .for_each(|name| batch.delete_set(id, &name));
        gone.iter().for_each(|name| batch.delete_chain(id, name));
    }
}
