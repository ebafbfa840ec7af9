//! Keeps the sets, and the chains of policies, groups and pods, as the policy planner wants them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use marline_model::net::{IpFamily, POLICY_TABLE};
use marline_model::objects::Name;
use marline_model::policy::{Direction, PodPolicy, PolicyChange, Subjects, Update};
use marline_netlink::nftables::{Batch, Datum, Nftables, Value, Verdict};

use super::base_chains::{self, denied_chain, isolated_pods};
use super::rules::{Renderer, accept_own};
use super::sets::{Sets, Spans};
use super::{chains, picked_up};
use crate::nftables::rules::{goto, jump};
use crate::nftables::{Change, Table};

struct PolicyChain {
    name: String,
    /// The interval sets to which it holds a reference.
    spans: Vec<Arc<Spans>>,
}

/// The chain that jumps to all the policies with the same subjects.
struct GroupChain {
    name: String,
    policies: BTreeMap<Name, PolicyChain>,
}

/// The policy table of one family.
pub struct PolicyTable {
    pub table: Table,
    sets: Sets,
    groups: HashMap<Arc<Subjects>, GroupChain>,
    /// The address of each isolated pod, by its link and the direction.
    pods: HashMap<(String, Direction), IpAddr>,
}

fn pod_chain(link: &str, direction: Direction) -> String {
    match direction {
        Direction::Ingress => format!("to-{link}"),
        Direction::Egress => format!("from-{link}"),
    }
}

fn map_element(link: &str, direction: Direction) -> (Datum, Value) {
    let verdict = goto(&pod_chain(link, direction));
    (Datum::default().link(link), Value::Verdict(verdict))
}

impl PolicyTable {
    pub fn new(family: IpFamily) -> Self {
        let mut table = Table::new(family, POLICY_TABLE);
        base_chains::add_to(&mut table);
        PolicyTable {
            table,
            sets: Sets::default(),
            groups: HashMap::new(),
            pods: HashMap::new(),
        }
    }

    pub fn isolates_pods(&self) -> bool {
        !self.pods.is_empty()
    }

    pub fn update(&mut self, update: &Update) {
        for ip_set in &update.new_sets {
            self.sets.add_ip_set(&mut self.table, ip_set);
        }
        for change in &update.members {
            self.sets.change_member(&mut self.table, change);
        }
        let mut regrouped = BTreeSet::new();
        for change in &update.policies {
            if self.set_policy_chain(change) {
                regrouped.insert(&change.subjects);
            }
        }
        for subjects in regrouped {
            self.set_group_chain(subjects);
        }
        for (link, policy) in &update.pods {
            for direction in Direction::BOTH {
                let isolating = policy.as_ref().filter(|it| it.isolates(direction));
                self.set_pod_chain(link, direction, isolating);
            }
        }
        for ip_set in &update.unused_sets {
            self.sets.remove_ip_set(&mut self.table, ip_set);
        }
        self.table.set_wanted(self.isolates_pods());
    }

    /// Returns whether the policy has joined or left its group.
    fn set_policy_chain(&mut self, change: &PolicyChange) -> bool {
        let (table, direction) = (&mut self.table, change.subjects.direction);
        let group = self.groups.entry(change.subjects.clone());
        let group = group.or_insert_with(|| {
            let name = chains::unused_name(table, "selected", &change.subjects);
            table.set_chain(&name, None, Vec::new());
            GroupChain {
                name,
                policies: BTreeMap::new(),
            }
        });
        let old = group.policies.remove(&change.name);
        if let Some(rules) = &change.rules {
            let name = match &old {
                Some(old) => old.name.clone(),
                None => chains::policy_chain_name(table, direction, &change.name),
            };
            let mut renderer = Renderer {
                table,
                sets: &mut self.sets,
                spans: Vec::new(),
            };
            let accept = |rule| renderer.accept(direction, rule);
            let (rules, spans) = (rules.iter().flat_map(accept).collect(), renderer.spans);
            chains::set(table, &name, rules, Vec::new());
            (group.policies).insert(change.name.clone(), PolicyChain { name, spans });
        } else if let Some(old) = &old {
            chains::remove(table, &old.name);
        }
        // The old sets go last, so that one that both versions use is not written again.
        for spans in old.iter().flat_map(|old| &old.spans) {
            self.sets.release_spans(table, spans);
        }
        old.is_some() != change.rules.is_some()
    }

    fn set_group_chain(&mut self, subjects: &Subjects) {
        let Some(group) = self.groups.get(subjects) else {
            return;
        };
        if group.policies.is_empty() {
            chains::remove(&mut self.table, &group.name);
            self.groups.remove(subjects);
        } else {
            let policies = group.policies.values();
            let jumps = policies.map(|policy| self.table.rule().then(jump(&policy.name)));
            let jumps = jumps.collect();
            chains::set(&mut self.table, &group.name, jumps, Vec::new());
        }
    }

    fn set_pod_chain(&mut self, link: &str, direction: Direction, policy: Option<&PodPolicy>) {
        let (table, chain) = (&mut self.table, pod_chain(link, direction));
        let (key, verdict) = map_element(link, direction);
        let map = isolated_pods(direction);
        if self.pods.remove(&(link.to_owned(), direction)).is_some() {
            table.change_map(map, key.clone(), verdict.clone(), Change::Remove);
        }
        let addresses = policy.iter().flat_map(|policy| &policy.own);
        let own: Vec<_> = addresses.filter(|it| table.family.holds(**it)).collect();
        let (Some(policy), Some(address)) = (policy, own.first()) else {
            return chains::remove(table, &chain);
        };
        let groups = policy
            .groups(direction)
            .filter_map(|it| self.groups.get(it));
        let jumps = groups.map(|it| table.rule().then(jump(&it.name))).collect();
        let mut ending = Vec::from_iter(own.iter().map(|it| accept_own(table, direction, **it)));
        ending.push(table.rule().then(goto(&denied_chain(direction))));
        chains::set(table, &chain, jumps, ending);
        table.change_map(map, key, verdict, Change::Add);
        self.pods.insert((link.to_owned(), direction), **address);
    }

    /// Whether the kernel isolates every pod that it should, if perhaps by older policies. What
    /// cannot be read counts as missing.
    pub fn is_enforced(&self, kernel: &mut Nftables) -> bool {
        let rules = kernel.rules(&self.table.id).unwrap_or_default();
        let mut in_direction = |direction| {
            let denied = denied_chain(direction);
            let denying = [Verdict::Drop, goto(&denied)].map(Some);
            let denials = rules.iter().filter(|rule| denying.contains(&rule.verdict));
            let denies: HashSet<_> = denials.map(|rule| &rule.chain).collect();
            let elements = kernel.elements(&self.table.id, &isolated_pods(direction).name);
            let elements: HashMap<_, _> = elements.unwrap_or_default().into_iter().collect();
            let mut pods = self.pods.keys().filter(|(_, own)| *own == direction);
            denies.contains(&denied)
                && pods.all(|(link, _)| {
                    let (key, verdict) = map_element(link, direction);
                    elements.get(&key) == Some(&verdict)
                        && denies.contains(&pod_chain(link, direction))
                })
        };
        base_chains::are_among(&rules) && Direction::BOTH.into_iter().all(&mut in_direction)
    }

    /// Adds to a batch that restores the table what must come with it after a lapse.
    pub fn write_lapse(&self, batch: &mut Batch) {
        for address in self.pods.values().collect::<BTreeSet<_>>() {
            picked_up::write_lapse(&self.table, *address, batch);
        }
    }
}
