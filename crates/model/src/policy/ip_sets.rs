//! The sets of pods that rules name. A peer's change touches their members and nothing else.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use super::intervals::Intervals;
use super::planner::Update;
use super::spec::PodSet;
use crate::net::{Protocol, stable_hash};
use crate::pods::{Holder, Identity, Pods};

/// Pods that some rule names: their addresses, or with port names, their addresses and ports.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IpSet {
    /// Stands for the rest, which may be long, in hashing. Coming first, it also ends comparisons.
    digest: u64,
    pods: Selection,
    port_names: Option<PortNames>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Selection {
    /// The pods that any of the selectors matches, and those with one of the addresses.
    Peers(BTreeSet<PodSet>, Arc<Intervals<IpAddr>>),
    /// This node's pods in a namespace.
    Local(String),
}

pub(super) type PortNames = (Protocol, BTreeSet<String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub address: IpAddr,
    /// Set if the set has port names.
    pub port: Option<u16>,
}

#[derive(Debug)]
pub struct MemberChange {
    pub set: Arc<IpSet>,
    pub member: Member,
    pub present: bool,
}

impl Hash for IpSet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

impl IpSet {
    pub(super) fn new(pods: Selection, port_names: Option<PortNames>) -> Arc<Self> {
        Arc::new(IpSet {
            digest: stable_hash(&[&format!("{pods:?} {port_names:?}")]),
            pods,
            port_names,
        })
    }

    pub fn has_ports(&self) -> bool {
        self.port_names.is_some()
    }

    fn is_local(&self) -> bool {
        matches!(self.pods, Selection::Local(_))
    }

    /// What the pod at `address` adds to this set, leaving aside which node it is on.
    pub(super) fn members_at(&self, address: IpAddr, pod: &Identity) -> Vec<Member> {
        let is_selected = match &self.pods {
            Selection::Peers(selectors, addresses) => {
                addresses.contains(address) || selectors.iter().any(|it| it.holds(pod))
            }
            Selection::Local(namespace) => namespace == pod.namespace,
        };
        let member = |port| Member { address, port };
        match &self.port_names {
            _ if !is_selected => Vec::new(),
            None => vec![member(None)],
            Some((protocol, names)) => (pod.named_ports.iter())
                .filter(|port| port.protocol == *protocol && names.contains(&*port.name))
                .map(|port| member(Some(port.port)))
                .collect(),
        }
    }
}

#[derive(Clone, Default)]
struct Contents {
    /// How many matches name the set.
    users: usize,
    members: BTreeSet<Member>,
}

#[derive(Clone, Default)]
pub(super) struct IpSets {
    sets: HashMap<Arc<IpSet>, Contents>,
    /// The sets that came into use since the last `settle`, each with its number of users.
    new: BTreeMap<Arc<IpSet>, usize>,
    /// The sets that have lost a user since then.
    released: BTreeSet<Arc<IpSet>>,
    /// How many of `sets` can hold the pods of other nodes.
    cluster_wide: usize,
    /// For each address of another node's that is in a set, a hash that tells its pod from the
    /// next.
    admitted: HashMap<IpAddr, u64>,
}

/// The pod at an address.
struct Occupant<'a> {
    address: IpAddr,
    pod: Option<Identity<'a>>,
    /// For a pod of another node, a hash that tells it from the next at this address.
    remote: Option<u64>,
}

impl<'a> Occupant<'a> {
    fn of(address: IpAddr, pods: &'a Pods) -> Self {
        let holder = pods.holder(address);
        let remote = match holder {
            Holder::RemotePod(name, pod) => {
                Some(stable_hash(&[name.namespace(), name.name(), &pod.uid]))
            }
            _ => None,
        };
        Occupant {
            address,
            pod: pods.identity(&holder),
            remote,
        }
    }

    fn members_of(&self, set: &IpSet) -> Vec<Member> {
        match &self.pod {
            Some(pod) if self.remote.is_none() || !set.is_local() => {
                set.members_at(self.address, pod)
            }
            _ => Vec::new(),
        }
    }
}

