//! The sets of pods that rules name. A peer's change touches their members and nothing else.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::spec::{Peer, port_numbers};
use crate::net::{Protocol, stable_hash};
use crate::pods::{Holder, Identity, Pods};

/// Pods that some rule names: their addresses, or with a port name, their addresses and ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IpSet {
    pub peer: Peer,
    pub named_port: Option<(Protocol, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub address: IpAddr,
    /// Set if the set has a port name.
    pub port: Option<u16>,
}

#[derive(Debug)]
pub struct MemberChange {
    pub set: Arc<IpSet>,
    pub member: Member,
    pub present: bool,
}

impl IpSet {
    /// What the pod at `address` adds to this set.
    pub(super) fn members_at(&self, address: IpAddr, pod: &Identity) -> Vec<Member> {
        let member = |port| Member { address, port };
        match &self.named_port {
            _ if !self.peer.holds(address, Some(pod)) => Vec::new(),
            None => vec![member(None)],
            Some((protocol, name)) => {
                let ports = port_numbers(pod.named_ports, *protocol, name);
                ports.map(Some).map(member).collect()
            }
        }
    }
}

#[derive(Default)]
struct Contents {
    /// How many matches name the set.
    users: usize,
    members: BTreeSet<Member>,
}

#[derive(Default)]
pub(super) struct IpSets {
    sets: HashMap<Arc<IpSet>, Contents>,
    /// The sets that came into use since the last `fill_new`.
    new: BTreeSet<Arc<IpSet>>,
    /// For each address of another node's that is in a set, a hash that tells its pod from the
    /// next.
    admitted: HashMap<IpAddr, u64>,
    pub changes: Vec<MemberChange>,
    /// The addresses in `admitted` that have lost their pods.
    pub departed: Vec<IpAddr>,
}

impl IpSets {
    pub fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    pub fn contains(&self, set: &IpSet, member: Member) -> bool {
        self.sets
            .get(set)
            .is_some_and(|it| it.members.contains(&member))
    }

    pub fn acquire(&mut self, set: &Arc<IpSet>) {
        if !self.sets.contains_key(set) {
            self.new.insert(set.clone());
        }
        self.sets.entry(set.clone()).or_default().users += 1;
    }

    pub fn release(&mut self, set: &IpSet) {
        if let Some(contents) = self.sets.get_mut(set) {
            contents.users -= 1;
        }
    }

    pub fn remove_unused(&mut self) -> Vec<Arc<IpSet>> {
        let unused = self.sets.extract_if(|_, contents| contents.users == 0);
        let unused = unused.map(|(set, _)| set).collect();
        if self.sets.is_empty() {
            self.admitted.clear();
        }
        unused
    }

    /// Gives the sets that came into use their members, and returns those sets.
    pub fn fill_new(&mut self, pods: &Pods) -> Vec<Arc<IpSet>> {
        let new = std::mem::take(&mut self.new);
        if !new.is_empty() {
            for address in pods.addresses().collect::<BTreeSet<_>>() {
                self.place_in(address, pods, |set| new.contains(set));
            }
        }
        new.into_iter().collect()
    }

    /// Puts an address into the sets that hold its pod, and takes it out of the rest.
    pub fn place(&mut self, address: IpAddr, pods: &Pods) {
        if !self.sets.is_empty() {
            self.place_in(address, pods, |_| true);
        }
    }

    fn place_in(&mut self, address: IpAddr, pods: &Pods, is_meant: impl Fn(&IpSet) -> bool) {
        let holder = pods.holder(address);
        let remote = match holder {
            Holder::RemotePod(name, pod) => {
                Some(stable_hash(&[name.namespace(), name.name(), &pod.uid]))
            }
            _ => None,
        };
        if self
            .admitted
            .get(&address)
            .is_some_and(|last| Some(*last) != remote)
        {
            self.admitted.remove(&address);
            self.departed.push(address);
        }
        let identity = pods.identity(&holder);
        let any_port = Member {
            address,
            port: None,
        }..=Member {
            address,
            port: Some(u16::MAX),
        };
        for (set, contents) in self.sets.iter_mut().filter(|(set, _)| is_meant(set)) {
            let wanted = identity.map_or(Vec::new(), |pod| set.members_at(address, &pod));
            if let Some(remote) = remote.filter(|_| !wanted.is_empty()) {
                self.admitted.insert(address, remote);
            }
            let change = |member, present| MemberChange {
                set: set.clone(),
                member,
                present,
            };
            let gone = contents
                .members
                .extract_if(any_port.clone(), |it| !wanted.contains(it));
            self.changes
                .extend(gone.map(|member| change(member, false)));
            for member in wanted {
                if contents.members.insert(member) {
                    self.changes.push(change(member, true));
                }
            }
        }
    }
}
