//! The policy table: a chain for each rule, a set for each group of peers, and for each isolated
//! pod and direction a chain of jumps.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Debug;
use std::sync::Arc;

use marline_model::net::{IpFamily, stable_hash};
use marline_model::policy::{Direction, IpSet, Match, Member, PodPolicy, PolicyRule, Update};
use marline_netlink::Error;
use marline_netlink::nftables::Field::{
    self, CtState, Destination, InputLink, OutputLink, Port, Source,
};
use marline_netlink::nftables::{
    Datum, HookPoint, Nftables, Rule, Set, SetKind, TableId, Value, Verdict,
};

use crate::hooks::{
    ESTABLISHED_OR_RELATED, FILTER, POLICY_TABLE, filter, goto, jump, kernel_family, key_of,
};
use crate::table::Table;

static INGRESS: Set = Set::new("ingress", &[OutputLink], SetKind::VerdictMap);
static EGRESS: Set = Set::new("egress", &[InputLink], SetKind::VerdictMap);
const ICMPV6: u8 = 58;

/// One family's.
pub struct PolicyTable {
    pub table: Table,
    family: IpFamily,
    sets: HashMap<Arc<IpSet>, Set>,
    /// What each link's chain jumps to.
    guarded: HashMap<(String, Direction), Vec<PolicyRule>>,
    /// Each with its name and the number of its users.
    shared_chains: HashMap<(Direction, PolicyRule), (String, usize)>,
}

fn denied(direction: Direction) -> String {
    format!("denied-{direction}")
}

fn peer_of(direction: Direction) -> Field {
    match direction {
        Direction::Ingress => Source,
        Direction::Egress => Destination,
    }
}

impl PolicyTable {
    pub fn new(family: IpFamily) -> Self {
        let mut table = Table::new(kernel_family(family), POLICY_TABLE);
        let known = table
            .rule()
            .has_bits(CtState, ESTABLISHED_OR_RELATED)
            .then(Verdict::Accept);
        let judge = |map: &Set| {
            vec![
                known.clone(),
                Rule::new(kernel_family(family)).vmap(map.key, map),
            ]
        };
        table.add_set(&INGRESS);
        table.add_set(&EGRESS);
        // Two base chains, because accepting ends only the chain that accepts.
        table.set_chain(
            "forward-egress",
            filter(HookPoint::Forward, FILTER + 1),
            judge(&EGRESS),
        );
        table.set_chain(
            "forward-ingress",
            filter(HookPoint::Forward, FILTER + 2),
            judge(&INGRESS),
        );
        // Neighbour discovery with the node must go on, however isolated the pod is.
        let on_link = ["fe80::/10", "ff02::/16"]
            .into_iter()
            .filter(|_| family == IpFamily::V6)
            .filter_map(|range| range.parse().ok());
        let mut input: Vec<_> = on_link
            .map(|range| {
                table
                    .rule()
                    .protocol(ICMPV6)
                    .within(Destination, range)
                    .then(Verdict::Accept)
            })
            .collect();
        input.extend(judge(&EGRESS));
        table.set_chain("input-egress", filter(HookPoint::Input, FILTER + 1), input);
        for direction in Direction::BOTH {
            table.set_chain(
                &denied(direction),
                None,
                vec![table.rule().counter().then(Verdict::Drop)],
            );
        }
        PolicyTable {
            table,
            family,
            sets: HashMap::new(),
            guarded: HashMap::new(),
            shared_chains: HashMap::new(),
        }
    }

    pub fn update(&mut self, update: &Update) {
        for group in &update.new_sets {
            let (prefix, key): (_, &[Field]) = match group.named_port {
                Some(_) => ("ports", &[Destination, Port]),
                None => ("pods", &[Destination]),
            };
            let set = Set {
                name: self.unused_name(prefix, group).into(),
                key,
                kind: SetKind::Plain,
            };
            self.table.add_set(&set);
            self.sets.insert(group.clone(), set);
        }
        for change in update
            .members
            .iter()
            .filter(|it| self.family.holds(it.member.address))
        {
            let (Member { address, port }, present) = (&change.member, &change.present);
            if let Some(set) = self.sets.get(&change.set) {
                self.table.mark(
                    set,
                    port.iter()
                        .fold(key_of(*address), |key, port| key.port(*port)),
                    Value::None,
                    *present,
                );
            }
        }
        for (link, guard) in &update.pods {
            let guard = guard
                .as_ref()
                .filter(|guard| guard.own.iter().any(|address| self.family.holds(*address)));
            Direction::BOTH
                .into_iter()
                .for_each(|direction| self.set_guard(link, direction, guard));
        }
        for group in &update.unused_sets {
            self.sets
                .remove(group)
                .iter()
                .for_each(|set| self.table.remove_set(set));
        }
        self.table.set_wanted(!self.guarded.is_empty());
    }

