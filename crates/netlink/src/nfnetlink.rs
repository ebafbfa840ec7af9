//! The framing that netfilter's subsystems, nftables and conntrack, have in common.

use crate::uapi::netfilter::NFNETLINK_V0;
use crate::uapi::structs::nfgenmsg;

/// A message type has the `NFNL_SUBSYS_*` in its high byte and the operation in its low byte.
pub const fn message_type(subsystem: u16, operation: u16) -> u16 {
    subsystem << u8::BITS | operation
}

/// The operation in a message type, if that belongs to `subsystem`.
pub fn operation(subsystem: u16, message_type: u16) -> Option<u16> {
    let [found, operation] = message_type.to_be_bytes().map(u16::from);
    (found == subsystem).then_some(operation)
}

/// `family` is one of `NFPROTO_*`.
pub const fn header(family: u8) -> nfgenmsg {
    nfgenmsg {
        nfgen_family: family,
        version: NFNETLINK_V0,
        res_id: 0,
    }
}
