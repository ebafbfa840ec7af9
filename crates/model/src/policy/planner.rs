//! Keeps each local pod's policy, and the IP sets that those name.
//!
//! Only policies that select a local pod cost anything.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::dns_access::{self, DNS_NAMESPACE};
use super::ip_sets::{IpSet, IpSets, Member, MemberChange};
use super::pod_policy::{PodPolicy, PolicyRule, flatten};
use super::spec::{Direction, Policy, Rule};
use crate::net::Frontend;
use crate::objects::{Name, in_namespace};
use crate::pods::leases::Lease;
use crate::pods::{Changes, Holder, Identity, Pods};

/// To be taken in the order of its fields.
#[derive(Debug, Default)]
pub struct Update {
    pub new_sets: Vec<Arc<IpSet>>,
    pub members: Vec<MemberChange>,
    /// By link. `None` if no policy isolates the pod any more.
    pub pods: Vec<(String, Option<PodPolicy>)>,
    pub unused_sets: Vec<Arc<IpSet>>,
    /// Members on other nodes whose pods have lost their addresses. Their open connections must not
    /// pass to the next pod.
    pub departed: Vec<IpAddr>,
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

/// Whether this node has to know the pods of other nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RemotePodDemand {
    /// A rule that is in force here selects pods.
    Needed,
    /// None does, but the cluster has policies, so the next local pod may bring one.
    Possible,
    None,
}

#[derive(Default)]
pub struct Planner {
    dns_address: Option<IpAddr>,
    policies: BTreeMap<Name, Policy>,
    /// By link.
    pod_policies: HashMap<String, PodPolicy>,
    /// The one copy of each rule, which all pods' policies point to.
    shared_rules: BTreeSet<PolicyRule>,
    ip_sets: IpSets,
    /// The namespaces whose policies have changed.
    dirty_namespaces: BTreeSet<String>,
    dns_address_dirty: bool,
}

impl Planner {
    pub fn remote_pod_demand(&self) -> RemotePodDemand {
        if !self.ip_sets.is_empty() {
            RemotePodDemand::Needed
        } else if !self.policies.is_empty() {
            RemotePodDemand::Possible
        } else {
            RemotePodDemand::None
        }
    }

    pub fn has_policies_in(&self, namespace: &str) -> bool {
        in_namespace(&self.policies, namespace).next().is_some()
    }

