//! The matches and targets of iptables, which iptables-nft wraps with their C structures intact.

use super::condition::{Condition, Operand, Values};
use super::field::Field;
use crate::message::{Attributes, array};
use crate::uapi::conntrack::{IPS_DST_NAT, NF_CT_STATE_UNTRACKED_BIT};
use crate::uapi::netfilter::*;

/// Offsets in the structure of the `conntrack` match.
mod xt_conntrack_mtinfo3 {
    pub const REVISION: u32 = 3;
    pub const MATCH_FLAGS: usize = 146;
    pub const INVERT_FLAGS: usize = 148;
    pub const STATE_MASK: usize = 150;
}

/// Offsets in the structure of the `tcp` match. With its padding, `xt_udp` has the same layout.
mod xt_tcp {
    /// The first and the last source port.
    pub const SPTS: usize = 0;
    /// The first and the last destination port.
    pub const DPTS: usize = 4;
    /// The four bytes `option`, `flg_mask`, `flg_cmp` and `invflags`.
    pub const OPTION: usize = 8;
}

/// Invalid, established, related and new have the same bits in iptables and in nftables.
const SHARED_STATE_BITS: u32 = 0b1111;

pub(super) fn is_reject(target: Attributes) -> bool {
    target.text(NFTA_TARGET_NAME).as_deref() == Some("REJECT")
}

/// `None` for a comment, which tests nothing. A match that is not understood gives an unknown
/// condition.
pub(super) fn parse_match(data: Attributes) -> Option<Condition> {
    let info = data.raw(NFTA_MATCH_INFO).unwrap_or_default();
    let revision = data.be32(NFTA_MATCH_REV);
    let condition = match data.text(NFTA_MATCH_NAME).as_deref() {
        Some("comment") => return None,
        Some("conntrack") if revision == Some(xt_conntrack_mtinfo3::REVISION) => ct_state(info),
        Some("tcp" | "udp") => destination_ports(info),
        _ => None,
    };
    Some(condition.unwrap_or_default())
}

fn u16_at(info: &[u8], offset: usize) -> Option<u16> {
    array(info, offset).map(u16::from_ne_bytes)
}

/// `--ctstate`, if the match tests nothing else.
fn ct_state(info: &[u8]) -> Option<Condition> {
    use xt_conntrack_mtinfo3::{INVERT_FLAGS, MATCH_FLAGS, STATE_MASK};
    if u16_at(info, MATCH_FLAGS)? & !XT_CONNTRACK_STATE_ALIAS != XT_CONNTRACK_STATE {
        return None;
    }
    let states = u16_at(info, STATE_MASK)?;
    let mut state = u32::from(states) & SHARED_STATE_BITS;
    if states & XT_CONNTRACK_STATE_UNTRACKED != 0 {
        state |= NF_CT_STATE_UNTRACKED_BIT;
    }
    // What iptables calls the state DNAT is a status bit in conntrack.
    let is_dnat = states & XT_CONNTRACK_STATE_DNAT != 0;
    let status = if is_dnat { IPS_DST_NAT } else { 0 };
    let mask = [state.to_ne_bytes(), status.to_ne_bytes()].concat();
    let zero = vec![0; mask.len()];
    Some(Condition {
        operand: Operand::StateAndStatus,
        mask,
        values: Values::Between(zero.clone(), zero),
        // The plain match holds when the masked bits are not all zero.
        inverted: u16_at(info, INVERT_FLAGS)? & XT_CONNTRACK_STATE == 0,
    })
}

/// `--dport`, if the match tests nothing else.
fn destination_ports(info: &[u8]) -> Option<Condition> {
    let ports = |offset| Some(u16_at(info, offset)?..=u16_at(info, offset + size_of::<u16>())?);
    if ports(xt_tcp::SPTS)? != (0..=u16::MAX) || array(info, xt_tcp::OPTION)? != [0; 4] {
        return None;
    }
    let (first, last) = ports(xt_tcp::DPTS)?.into_inner();
    Some(Condition {
        operand: Operand::Known(Field::Port),
        values: Values::Between(first.to_be_bytes().into(), last.to_be_bytes().into()),
        ..Condition::default()
    })
}
