//! Changes to the ruleset, committed together.

use super::chain::Hook;
use super::connection::Nftables;
use super::datum::Datum;
use super::element::{Value, write_element};
use super::framing;
use super::rule::Rule;
use super::set::Set;
use super::table::TableId;
use crate::message::{self, Message, Writer};
use crate::uapi::netfilter::*;
use crate::uapi::netlink::{NLM_F_APPEND, NLM_F_CREATE};
use crate::uapi::nftables::*;
use crate::uapi::structs::{Header, nfgenmsg, nlmsghdr};
use crate::{Error, Family, nfnetlink};

/// The messages that begin and end a batch name its subsystem in `res_id`.
const FRAME_HEADER: nfgenmsg = nfgenmsg {
    res_id: NFNL_SUBSYS_NFTABLES.to_be(),
    ..nfnetlink::header(NFPROTO_UNSPEC)
};
/// The length of those two messages together.
const FRAME_LEN: usize = 2 * (nlmsghdr::LEN + nfgenmsg::LEN);
/// An element takes at most about 300 bytes, and their list must stay below 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 200;

/// One transaction, unless it outgrows the socket's buffer: then it is cut at the places marked
/// by [`Batch::may_split`].
#[derive(Default)]
pub struct Batch {
    writer: Writer,
    splits: Vec<usize>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.writer.bytes.is_empty()
    }

    pub fn size(&self) -> usize {
        self.writer.bytes.len()
    }

    #[cfg(feature = "listing")]
    pub(super) fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        message::messages(&self.writer.bytes)
    }

    pub fn may_split(&mut self) {
        self.splits.push(self.size());
    }

    fn push(
        &mut self,
        operation: u16,
        flags: u16,
        table: &TableId,
        body: impl FnOnce(&mut Writer),
    ) {
        framing::write(&mut self.writer, operation, flags, table, body);
    }

    /// Also clears `NFT_TABLE_F_DORMANT` on a table that exists.
    pub fn add_table(&mut self, table: &TableId) {
        self.push(NFT_MSG_NEWTABLE, NLM_F_CREATE, table, |w| {
            w.be32(NFTA_TABLE_FLAGS, 0);
        });
    }

    /// Deletes the table if it exists. It is added first, since deleting a missing table would
    /// fail the whole transaction.
    pub fn delete_table(&mut self, table: &TableId) {
        self.push(NFT_MSG_NEWTABLE, NLM_F_CREATE, table, |_| {});
        self.push(NFT_MSG_DELTABLE, 0, table, |_| {});
    }

    pub fn add_chain(&mut self, table: &TableId, name: &str, hook: Option<Hook>) {
        self.push(NFT_MSG_NEWCHAIN, NLM_F_CREATE, table, |w| {
            w.text(NFTA_CHAIN_NAME, name);
            if let Some(hook) = hook {
                hook.write(w);
            }
        });
    }

    pub fn flush_chain(&mut self, table: &TableId, name: &str) {
        self.push(NFT_MSG_DELRULE, 0, table, |w| {
            w.text(NFTA_RULE_CHAIN, name);
        });
    }

    pub fn delete_chain(&mut self, table: &TableId, name: &str) {
        self.push(NFT_MSG_DELCHAIN, 0, table, |w| {
            w.text(NFTA_CHAIN_NAME, name);
        });
    }

    pub fn add_rule(&mut self, table: &TableId, chain: &str, rule: &Rule) {
        self.push(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, table, |w| {
            w.text(NFTA_RULE_CHAIN, chain)
                .nest(NFTA_RULE_EXPRESSIONS, |w| w.bytes.extend(&rule.expressions));
        });
    }

    pub fn delete_rule(&mut self, table: &TableId, chain: &str, handle: u64) {
        self.push(NFT_MSG_DELRULE, 0, table, |w| {
            w.text(NFTA_RULE_CHAIN, chain)
                .be64(NFTA_RULE_HANDLE, handle);
        });
    }

    pub fn add_set(&mut self, table: &TableId, family: Family, set: &Set) {
        self.push(NFT_MSG_NEWSET, NLM_F_CREATE, table, |w| {
            set.write(w, family)
        });
    }

    pub fn delete_set(&mut self, table: &TableId, name: &str) {
        self.push(NFT_MSG_DELSET, 0, table, |w| {
            w.text(NFTA_SET_NAME, name);
        });
    }

    /// Appends one `NFT_MSG_NEWSETELEM` or `NFT_MSG_DELSETELEM`, unless there are no elements.
    fn push_elements<'a>(
        &mut self,
        operation: u16,
        table: &TableId,
        set: &str,
        elements: impl Iterator<Item = (&'a Datum, &'a Value)>,
    ) {
        let mut elements = elements.peekable();
        if elements.peek().is_none() {
            return;
        }
        let deleting = operation == NFT_MSG_DELSETELEM;
        let flags = if deleting { 0 } else { NLM_F_CREATE };
        self.push(operation, flags, table, |w| {
            w.text(NFTA_SET_ELEM_LIST_SET, set);
            w.nest(NFTA_SET_ELEM_LIST_ELEMENTS, |w| {
                for (key, value) in elements {
                    write_element(w, key, value, deleting);
                }
            });
        });
    }

    /// Changes elements from an old value to a new one; `None` is absence. The batch may split
    /// between elements, but never between the two halves of one change.
    pub fn change_elements(
        &mut self,
        table: &TableId,
        set: &str,
        changes: &[(&Datum, Option<&Value>, Option<&Value>)],
    ) {
        for chunk in changes.chunks(ELEMENTS_PER_MESSAGE) {
            let removed = chunk.iter().filter_map(|&(key, old, _)| Some((key, old?)));
            let added = chunk.iter().filter_map(|&(key, _, new)| Some((key, new?)));
            self.push_elements(NFT_MSG_DELSETELEM, table, set, removed);
            self.push_elements(NFT_MSG_NEWSETELEM, table, set, added);
            self.may_split();
        }
    }
}

