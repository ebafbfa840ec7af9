//! Keeps, for one node, each local pod's allowances and the members of the groups that they name.
//!
//! Only policies that select a local pod cost anything. A peer's change touches group members and
//! nothing else.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::guard::{IpSet, PodPolicy, PolicyRule, passage};
use super::{Direction, Identity, Party, Peer, PodSet, Policy, Scope, dns_pod, isolating, resolve};
use crate::net::{Protocol, stable_hash};
use crate::objects::labels::Labels;
use crate::objects::{Name, NamedPort, Pod};
use crate::pods::leases::Lease;

/// An address, with a port if the group has a port name.
pub type Member = (IpAddr, Option<u16>);

#[derive(Debug, Default)]
pub struct Update {
    /// Groups that came into use (true) or went out of it.
    pub groups: Vec<(Arc<IpSet>, bool)>,
    pub members: Vec<(Arc<IpSet>, Member, bool)>,
    /// By link.
    pub guards: Vec<(String, Option<PodPolicy>)>,
    /// Members on other nodes whose pods have lost their addresses. Their open connections must not
    /// pass to an heir.
    pub departed: Vec<IpAddr>,
}

/// The pod that counts for an address.
#[derive(Clone, PartialEq)]
struct Holder {
    /// Tells one pod of another node from the next.
    remote: Option<u64>,
    namespace: String,
    labels: Labels,
    named_ports: Vec<NamedPort>,
}

#[derive(Default)]
pub struct Planner {
    dns_address: Option<IpAddr>,
    policies: BTreeMap<Name, Policy>,
    namespaces: HashMap<String, Labels>,
    local_pods: HashMap<Name, Pod>,
    /// Those of other nodes.
    pods: BTreeMap<Name, Pod>,
    claimants: BTreeSet<(IpAddr, Name)>,
    leases: BTreeMap<String, Lease>,
    guards: HashMap<String, PodPolicy>,
    /// The one copy of each that all guards point to.
    passages: BTreeSet<PolicyRule>,
    /// Each with the number of allowances that name it, and its members.
    groups: HashMap<Arc<IpSet>, (usize, BTreeSet<Member>)>,
    /// Which pod of another node each address had when it was last put into a group.
    admitted: HashMap<IpAddr, u64>,
    dirty_links: BTreeSet<String>,
    dirty_addresses: BTreeSet<IpAddr>,
}

fn in_namespace<'a, T>(
    map: &'a BTreeMap<Name, T>,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a Name, &'a T)> {
    map.range(Name::new(namespace, "")..)
        .take_while(move |(name, _)| name.namespace() == namespace)
}

impl Planner {
    /// Whether any rule in force here names other pods.
    pub fn needs_all_pods(&self) -> bool {
        !self.groups.is_empty()
    }

    fn touch_links(&mut self, affected: impl Fn(&Name) -> bool) {
        let links = self
            .leases
            .iter()
            .filter(|(_, lease)| lease.pod.as_ref().is_some_and(&affected));
        self.dirty_links.extend(links.map(|(link, _)| link.clone()));
    }

    pub fn set_dns_address(&mut self, address: Option<IpAddr>) {
        if std::mem::replace(&mut self.dns_address, address) != address {
            self.touch_links(|_| true);
        }
    }