    /// The policies that isolate a pod in one direction, each with its rules for that direction.
    pub fn isolating<'a>(
        &'a self,
        pod: Identity<'a>,
        direction: Direction,
    ) -> impl Iterator<Item = (&'a Name, &'a [Rule])> {
        in_namespace(&self.policies, pod.namespace)
            .filter(move |(_, policy)| policy.subjects.matches(pod.labels))
            .filter_map(move |(name, policy)| Some((name, policy.rules(direction)?)))
    }

    /// What this node's rules do with a flow as it leaves a local pod, or as it reaches one.
    pub fn verdict(&self, pods: &Pods, direction: Direction, flow: Flow) -> Verdict {
        let is_member = |set: &IpSet, member| self.ip_sets.contains(set, member);
        self.judge(pods, direction, flow, &is_member)
    }

    /// Whether the flow would pass if `peer` held the address of its other end.
    pub fn would_admit(
        &self,
        pods: &Pods,
        direction: Direction,
        flow: Flow,
        peer: &Identity,
    ) -> bool {
        let is_member =
            |set: &IpSet, member: Member| set.members_at(member.address, peer).contains(&member);
        self.judge(pods, direction, flow, &is_member) != Verdict::Denied
    }

    fn judge(
        &self,
        pods: &Pods,
        direction: Direction,
        flow: Flow,
        is_member: &dyn Fn(&IpSet, Member) -> bool,
    ) -> Verdict {
        let (local, peer) = flow.local_and_peer(direction);
        let server = flow.server;
        let lease = pods.leases().holder(local);
        let policy = lease.and_then(|lease| self.pod_policies.get(&lease.link()));
        let Some(policy) = policy.filter(|policy| policy.rules(direction).is_some()) else {
            return Verdict::NotIsolated;
        };
        let mut matches = policy.matches(direction);
        if policy.own.contains(&peer)
            || direction == Direction::Egress && policy.dns.contains(&server)
            || matches.any(|it| it.admits(peer, server.protocol, server.port, is_member))
        {
            Verdict::Allowed
        } else {
            Verdict::Denied
        }
    }

    pub fn set_dns_address(&mut self, address: Option<IpAddr>) {
        self.dns_address_dirty |= self.dns_address != address;
        self.dns_address = address;
    }

    pub fn set_policy(&mut self, name: Name, policy: Option<Policy>) {
        self.dirty_namespaces.insert(name.namespace().to_owned());
        match policy {
            Some(policy) => self.policies.insert(name, policy),
            None => self.policies.remove(&name),
        };
    }

    pub fn take_update(&mut self, pods: &Pods, changes: &Changes) -> Update {
        let mut update = Update::default();
        for link in self.take_dirty_links(pods, changes) {
            let lease = pods.leases().get(&link);
            let policy = lease.and_then(|lease| self.pod_policy(lease, pods));
            if policy.as_ref() != self.pod_policies.get(&link) {
                let policy = self.replace_pod_policy(&link, policy);
                update.pods.push((link, policy));
            }
        }
        if !update.pods.is_empty() {
            self.shared_rules.retain(|rule| Arc::strong_count(rule) > 1);
            update.unused_sets = self.ip_sets.remove_unused();
            update.new_sets = self.ip_sets.fill_new(pods);
        }
        for address in &changes.addresses {
            self.ip_sets.place(*address, pods);
        }
        update.members = std::mem::take(&mut self.ip_sets.changes);
        update.departed = std::mem::take(&mut self.ip_sets.departed);
        update
    }

    /// The links whose pods may have another policy now.
    fn take_dirty_links(&mut self, pods: &Pods, changes: &Changes) -> BTreeSet<String> {
        let mut links: BTreeSet<_> = changes.leases.iter().cloned().collect();
        let namespaces = std::mem::take(&mut self.dirty_namespaces);
        let dns_changed = std::mem::take(&mut self.dns_address_dirty)
            || changes.namespaces.contains(DNS_NAMESPACE);
        if !dns_changed && namespaces.is_empty() && changes.local_pods.is_empty() {
            return links;
        }
        let is_affected = |pod: &Name| {
            dns_changed || namespaces.contains(pod.namespace()) || changes.local_pods.contains(pod)
        };
        for (link, lease) in pods.leases().iter() {
            if lease.pod.as_ref().is_some_and(is_affected) {
                links.insert(link.clone());
            }
        }
        links
    }

    /// `None` if no policy isolates the pod.
    fn pod_policy(&self, lease: &Lease, pods: &Pods) -> Option<PodPolicy> {
        let pod = pods.identity(&Holder::Sandbox(lease))?;
        let rules = |direction, own_ports| {
            let mut policies = self.isolating(pod, direction).peekable();
            policies.peek()?;
            let rules = policies.flat_map(|(_, rules)| rules);
            Some(rules.map(|rule| flatten(rule, own_ports)).collect())
        };
        let mut policy = PodPolicy {
            ingress: rules(Direction::Ingress, Some(pod.named_ports)),
            egress: rules(Direction::Egress, None),
            dns: Vec::new(),
            own: lease.addresses.clone(),
        };
        if let Some(address) = self.dns_address.filter(|_| policy.egress.is_some()) {
            policy.dns = dns_access::admitted_ports(&policy, address, pods);
        }
        (policy.ingress.is_some() || policy.egress.is_some()).then_some(policy)
    }

    /// Returns the policy as it is kept, with its rules shared.
    fn replace_pod_policy(&mut self, link: &str, policy: Option<PodPolicy>) -> Option<PodPolicy> {
        for set in self
            .pod_policies
            .remove(link)
            .iter()
            .flat_map(PodPolicy::ip_sets)
        {
            self.ip_sets.release(set);
        }
        let mut policy = policy?;
        for rules in policy.ingress.iter_mut().chain(&mut policy.egress) {
            for own in std::mem::take(rules) {
                let shared = self.shared_rules.get(&own).cloned().unwrap_or(own);
                self.shared_rules.insert(shared.clone());
                rules.insert(shared);
            }
        }
        for set in policy.ip_sets() {
            self.ip_sets.acquire(set);
        }
        self.pod_policies.insert(link.to_owned(), policy.clone());
        Some(policy)
    }
}
