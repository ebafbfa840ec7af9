//! The desired state of one nftables table, and what of it the kernel still lacks.
//!
//! Edits only record. [`Table::write`] turns what is pending into a batch, at a cost that follows
//! the edits and not the size of the table.

use std::collections::{BTreeMap, BTreeSet};

use marline_model::net::IpFamily;
use marline_netlink::nftables::{
    Batch, ChainName, Datum, Field, Hook, Nftables, Rule, Set, SetKind, TableId, Value,
};
use marline_netlink::{Error, Family};

use super::slotted;
use super::tracked_set::{Change, ElementChange, TrackedSet};

/// The kernel walks a set from its start for each 32 KiB of a dump, so reading one takes time that
/// grows with the square of its size. From about this size on, it is quicker to do without.
const LARGE_SET: usize = 1 << 15;
/// More than the messages for one set, chain or rule take, apart from a set's elements.
const MAX_OBJECT_LEN: usize = 1 << 10;

pub fn kernel_family(family: IpFamily) -> Family {
    match family {
        IpFamily::V4 => Family::V4,
        IpFamily::V6 => Family::V6,
    }
}

#[derive(PartialEq)]
struct Chain {
    hook: Option<Hook>,
    rules: Vec<Rule>,
}

#[derive(Clone, Copy, PartialEq)]
enum InKernel {
    Unknown,
    Absent,
    Present,
}

pub struct Table {
    pub id: TableId,
    pub family: IpFamily,
    wanted: bool,
    in_kernel: InKernel,
    was_written: bool,
    sets: BTreeMap<String, TrackedSet>,
    chains: BTreeMap<ChainName, Chain>,
    kernel_chains: BTreeSet<ChainName>,
    edited_chains: BTreeSet<ChainName>,
    edited_sets: BTreeSet<String>,
    /// Sets that the last resync found, and left unread. They are deleted and made again.
    replaced_sets: Vec<String>,
    /// Sets that the last resync found in the kernel's table, and that should not be there.
    stray_sets: Vec<String>,
}

/// Editing the desired state.
impl Table {
    pub fn new(family: IpFamily, name: &str) -> Self {
        Table {
            id: TableId::new(kernel_family(family), name),
            family,
            wanted: false,
            in_kernel: InKernel::Unknown,
            was_written: false,
            sets: BTreeMap::new(),
            chains: BTreeMap::new(),
            kernel_chains: BTreeSet::new(),
            edited_chains: BTreeSet::new(),
            edited_sets: BTreeSet::new(),
            replaced_sets: Vec::new(),
            stray_sets: Vec::new(),
        }
    }

    /// An empty rule of the table's family.
    pub fn rule(&self) -> Rule {
        Rule::new(kernel_family(self.family))
    }

    /// A table that has no work is left out of the kernel, where its hooks would cost time.
    pub fn set_wanted(&mut self, wanted: bool) {
        self.wanted = wanted;
    }

    /// Whether a chain or a set has this name.
    pub fn has_name(&self, name: &str) -> bool {
        self.chains.contains_key(name) || self.sets.get(name).is_some_and(|tracked| tracked.wanted)
    }

    /// With a `hook` it is a base chain. Without one, only jumps lead to it.
    pub fn set_chain(&mut self, name: &str, hook: Option<Hook>, rules: Vec<Rule>) {
        let chain = Chain { hook, rules };
        if self.chains.get(name) != Some(&chain) {
            self.chains.insert(name.into(), chain);
            self.edited_chains.insert(name.into());
        }
    }

    pub fn remove_chain(&mut self, name: &str) {
        if let Some((name, _)) = self.chains.remove_entry(name) {
            self.edited_chains.insert(name);
        }
    }

    pub fn add_set(&mut self, set: &Set) {
        if self.sets.get(&*set.name).is_some_and(|it| it.wanted) {
            return;
        }
        let entry = self.sets.entry(set.name.to_string());
        entry.or_insert_with(|| TrackedSet::new(set.clone())).wanted = true;
        self.edited_sets.insert(set.name.to_string());
    }

