//! The policies that are in force on this node, and their verdict on a connection.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::ip_sets::IpSets;
use super::rules::{IsMember, PolicyRules};
use super::spec::Direction;
use crate::net::{Frontend, Protocol};
use crate::objects::Name;
use crate::objects::labels::LabelSelector;

/// The pods that some policies isolate in one direction. Policies with the same subjects are
/// applied as one group, so a pod's own state does not grow with their number.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Subjects {
    pub namespace: String,
    pub direction: Direction,
    pub selector: LabelSelector,
}

/// What isolates a local pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodPolicy {
    /// Those that the pod is among.
    pub groups: Vec<Arc<Subjects>>,
    /// Its own addresses. A pod can always reach itself, through a Service too.
    pub own: Vec<IpAddr>,
}

impl PodPolicy {
    pub fn groups(&self, direction: Direction) -> impl Iterator<Item = &Arc<Subjects>> {
        let groups = self.groups.iter();
        groups.filter(move |subjects| subjects.direction == direction)
    }

    pub fn isolates(&self, direction: Direction) -> bool {
        self.groups(direction).next().is_some()
    }
}

/// The first packet of a connection as policy sees it: after DNAT and before SNAT.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub client: IpAddr,
    pub server: Frontend,
}

impl Flow {
    /// The address of the pod whose policies apply, and that of the other end.
    pub fn local_and_peer(&self, direction: Direction) -> (IpAddr, IpAddr) {
        match direction {
            Direction::Ingress => (self.server.address, self.client),
            Direction::Egress => (self.client, self.server.address),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    NotIsolated,
    Allowed,
    Denied,
}

/// The policies of one [`Subjects`], which has some local pod.
#[derive(Clone, Default)]
pub(super) struct Group {
    /// How many.
    pub pods: usize,
    pub policies: BTreeMap<Name, PolicyRules>,
}

pub(super) type Groups = HashMap<Arc<Subjects>, Group>;

/// `policy` is that of a connection's local pod, and `peer` its other end.
pub(super) fn judge(
    groups: &Groups,
    policy: Option<&PodPolicy>,
    direction: Direction,
    peer: IpAddr,
    server: Option<Frontend>,
    is_member: IsMember,
) -> Verdict {
    let Some(policy) = policy.filter(|policy| policy.isolates(direction)) else {
        return Verdict::NotIsolated;
    };
    let mut rules = (policy.groups(direction))
        .filter_map(|subjects| groups.get(subjects))
        .flat_map(|group| group.policies.values())
        .flat_map(|rules| rules.iter());
    if policy.own.contains(&peer) || rules.any(|it| it.admits(peer, server, is_member)) {
        Verdict::Allowed
    } else {
        Verdict::Denied
    }
}

/// A copy of what is in force, with which another thread can judge open connections.
pub struct Snapshot {
    pub(super) pods: HashMap<IpAddr, Arc<PodPolicy>>,
    pub(super) groups: Groups,
    pub(super) ip_sets: IpSets,
}

impl Snapshot {
    /// The addresses of the isolated pods.
    pub fn isolated(&self) -> impl Iterator<Item = IpAddr> {
        self.pods.keys().copied()
    }

    /// Whether either end's policies deny a connection that the node did not open itself.
    /// `protocol` is an IP protocol number.
    pub fn denies(&self, protocol: u8, client: IpAddr, server: SocketAddr) -> bool {
        let is_member: IsMember = &|set, member| self.ip_sets.contains(set, member);
        let frontend = Protocol::from_number(protocol).map(|protocol| Frontend {
            address: server.ip(),
            protocol,
            port: server.port(),
        });
        let denies = |direction, local, peer| {
            let policy = self.pods.get(&local).map(Arc::as_ref);
            judge(&self.groups, policy, direction, peer, frontend, is_member) == Verdict::Denied
        };
        denies(Direction::Egress, client, server.ip())
            || denies(Direction::Ingress, server.ip(), client)
    }
}