impl Nftables {
    pub fn commit(&mut self, mut batch: Batch) -> Result<(), Error> {
        batch.may_split();
        let bytes = &batch.writer.bytes;
        let room = self.largest_batch.saturating_sub(FRAME_LEN);
        let mut start = 0;
        while start < bytes.len() {
            let mut ends = batch.splits.iter().copied().filter(|end| *end > start);
            let nearest = ends.next().unwrap_or(bytes.len());
            let end = ends
                .take_while(|end| end - start <= room)
                .last()
                .unwrap_or(nearest);
            self.transact(&bytes[start..end])?;
            start = end;
        }
        Ok(())
    }

    fn transact(&mut self, messages: &[u8]) -> Result<(), Error> {
        let mut framed = Writer {
            bytes: Vec::with_capacity(messages.len() + FRAME_LEN),
        };
        framed.message(NFNL_MSG_BATCH_BEGIN, 0, FRAME_HEADER, |_| {});
        framed.bytes.extend(messages);
        framed.message(NFNL_MSG_BATCH_END, 0, FRAME_HEADER, |_| {});
        self.socket
            .exchange(&mut framed.bytes, |_| {})
            .map_err(|refusal| {
                let refused = message::messages(&framed.bytes)
                    .nth(refusal.index)
                    .and_then(describe);
                let action = refused.as_deref().unwrap_or("change the nftables ruleset");
                refusal.error.during(action)
            })?;
        self.commits = self.commits.wrapping_add(1);
        Ok(())
    }
}

/// What a request attempts, for the error message when it is refused.
pub(super) fn describe(request: Message) -> Option<String> {
    let (table, attributes) = framing::parse(request)?;
    let (action, name_attribute) = match framing::operation(request)? {
        NFT_MSG_NEWTABLE | NFT_MSG_DELTABLE => {
            return Some(format!("write nftables table {table}"));
        }
        NFT_MSG_NEWCHAIN => ("add chain", NFTA_CHAIN_NAME),
        NFT_MSG_DELCHAIN => ("delete chain", NFTA_CHAIN_NAME),
        NFT_MSG_NEWRULE => ("add a rule to chain", NFTA_RULE_CHAIN),
        NFT_MSG_DELRULE => ("delete rules of chain", NFTA_RULE_CHAIN),
        NFT_MSG_NEWSET => ("add set", NFTA_SET_NAME),
        NFT_MSG_DELSET => ("delete set", NFTA_SET_NAME),
        NFT_MSG_NEWSETELEM => ("add to set", NFTA_SET_ELEM_LIST_SET),
        NFT_MSG_DELSETELEM => ("delete from set", NFTA_SET_ELEM_LIST_SET),
        _ => return None,
    };
    let name = attributes.text(name_attribute)?;
    Some(format!("{action} {name} in nftables table {table}"))
}