    fn edit_set(&mut self, set: &Set) -> Option<&mut TrackedSet> {
        let tracked = self.sets.get_mut(&*set.name)?;
        if !self.edited_sets.contains(&*set.name) {
            self.edited_sets.insert(set.name.to_string());
        }
        Some(tracked)
    }

    pub fn remove_set(&mut self, set: &Set) {
        if let Some(tracked) = self.edit_set(set) {
            tracked.clear();
            tracked.wanted = false;
        }
    }

    /// Adds or removes one reference to an element of a map. The last value added counts.
    pub fn change_map(&mut self, map: &Set, key: Datum, value: Value, change: Change) {
        if let Some(tracked) = self.edit_set(map) {
            tracked.change(key, value, change);
        }
    }

    /// Adds or removes one reference to an element of a plain set.
    pub fn change_set(&mut self, set: &Set, key: Datum, change: Change) {
        self.change_map(set, key, Value::None, change);
    }

    pub fn contains(&self, set: &Set, key: &Datum) -> bool {
        self.sets
            .get(&*set.name)
            .is_some_and(|tracked| tracked.contains(key))
    }

    pub fn is_empty(&self, set: &Set) -> bool {
        self.sets.get(&*set.name).is_none_or(TrackedSet::is_empty)
    }
}

/// Learning what the kernel has.
impl Table {
    /// Makes the next [`Table::resync_if_requested`] read the kernel.
    pub fn request_resync(&mut self) {
        self.in_kernel = InKernel::Unknown;
    }

    /// Must come before each [`Table::write`]. A new table starts with a resync requested.
    pub fn resync_if_requested(
        &mut self,
        kernel: &mut Nftables,
        batch: &mut Batch,
    ) -> Result<(), Error> {
        if self.in_kernel != InKernel::Unknown {
            return Ok(());
        }
        self.resync(kernel, batch)
            .inspect_err(|_| self.request_resync())
    }

    /// Makes the next [`Table::write`] create the whole table.
    pub fn assume_absent(&mut self) {
        self.in_kernel = InKernel::Absent;
        self.kernel_chains.clear();
        self.stray_sets.clear();
        self.replaced_sets.clear();
        self.edited_sets = self.sets.keys().cloned().collect();
        self.edited_chains = self.chains.keys().cloned().collect();
        for tracked in self.sets.values_mut() {
            tracked.assume_in_kernel(false);
        }
    }

    /// Keeps the kernel's dynamic sets wherever it can, so that affinity outlives a restart. Rules
    /// are written anew instead of being compared.
    fn resync(&mut self, kernel: &mut Nftables, batch: &mut Batch) -> Result<(), Error> {
        self.assume_absent();
        if !kernel.tables()?.contains(&self.id) {
            return Ok(());
        }
        let chains = kernel.chains(&self.id)?;
        let mut sets = kernel.sets(&self.id)?;
        sets.retain(|set| !set.is_anonymous());

        // The kernel cannot change a chain's hook or a set's type in place.
        let chains_fit = chains.iter().all(|found| {
            let desired = self.chains.get(&*found.name);
            desired.is_none_or(|chain| chain.hook == found.hook)
        });
        let sets_fit = sets.iter().all(|found| {
            let desired = self.sets.get(&found.name);
            desired.is_none_or(|tracked| tracked.set.matches(found, kernel_family(self.family)))
        });
        if !(self.wanted && chains_fit && sets_fit) {
            batch.delete_table(&self.id);
            return Ok(());
        }

        self.kernel_chains = chains.into_iter().map(|chain| chain.name.into()).collect();
        self.edited_chains
            .extend(self.kernel_chains.iter().cloned());
        let mut large = Vec::new();
        for found in sets {
            match self.sets.get(&found.name) {
                None => self.stray_sets.push(found.name),
                Some(tracked) if tracked.len() >= LARGE_SET => large.push(found.name),
                Some(_) => self.compare_set(kernel, &found.name)?,
            }
        }
        if !large.is_empty() && self.may_replace_sets(kernel) {
            self.replaced_sets = large;
            return Ok(());
        }
        // A map with slots is read by the keys of the others.
        large.sort_by_key(|name| self.slotted_map(name).is_some());
        large
            .iter()
            .try_for_each(|name| self.compare_set(kernel, name))
    }