impl IpSets {
    pub fn needs_remote_pods(&self) -> bool {
        self.cluster_wide > 0
    }

    pub fn contains(&self, set: &IpSet, member: Member) -> bool {
        self.sets
            .get(set)
            .is_some_and(|it| it.members.contains(&member))
    }

    /// Counts a user, and points it to the one copy of the set, with which comparing is quick.
    pub fn acquire(&mut self, set: &mut Arc<IpSet>) {
        let known = self.sets.get_key_value(set).map(|(key, _)| key);
        if let Some(shared) = known.or_else(|| Some(self.new.get_key_value(set)?.0)) {
            *set = shared.clone();
        }
        match self.sets.get_mut(set) {
            Some(contents) => contents.users += 1,
            None => *self.new.entry(set.clone()).or_default() += 1,
        }
    }

    pub fn release(&mut self, set: &Arc<IpSet>) {
        if let Some(contents) = self.sets.get_mut(set) {
            contents.users -= 1;
            self.released.insert(set.clone());
        }
    }

    /// Brings the sets up to date with their users, and with the addresses that have `changed`.
    pub fn settle(&mut self, pods: &Pods, changed: &BTreeSet<IpAddr>, update: &mut Update) {
        for set in std::mem::take(&mut self.released) {
            if self.sets.get(&set).is_some_and(|it| it.users == 0) {
                self.sets.remove(&set);
                self.cluster_wide -= usize::from(!set.is_local());
                update.unused_sets.push(set);
            }
        }
        if !self.needs_remote_pods() && self.new.keys().all(|set| set.is_local()) {
            self.admitted.clear();
        }
        if !self.sets.is_empty() || !self.admitted.is_empty() {
            for address in changed {
                self.place(&Occupant::of(*address, pods), update);
            }
        }
        if !self.new.is_empty() {
            self.fill_new(pods, update);
        }
    }

    fn fill_new(&mut self, pods: &Pods, update: &mut Update) {
        let addresses: BTreeSet<_> = pods.addresses().collect();
        let occupant = |address| Occupant::of(address, pods);
        let occupants: Vec<_> = addresses.into_iter().map(occupant).collect();
        for (set, users) in std::mem::take(&mut self.new) {
            let mut contents = Contents {
                users,
                members: BTreeSet::new(),
            };
            for occupant in &occupants {
                if contents.add(&set, occupant.members_of(&set), update) {
                    let remote = occupant.remote.map(|hash| (occupant.address, hash));
                    self.admitted.extend(remote);
                }
            }
            self.cluster_wide += usize::from(!set.is_local());
            update.new_sets.push(set.clone());
            self.sets.insert(set, contents);
        }
    }

    /// Puts an address into the sets that hold its pod, and takes it out of the rest.
    fn place(&mut self, occupant: &Occupant, update: &mut Update) {
        let address = occupant.address;
        let last = self.admitted.get(&address);
        if last.is_some_and(|last| Some(*last) != occupant.remote) {
            self.admitted.remove(&address);
            update.departed.push(address);
        }
        let member = |port| Member { address, port };
        for (set, contents) in &mut self.sets {
            let wanted = occupant.members_of(set);
            let any_port = member(None)..=member(Some(u16::MAX));
            let gone = (contents.members).extract_if(any_port, |it| !wanted.contains(it));
            update.members.extend(gone.map(|member| MemberChange {
                set: set.clone(),
                member,
                present: false,
            }));
            if contents.add(set, wanted, update) {
                let remote = occupant.remote.map(|hash| (address, hash));
                self.admitted.extend(remote);
            }
        }
    }
}

impl Contents {
    /// Returns whether there was any member, new or not.
    fn add(&mut self, set: &Arc<IpSet>, members: Vec<Member>, update: &mut Update) -> bool {
        for member in &members {
            if self.members.insert(*member) {
                update.members.push(MemberChange {
                    set: set.clone(),
                    member: *member,
                    present: true,
                });
            }
        }
        !members.is_empty()
    }
}
