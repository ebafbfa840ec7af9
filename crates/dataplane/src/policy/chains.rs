//! The names of chains and sets, and chains of any length.

use std::fmt::Debug;

use marline_model::net::stable_hash;
use marline_model::objects::Name;
use marline_model::policy::Direction;
use marline_netlink::nftables::Rule;

use crate::nftables::Table;
use crate::nftables::rules::jump;

/// A chain that packets pass is rewritten in one transaction, which in a user namespace may hold as
/// little as 416 KiB.
const MAX_RULES: usize = 256;
/// The kernel takes 255 bytes, and a part's name adds to its chain's.
const MAX_NAME_LEN: usize = 200;

/// A name that follows from `content`, so that a restarted agent finds its sets again. A user could
/// craft a policy whose hash collides with another's, so names in use are skipped.
pub fn unused_name(table: &Table, prefix: &str, content: &dyn Debug) -> String {
    let mut hash = stable_hash(&[&format!("{content:?}")]);
    loop {
        let name = format!("{prefix}-{hash:016x}");
        if !table.has_name(&name) {
            return name;
        }
        hash = hash.wrapping_add(1);
    }
}

/// The policy's own name, if the kernel can hold it and `nft` can read it.
pub fn policy_chain_name(table: &Table, direction: Direction, policy: &Name) -> String {
    let name = format!("{direction}/{policy}");
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/.-".contains(&byte);
    if name.len() <= MAX_NAME_LEN && name.bytes().all(is_plain) {
        name
    } else {
        unused_name(table, &direction.to_string(), policy)
    }
}

fn part_name(chain: &str, index: usize) -> String {
    format!("{chain}_{index}")
}

/// Sets a chain that has `rules` and then `ending`. Many `rules` go into parts that it jumps to.
pub fn set(table: &mut Table, name: &str, mut rules: Vec<Rule>, ending: Vec<Rule>) {
    let mut parts = 0;
    if rules.len() > MAX_RULES {
        for chunk in std::mem::take(&mut rules).chunks(MAX_RULES) {
            let part = part_name(name, parts);
            table.set_chain(&part, None, chunk.to_vec());
            rules.push(table.rule().then(jump(&part)));
            parts += 1;
        }
    }
    remove_parts(table, name, parts);
    rules.extend(ending);
    table.set_chain(name, None, rules);
}

pub fn remove(table: &mut Table, name: &str) {
    remove_parts(table, name, 0);
    table.remove_chain(name);
}

fn remove_parts(table: &mut Table, name: &str, first: usize) {
    for part in (first..).map(|index| part_name(name, index)) {
        if !table.has_name(&part) {
            return;
        }
        table.remove_chain(&part);
    }
}