    /// The hash is no defence against someone who seeks a collision, so taken names are skipped.
    fn unused_name(&self, prefix: &str, content: &impl Debug) -> String {
        let mut hash = stable_hash(&[&format!("{content:?}")]);
        loop {
            let name = format!("{prefix}-{hash:016x}");
            if !self.table.has(&name) {
                return name;
            }
            hash = hash.wrapping_add(1);
        }
    }

    /// Returns the name of the passage's chain.
    fn use_passage(&mut self, direction: Direction, passage: &PolicyRule) -> String {
        let key = (direction, passage.clone());
        if let Some((name, users)) = self.shared_chains.get_mut(&key) {
            *users += 1;
            return name.clone();
        }
        let name = self.unused_name("allow", &key);
        let matches = passage
            .iter()
            .filter_map(|allowance| self.matching(allowance, peer_of(direction)));
        let rules = matches.map(|rule| rule.then(Verdict::Accept)).collect();
        self.table.set_chain(&name, None, rules);
        self.shared_chains.insert(key, (name.clone(), 1));
        name
    }

    fn release_passage(&mut self, direction: Direction, passage: PolicyRule) {
        if let Entry::Occupied(mut entry) = self.shared_chains.entry((direction, passage)) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                self.table.remove_chain(&entry.remove().0);
            }
        }
    }

    fn set_guard(&mut self, link: &str, direction: Direction, guard: Option<&PodPolicy>) {
        let (map, chain) = match direction {
            Direction::Ingress => (&INGRESS, format!("to-{link}")),
            Direction::Egress => (&EGRESS, format!("from-{link}")),
        };
        let isolated = guard.and_then(|guard| Some((guard, guard.rules(direction)?)));
        let entry = (link.to_owned(), direction);
        let before = self.guarded.remove(&entry);
        if before.is_some() != isolated.is_some() {
            let verdict = Value::Verdict(goto(&chain));
            self.table.mark(
                map,
                Datum::default().link(link),
                verdict,
                isolated.is_some(),
            );
        }
        if let Some((guard, passages)) = isolated {
            let mut rules = Vec::new();
            for passage in passages {
                let name = self.use_passage(direction, passage);
                rules.push(self.table.rule().then(jump(&name)));
            }
            rules.extend(self.closing_rules(direction, guard));
            self.table.set_chain(&chain, None, rules);
            self.guarded
                .insert(entry, passages.iter().cloned().collect());
        } else {
            self.table.remove_chain(&chain);
        }
        for passage in before.into_iter().flatten() {
            self.release_passage(direction, passage);
        }
    }

    /// What the pod may do whatever the policies say, and then the drop.
    fn closing_rules(&self, direction: Direction, guard: &PodPolicy) -> Vec<Rule> {
        let (peer, mut rules) = (peer_of(direction), Vec::new());
        rules.extend(
            guard
                .own
                .iter()
                .filter(|own| self.family.holds(**own))
                .map(|own| self.table.rule().within(peer, (*own).into())),
        );
        if direction == Direction::Egress {
            for dns in guard
                .dns
                .iter()
                .filter(|dns| self.family.holds(dns.address))
            {
                let to_server = self.table.rule().within(Destination, dns.address.into());
                rules.push(to_server.protocol(dns.protocol.number()).port(dns.port));
            }
        }
        rules
            .into_iter()
            .map(|rule| rule.then(Verdict::Accept))
            .chain([self.table.rule().then(goto(&denied(direction)))])
            .collect()
    }

    fn matching(&self, allowance: &Match, peer: Field) -> Option<Rule> {
        let mut rule = self.table.rule();
        if let Some((protocol, first, last)) = allowance.ports {
            rule = rule.protocol(protocol.number()).ports(first, last);
        }
        if let Some((first, last)) = allowance.addresses {
            if !self.family.holds(first) {
                return None;
            }
            rule = rule.between(peer, first, last);
        }
        if let Some(group) = &allowance.ip_set {
            let set = self.sets.get(group)?;
            rule = rule.in_set(&[peer, Port][..set.key.len()], set);
        }
        Some(rule)
    }
}

/// The packets dropped in each direction since the table was last written whole.
pub fn read_drops(kernel: &mut Nftables) -> Result<[u64; 2], Error> {
    let mut drops = [0; 2];
    for family in IpFamily::BOTH.map(kernel_family) {
        for rule in kernel.rules(&TableId::new(family, POLICY_TABLE))? {
            for (total, direction) in drops.iter_mut().zip(Direction::BOTH) {
                *total += if rule.chain == denied(direction) {
                    rule.packets
                } else {
                    0
                };
            }
        }
    }
    Ok(drops)
}