    /// Whether large sets may be made anew instead of being read. That is for the start, since a
    /// repair has little to write. Traffic goes on only if it is one transaction, which in a user
    /// namespace may not fit the socket's buffer. And if anyone listens but this process, which
    /// stops for a large batch, the kernel holds a page for each element until the commit ends.
    fn may_replace_sets(&self, kernel: &Nftables) -> bool {
        !self.was_written
            && Nftables::listeners() <= 1
            && self.pending_size() <= kernel.transaction_room()
    }

    fn slotted_map(&self, name: &str) -> Option<(&TrackedSet, &[Field])> {
        let map = self.sets.get(name).filter(|map| map.len() >= LARGE_SET)?;
        Some((map, slotted::frontend_fields(&map.set)?))
    }

    fn compare_set(&mut self, kernel: &mut Nftables, name: &str) -> Result<(), Error> {
        let found = if let Some((map, key)) = self.slotted_map(name) {
            let is_by_frontend =
                |it: &&TrackedSet| it.set.kind == SetKind::VerdictMap && it.set.key == key;
            let verdicts = self.sets.values().filter(is_by_frontend);
            let frontends = verdicts.flat_map(|it| it.keys().chain(it.surplus_keys()));
            slotted::read(kernel, &self.id, map, frontends)?
        } else if self.sets.get(name).is_some_and(TrackedSet::is_compared) {
            kernel.elements(&self.id, name)?
        } else {
            Vec::new()
        };
        if let Some(tracked) = self.sets.get_mut(name) {
            tracked.in_kernel = true;
            tracked.compare(found);
        }
        Ok(())
    }

    /// At most how many bytes it takes to write the whole table after a resync.
    fn pending_size(&self) -> usize {
        let rules: usize = self.chains.values().map(|chain| chain.rules.len()).sum();
        let objects = rules + self.chains.len() + self.kernel_chains.len() + self.sets.len();
        let changes = self.sets.values().flat_map(TrackedSet::pending);
        let elements = changes.flat_map(|(key, old, new)| {
            let values = old.into_iter().chain(new);
            values.map(move |value| (key, value))
        });
        objects * MAX_OBJECT_LEN + Batch::size_of_elements(elements)
    }
}

/// Writing the difference.
impl Table {
    /// Adds the pending changes to `batch`. If the batch then fails, request a resync.
    ///
    /// A large batch may be split into several transactions, so nothing is written before what it
    /// points to, or deleted before what points to it.
    pub fn write(&mut self, batch: &mut Batch) {
        self.was_written = true;
        if !self.wanted {
            return self.write_absence(batch);
        }
        let edited_chains = std::mem::take(&mut self.edited_chains);
        if self.replaced_sets.is_empty() {
            self.write_contents(&edited_chains, batch);
        } else {
            // Older kernels free a deleted map's hold on its chains only after the transaction, so
            // the deletions stay out of this one.
            batch.atomically(|batch| {
                self.delete_replaced_sets(batch);
                self.write_contents(&edited_chains, batch);
            });
        }
        self.write_deletions(&edited_chains, batch);

        self.in_kernel = InKernel::Present;
        for name in std::mem::take(&mut self.edited_sets) {
            match self.sets.get_mut(&name) {
                Some(tracked) if tracked.wanted => tracked.assume_in_kernel(true),
                _ => _ = self.sets.remove(&name),
            }
        }
    }

    fn write_absence(&mut self, batch: &mut Batch) {
        if self.in_kernel == InKernel::Present {
            batch.delete_table(&self.id);
            self.assume_absent();
        }
        self.sets.retain(|_, tracked| tracked.wanted);
        self.edited_sets.retain(|name| self.sets.contains_key(name));
        self.edited_chains
            .retain(|name| self.chains.contains_key(name));
    }

    fn edited_sets(&self) -> impl Iterator<Item = (&String, &TrackedSet)> {
        let names = self.edited_sets.iter();
        names.filter_map(|name| self.sets.get_key_value(name))
    }

