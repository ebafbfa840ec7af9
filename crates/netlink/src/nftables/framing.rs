//! What all nftables messages have in common.

use super::table::TableId;
use crate::message::{Attributes, Message, Writer};
use crate::nfnetlink;
use crate::uapi::netfilter::NFNL_SUBSYS_NFTABLES;
use crate::uapi::nftables::*;
use crate::uapi::structs::nfgenmsg;

/// The attribute that names the table has one number in the messages about every kind of object.
const TABLE_NAME: u16 = NFTA_TABLE_NAME;
const _: () = assert!(
    TABLE_NAME == NFTA_CHAIN_TABLE
        && TABLE_NAME == NFTA_RULE_TABLE
        && TABLE_NAME == NFTA_SET_TABLE
        && TABLE_NAME == NFTA_SET_ELEM_LIST_TABLE
);

/// The netlink message type of an `NFT_MSG_*` operation.
pub(super) fn message_type(operation: u16) -> u16 {
    nfnetlink::message_type(NFNL_SUBSYS_NFTABLES, operation)
}

/// The `NFT_MSG_*` operation of a message, if it is one of nftables.
pub(super) fn operation(message: Message) -> Option<u16> {
    nfnetlink::operation(NFNL_SUBSYS_NFTABLES, message.kind)
}

/// Appends a message about `table`, or about an object in it.
pub(super) fn write(
    w: &mut Writer,
    operation: u16,
    flags: u16,
    table: &TableId,
    body: impl FnOnce(&mut Writer),
) {
    let header = nfnetlink::header(table.family);
    w.message(message_type(operation), flags, header, |w| {
        body(w.text(TABLE_NAME, &table.name))
    });
}

/// The table that a message is about, and all of the message's attributes.
pub(super) fn parse(message: Message<'_>) -> Option<(TableId, Attributes<'_>)> {
    let (header, attributes) = message.split::<nfgenmsg>()?;
    let table = TableId {
        family: header.nfgen_family,
        name: attributes.text(TABLE_NAME)?,
    };
    Some((table, attributes))
}

/// Writes a constant, which nftables wraps in an `NFTA_DATA_VALUE` inside the attribute `kind`.
pub(super) fn write_value(w: &mut Writer, kind: u16, value: &[u8]) {
    w.nest(kind, |w| _ = w.raw(NFTA_DATA_VALUE, value));
}

/// Reads what [`write_value`] writes.
pub(super) fn parse_value(attributes: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    attributes.nested(kind).raw(NFTA_DATA_VALUE)
}
