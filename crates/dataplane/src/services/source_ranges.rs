//! `loadBalancerSourceRanges`. Each distinct list of ranges has one set and one chain, which all
//! the frontends with that list share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use marline_model::services::SourceRanges;
use marline_netlink::nftables::Field::Source;
use marline_netlink::nftables::{Datum, Set, SetKind, Value, Verdict};

use super::sets::{RESTRICTED, SOURCE_LISTS};
use crate::nftables::keys::address_key;
use crate::nftables::rules::goto;
use crate::nftables::{Change, Table};

struct List {
    /// Its chain has the same name.
    set: Set,
    frontends: usize,
}

#[derive(Default)]
pub struct SourceLists(HashMap<SourceRanges, List>);

impl SourceLists {
    pub fn change(&mut self, table: &mut Table, key: Datum, ranges: &SourceRanges, change: Change) {
        let mut entry = match (self.0.entry(ranges.clone()), change) {
            (Entry::Occupied(entry), _) => entry,
            (Entry::Vacant(entry), Change::Add) => entry.insert_entry(add_list(table, ranges)),
            (Entry::Vacant(_), Change::Remove) => return,
        };
        let list = entry.get_mut();
        let verdict = Value::Verdict(goto(&list.set.name));
        table.change_map(&SOURCE_LISTS, key.clone(), verdict, change);
        table.change_set(&RESTRICTED, key, change);
        match change {
            Change::Add => list.frontends += 1,
            Change::Remove if list.frontends > 1 => list.frontends -= 1,
            Change::Remove => {
                let List { set, .. } = entry.remove();
                table.remove_chain(&set.name);
                table.remove_set(&set);
            }
        }
    }
}

fn add_list(table: &mut Table, ranges: &SourceRanges) -> List {
    let mut number = ranges.fingerprint();
    let name = |number: u64| format!("sources-{number:016x}");
    while table.has_name(&name(number)) {
        number = number.wrapping_add(1);
    }
    let set = Set {
        name: name(number).into(),
        key: &[Source],
        kind: SetKind::Ranges,
    };
    table.add_set(&set);
    for range in ranges.ranges() {
        let last = Value::KeyEnd(address_key(range.broadcast()));
        table.change_map(&set, address_key(range.network()), last, Change::Add);
    }
    let stranger = table.rule().not_in_set(&[Source], &set);
    table.set_chain(&set.name, None, vec![stranger.then(Verdict::Drop)]);
    List { set, frontends: 0 }
}