    pub fn set_policy(&mut self, name: Name, policy: Option<Policy>) {
        self.touch_links(|pod| pod.namespace() == name.namespace());
        match policy {
            Some(policy) => self.policies.insert(name, policy),
            None => self.policies.remove(&name),
        };
    }

    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        if self.namespaces.get(name) == labels.as_ref() {
            return;
        }
        match labels {
            Some(labels) => self.namespaces.insert(name.to_owned(), labels),
            None => self.namespaces.remove(name),
        };
        let leased = self.leases.values().filter(|lease| {
            lease
                .pod
                .as_ref()
                .is_some_and(|pod| pod.namespace() == name)
        });
        self.dirty_addresses.extend(
            in_namespace(&self.pods, name)
                .flat_map(|(_, pod)| &pod.addresses)
                .chain(leased.flat_map(|lease| &lease.addresses)),
        );
        self.touch_links(|_| name == "kube-system");
    }

    pub fn set_local_pod(&mut self, name: Name, pod: Option<Pod>) {
        for (link, lease) in self
            .leases
            .iter_mut()
            .filter(|(_, lease)| lease.pod.as_ref() == Some(&name))
        {
            self.dirty_links.insert(link.clone());
            self.dirty_addresses.extend(&lease.addresses);
            // A sandbox may outlast its Pod object, and keeps the labels that it had last.
            if let Some(pod) = self.local_pods.get(&name).filter(|pod| lease.is_of(pod)) {
                lease.labels = pod.labels.clone();
            }
        }
        self.local_pods.remove(&name);
        self.local_pods.extend(pod.map(|pod| (name, pod)));
    }

    pub fn set_remote_pod(&mut self, name: Name, pod: Option<Pod>) {
        let pod = pod.filter(|pod| !pod.host_network && !pod.addresses.is_empty());
        for address in self
            .pods
            .remove(&name)
            .iter()
            .flat_map(|pod| &pod.addresses)
        {
            self.dirty_addresses.insert(*address);
            self.claimants.remove(&(*address, name.clone()));
        }
        for address in pod.iter().flat_map(|pod| &pod.addresses) {
            self.dirty_addresses.insert(*address);
            self.claimants.insert((*address, name.clone()));
        }
        self.pods.extend(pod.map(|pod| (name, pod)));
    }

    /// For when the pods of other nodes are no longer watched.
    pub fn forget_remote_pods(&mut self) {
        let names: Vec<_> = self.pods.keys().cloned().collect();
        names
            .into_iter()
            .for_each(|name| self.set_remote_pod(name, None));
    }

    pub fn has_policies(&self) -> bool {
        !self.policies.is_empty()
    }

    pub fn has_policies_in(&self, namespace: &str) -> bool {
        in_namespace(&self.policies, namespace).next().is_some()
    }

    pub fn set_lease(&mut self, link: &str, lease: Option<Lease>) {
        self.dirty_addresses.extend(
            self.leases
                .remove(link)
                .iter()
                .chain(&lease)
                .flat_map(|lease| &lease.addresses),
        );
        self.leases
            .extend(lease.map(|lease| (link.to_owned(), lease)));
        self.dirty_links.insert(link.to_owned());
    }

    fn holder_of_lease(&self, lease: &Lease) -> Option<Holder> {
        let name = lease.pod.as_ref()?;
        let pod = self.local_pods.get(name).filter(|pod| lease.is_of(pod));
        Some(Holder {
            remote: None,
            namespace: name.namespace().to_owned(),
            labels: pod.map_or(&lease.labels, |pod| &pod.labels).clone(),
            named_ports: pod.map(|pod| pod.named_ports.clone()).unwrap_or_default(),
        })
    }

    /// On this node the leases know best. Elsewhere, of two Pods that show one address, the one
    /// that is shutting down has lost it; if that does not decide, neither gets its rights.
    fn holder(&self, address: IpAddr) -> Option<Holder> {
        if let Some(lease) = self
            .leases
            .values()
            .find(|lease| lease.addresses.contains(&address))
        {
            return self.holder_of_lease(lease);
        }
        let names = self
            .claimants
            .range((address, Name::default())..)
            .take_while(|(other, _)| *other == address);
        let mut pods: Vec<_> = names
            .filter_map(|(_, name)| self.pods.get_key_value(name))
            .collect();
        if pods.len() > 1 {
            pods.retain(|(_, pod)| !pod.terminating);
        }
        let [(name, pod)] = pods[..] else { return None };
        Some(Holder {
            remote: Some(stable_hash(&[name.namespace(), name.name(), &pod.uid])),
            namespace: name.namespace().to_owned(),
            labels: pod.labels.clone(),
            named_ports: pod.named_ports.clone(),
        })
    }

    fn guard(&self, lease: &Lease) -> Option<PodPolicy> {
        let holder = self.holder_of_lease(lease)?;
        let rules = |direction| {
            let mut binding = isolating(
                in_namespace(&self.policies, &holder.namespace),
                &holder.namespace,
                &holder.labels,
                direction,
            )
            .peekable();
            binding
                .peek()
                .is_some()
                .then(|| binding.flat_map(|(_, rules)| rules).collect::<Vec<_>>())
        };
        let (ingress, egress) = (rules(Direction::Ingress), rules(Direction::Egress));
        let (labels, named_ports) = dns_pod();
        let system = self
            .namespaces
            .get("kube-system")
            .cloned()
            .unwrap_or_default();
        let pod = Some(Identity {
            namespace: "kube-system",
            namespace_labels: &system,
            labels: &labels,
            named_ports: &named_ports,
        });
        let reaches_dns = |protocol: &Protocol| {
            self.dns_address
                .map(|address| Party { address, pod })
                .is_some_and(|dns| {
                    egress
                        .iter()
                        .flatten()
                        .any(|rule| rule.allows(&dns, &dns, *protocol, 53))
                })
        };
        let guard = PodPolicy {
            own: lease.addresses.clone(),
            dns: [Protocol::Udp, Protocol::Tcp]
                .into_iter()
                .filter(reaches_dns)
                .collect(),
            ingress: ingress.map(|rules| {
                rules
                    .iter()
                    .map(|rule| passage(rule, Some(&holder.named_ports)))
                    .collect()
            }),
            egress: egress.map(|rules| rules.iter().map(|rule| passage(rule, None)).collect()),
        };
        (guard.ingress.is_some() || guard.egress.is_some()).then_some(guard)
    }

    fn share_passages(&mut self, guard: &mut PodPolicy) {
        for passages in [&mut guard.ingress, &mut guard.egress]
            .into_iter()
            .flatten()
        {
            for own in std::mem::take(passages) {
                let shared = self.passages.get(&own).cloned().unwrap_or(own);
                self.passages.insert(shared.clone());
                passages.insert(shared);
            }
        }
    }

    pub fn take_updates(&mut self) -> Update {
        let mut update = Update::default();
        let mut fresh = BTreeSet::new();
        for link in std::mem::take(&mut self.dirty_links) {
            let mut guard = self.leases.get(&link).and_then(|lease| self.guard(lease));
            guard
                .iter_mut()
                .for_each(|guard| self.share_passages(guard));
            if guard.as_ref() == self.guards.get(&link) {
                continue;
            }
            for group in guard.iter().flat_map(PodPolicy::groups) {
                if !self.groups.contains_key(group) {
                    fresh.insert(group.clone());
                }
                self.groups.entry(group.clone()).or_default().0 += 1;
            }
            for group in self.guards.remove(&link).iter().flat_map(PodPolicy::groups) {
                self.groups.entry(group.clone()).or_default().0 -= 1;
            }
            self.guards
                .extend(guard.clone().map(|guard| (link.clone(), guard)));
            update.guards.push((link, guard));
        }
        if !update.guards.is_empty() {
            self.passages
                .retain(|passage| Arc::strong_count(passage) > 1);
            update.groups.extend(
                self.groups
                    .extract_if(|_, (users, _)| *users == 0)
                    .map(|(group, _)| (group, false)),
            );
        }
        let dirty = std::mem::take(&mut self.dirty_addresses);
        if !fresh.is_empty() {
            let all: BTreeSet<_> = self
                .claimants
                .iter()
                .map(|(address, _)| *address)
                .chain(
                    self.leases
                        .values()
                        .flat_map(|lease| lease.addresses.clone()),
                )
                .collect();
            all.into_iter()
                .for_each(|address| self.place(address, Some(&fresh), &mut update));
            update
                .groups
                .extend(fresh.into_iter().map(|group| (group, true)));
        }
        if self.groups.is_empty() {
            self.admitted.clear();
        } else {
            dirty
                .into_iter()
                .for_each(|address| self.place(address, None, &mut update));
        }
        update
    }

    /// Puts an address into the groups that hold its pod, and takes it out of the rest.
    fn place(&mut self, address: IpAddr, only: Option<&BTreeSet<Arc<IpSet>>>, update: &mut Update) {
        let (holder, none) = (self.holder(address), Labels::new());
        // With its labels unknown, a namespace would pass every `NotIn`.
        let unseen = holder
            .as_ref()
            .is_some_and(|holder| !self.namespaces.contains_key(&holder.namespace));
        let is_admitted = |peer: &Peer| {
            !(unseen
                && matches!(peer, Peer::Pods(PodSet { scope: Scope::Selected(selector), .. }) if !selector.is_empty()))
        };
        let remote = holder.as_ref().and_then(|holder| holder.remote);
        if self
            .admitted
            .get(&address)
            .is_some_and(|last| Some(*last) != remote)
        {
            self.admitted.remove(&address);
            update.departed.push(address);
        }
        let pod = holder.as_ref().map(|holder| Identity {
            namespace: &holder.namespace,
            namespace_labels: self.namespaces.get(&holder.namespace).unwrap_or(&none),
            labels: &holder.labels,
            named_ports: &holder.named_ports,
        });
        for (group, (_, members)) in self
            .groups
            .iter_mut()
            .filter(|(group, _)| only.is_none_or(|only| only.contains(*group)))
        {
            let wanted: Vec<Member> = match (
                pod.filter(|_| {
                    is_admitted(&group.peer) && group.peer.holds(&Party { address, pod })
                }),
                &group.named_port,
            ) {
                (None, _) => Vec::new(),
                (Some(_), None) => vec![(address, None)],
                (Some(pod), Some((protocol, name))) => resolve(pod.named_ports, *protocol, name)
                    .map(|port| (address, Some(port)))
                    .collect(),
            };
            if let Some(remote) = remote.filter(|_| !wanted.is_empty()) {
                self.admitted.insert(address, remote);
            }
            let gone = members.extract_if((address, None)..=(address, Some(u16::MAX)), |member| {
                !wanted.contains(member)
            });
            update
                .members
                .extend(gone.map(|member| (group.clone(), member, false)));
            update.members.extend(
                wanted
                    .into_iter()
                    .filter(|member| members.insert(*member))
                    .map(|member| (group.clone(), member, true)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::labels::{LabelSelector, Operator, Requirement};
    use crate::policy::Rule;

    #[test]
    fn a_peer_counts_from_when_its_namespace_is_known_until_it_departs() {
        let untrusted = Requirement {
            key: "untrusted".into(),
            operator: Operator::DoesNotExist,
            values: Vec::new(),
        };
        let scope = Scope::Selected(LabelSelector {
            match_expressions: vec![untrusted],
            ..LabelSelector::default()
        });
        let rule = Rule {
            peers: Some(vec![Peer::Pods(PodSet {
                scope,
                pods: LabelSelector::default(),
            })]),
            ports: None,
        };
        let (mut planner, address) = (Planner::default(), IpAddr::from([10, 0, 0, 1]));
        planner.set_policy(
            Name::new("a", "p"),
            Some(Policy {
                ingress: Some(vec![rule]),
                ..Policy::default()
            }),
        );
        planner.set_lease(
            "link",
            Some(Lease {
                pod: Some(Name::new("a", "local")),
                ..Lease::default()
            }),
        );
        planner.set_remote_pod(
            Name::new("b", "peer"),
            Some(Pod {
                addresses: vec![address],
                ..Pod::default()
            }),
        );
        assert_eq!(planner.take_updates().members.len(), 0);
        planner.set_namespace("b", Some(Labels::new()));
        assert_eq!(planner.take_updates().members.len(), 1);
        planner.set_remote_pod(Name::new("b", "peer"), None);
        assert_eq!(planner.take_updates().departed, [address]);
    }
}