    /// The kernel will not delete a set that a rule names, and any chain may have such a rule.
    fn delete_replaced_sets(&mut self, batch: &mut Batch) {
        for name in &self.kernel_chains {
            batch.flush_chain(&self.id, name);
        }
        for name in self.replaced_sets.drain(..) {
            batch.delete_set(&self.id, &name);
        }
    }

    fn write_contents(&mut self, edited_chains: &BTreeSet<ChainName>, batch: &mut Batch) {
        if self.in_kernel == InKernel::Absent {
            batch.add_table(&self.id);
        }
        for (_, tracked) in self.edited_sets() {
            if tracked.wanted && !tracked.in_kernel {
                batch.add_set(&self.id, kernel_family(self.family), &tracked.set);
                batch.may_split();
            }
        }
        self.write_chains(edited_chains, batch);
        self.write_elements(batch);
    }

    fn write_chains(&mut self, edited: &BTreeSet<ChainName>, batch: &mut Batch) {
        let chains = edited
            .iter()
            .filter_map(|name| self.chains.get_key_value(name));
        for (name, chain) in chains.clone() {
            batch.add_chain(&self.id, name, chain.hook);
            batch.may_split();
        }
        for (name, chain) in chains {
            let existed = !self.kernel_chains.insert(name.clone());
            if existed {
                batch.flush_chain(&self.id, name);
            }
            // A packet must never pass a half-written chain.
            let sees_packets = existed || chain.hook.is_some();
            for rule in &chain.rules {
                batch.add_rule(&self.id, name, rule);
                if !sees_packets {
                    batch.may_split();
                }
            }
            batch.may_split();
        }
    }

    /// Verdict maps send packets to the other sets. So they change after those have gained their
    /// new elements, and before they lose their old ones.
    fn write_elements(&self, batch: &mut Batch) {
        let (mut verdicts, mut removals) = (Vec::new(), Vec::new());
        for (name, tracked) in self.edited_sets() {
            let changes = tracked.pending().into_iter();
            let (written, removed): (Vec<_>, Vec<_>) =
                changes.partition(|(_, _, new)| new.is_some());
            match tracked.set.kind {
                SetKind::VerdictMap => verdicts.push((name, [written, removed].concat())),
                SetKind::Interval => self.write_ranges(name, &written, &removed, batch),
                SetKind::Ranges if tracked.wanted => {
                    batch.replace_ranges(&self.id, name, &mut tracked.ranges());
                }
                _ => {
                    batch.change_elements(&self.id, name, &written);
                    removals.push((name, removed));
                }
            }
        }
        for (name, changes) in verdicts.iter().chain(&removals) {
            batch.change_elements(&self.id, name, changes);
        }
    }

    /// All old ranges go first, since the kernel refuses a range that overlaps another.
    fn write_ranges(
        &self,
        set: &str,
        written: &[ElementChange],
        removed: &[ElementChange],
        batch: &mut Batch,
    ) {
        let deletions: Vec<_> = written
            .iter()
            .chain(removed)
            .filter(|(_, old, _)| old.is_some())
            .map(|(key, old, _)| (*key, *old, None))
            .collect();
        let additions: Vec<_> = written
            .iter()
            .map(|(key, _, new)| (*key, None, *new))
            .collect();
        batch.change_elements(&self.id, set, &deletions);
        batch.change_elements(&self.id, set, &additions);
    }

    /// Rules go first, since the kernel will not delete a set or a chain that a rule names.
    fn write_deletions(&mut self, edited: &BTreeSet<ChainName>, batch: &mut Batch) {
        let mut emptied = Vec::new();
        for name in edited {
            if !self.chains.contains_key(name) && self.kernel_chains.remove(name) {
                batch.flush_chain(&self.id, name);
                emptied.push(name);
            }
        }
        for (name, tracked) in self.edited_sets() {
            if !tracked.wanted && tracked.in_kernel {
                batch.delete_set(&self.id, name);
            }
        }
        for name in self.stray_sets.drain(..) {
            batch.delete_set(&self.id, &name);
        }
        for name in emptied {
            batch.delete_chain(&self.id, name);
        }
    }
}
