//! Keeps the IP sets, the rules' chains and the pods' chains as the policy planner wants them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::sync::Arc;

use marline_model::net::{IpFamily, POLICY_TABLE, stable_hash};
use marline_model::policy::{Direction, IpSet, MemberChange, PodPolicy, PolicyRule, Update};
use marline_netlink::nftables::Field::{self, Destination, Port};
use marline_netlink::nftables::{Datum, Set, SetKind, Value};

use super::base_chains::{self, denied_chain, isolated_pods};
use super::rules::{IpSets, accept_implicit, accept_match};
use crate::nftables::keys::address_key;
use crate::nftables::rules::{goto, jump};
use crate::nftables::{Change, Table};

struct RuleChain {
    name: String,
    /// How many pods' chains jump to it.
    references: usize,
}

/// The policy table of one family.
pub struct PolicyTable {
    pub table: Table,
    ip_sets: IpSets,
    rule_chains: HashMap<(Direction, PolicyRule), RuleChain>,
    /// The rules that each pod's chain jumps to, by the name of that chain.
    pod_chains: HashMap<String, Vec<PolicyRule>>,
}

impl PolicyTable {
    pub fn new(family: IpFamily) -> Self {
        let mut table = Table::new(family, POLICY_TABLE);
        base_chains::add_to(&mut table);
        PolicyTable {
            table,
            ip_sets: IpSets::new(),
            rule_chains: HashMap::new(),
            pod_chains: HashMap::new(),
        }
    }

    pub fn update(&mut self, update: &Update) {
        for ip_set in &update.new_sets {
            self.add_ip_set(ip_set);
        }
        for change in &update.members {
            self.change_member(change);
        }
        for (link, policy) in &update.pods {
            let family = self.table.family;
            let has_family = |policy: &&PodPolicy| policy.own.iter().any(|it| family.holds(*it));
            for direction in Direction::BOTH {
                self.set_pod_chain(link, direction, policy.as_ref().filter(has_family));
            }
        }
        for ip_set in &update.unused_sets {
            if let Some(set) = self.ip_sets.remove(ip_set) {
                self.table.remove_set(&set);
            }
        }
        self.table.set_wanted(!self.pod_chains.is_empty());
    }

    /// A name that follows from `content`, so that a restarted agent finds its sets again. A user
    /// could craft a policy whose hash collides with another's, so names in use are skipped.
    fn unused_name(&self, prefix: &str, content: &dyn Debug) -> String {
        let mut hash = stable_hash(&[&format!("{content:?}")]);
        loop {
            let name = format!("{prefix}-{hash:016x}");
            if !self.table.has_name(&name) {
                return name;
            }
            hash = hash.wrapping_add(1);
        }
    }

    fn add_ip_set(&mut self, ip_set: &Arc<IpSet>) {
        let (prefix, key): (_, &[Field]) = match ip_set.named_port {
            Some(_) => ("ports", &[Destination, Port]),
            None => ("pods", &[Destination]),
        };
        let set = Set {
            name: self.unused_name(prefix, ip_set).into(),
            key,
            kind: SetKind::Plain,
        };
        self.table.add_set(&set);
        self.ip_sets.insert(ip_set.clone(), set);
    }

    fn change_member(
        &mut self,
        MemberChange {
            set,
            member,
            present,
        }: &MemberChange,
    ) {
        if !self.table.family.holds(member.address) {
            return;
        }
        let Some(set) = self.ip_sets.get(set) else {
            return;
        };
        let key = match member.port {
            Some(port) => address_key(member.address).port(port),
            None => address_key(member.address),
        };
        let change = if *present {
            Change::Add
        } else {
            Change::Remove
        };
        self.table.change_set(set, key, change);
    }

    fn set_pod_chain(&mut self, link: &str, direction: Direction, policy: Option<&PodPolicy>) {
        let chain = match direction {
            Direction::Ingress => format!("to-{link}"),
            Direction::Egress => format!("from-{link}"),
        };
        let before = self.pod_chains.remove(&chain);
        let now = policy.and_then(|policy| policy.rules(direction));
        if before.is_some() != now.is_some() {
            let change = if now.is_some() {
                Change::Add
            } else {
                Change::Remove
            };
            let (key, verdict) = (Datum::default().link(link), Value::Verdict(goto(&chain)));
            self.table
                .change_map(isolated_pods(direction), key, verdict, change);
        }
        match policy.zip(now) {
            Some((policy, rules)) => self.add_pod_chain(chain, direction, policy, rules),
            None => self.table.remove_chain(&chain),
        }
        // The old rules go last, so that a chain that both versions use is not written again.
        for rule in before.unwrap_or_default() {
            self.release_rule_chain(direction, rule);
        }
    }

    fn add_pod_chain(
        &mut self,
        name: String,
        direction: Direction,
        policy: &PodPolicy,
        rules: &BTreeSet<PolicyRule>,
    ) {
        let mut chain = Vec::new();
        for rule in rules {
            let target = self.acquire_rule_chain(direction, rule);
            chain.push(self.table.rule().then(jump(&target)));
        }
        chain.extend(accept_implicit(&self.table, direction, policy));
        chain.push(self.table.rule().then(goto(&denied_chain(direction))));
        self.table.set_chain(&name, None, chain);
        self.pod_chains
            .insert(name, rules.iter().cloned().collect());
    }

    /// Returns the name of the rule's chain, which the first reference creates.
    fn acquire_rule_chain(&mut self, direction: Direction, rule: &PolicyRule) -> String {
        let key = (direction, rule.clone());
        if let Some(chain) = self.rule_chains.get_mut(&key) {
            chain.references += 1;
            return chain.name.clone();
        }
        let name = self.unused_name("allow", &key);
        let accept = |wanted| accept_match(&self.table, &self.ip_sets, direction, wanted);
        let rules = rule.iter().filter_map(accept).collect();
        self.table.set_chain(&name, None, rules);
        self.rule_chains.insert(
            key,
            RuleChain {
                name: name.clone(),
                references: 1,
            },
        );
        name
    }

    fn release_rule_chain(&mut self, direction: Direction, rule: PolicyRule) {
        if let Entry::Occupied(mut entry) = self.rule_chains.entry((direction, rule)) {
            entry.get_mut().references -= 1;
            if entry.get().references == 0 {
                self.table.remove_chain(&entry.remove().name);
            }
        }
    }
}
