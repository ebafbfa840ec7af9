//! What another program's rule asks of a packet, as far as that can be told.

use super::field::{Field, offset};
use crate::Family;

/// What a rule loads in order to test it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Operand {
    /// From this offset in the IP header.
    Network(u32),
    Known(Field),
    /// `meta nfproto`: one byte, numbered as [`Family`] is.
    IpVersion,
    /// `ct state` followed by `ct status`, as iptables' `conntrack` match tests them.
    StateAndStatus,
    #[default]
    Unknown,
}

impl Operand {
    pub fn field(self, family: Family) -> Option<Field> {
        match (self, family) {
            (Self::Known(field), _) => Some(field),
            (Self::Network(offset::IPV4_PROTOCOL), Family::V4)
            | (Self::Network(offset::IPV6_NEXTHDR), Family::V6) => Some(Field::Protocol),
            (Self::Network(offset::IPV4_SADDR), Family::V4)
            | (Self::Network(offset::IPV6_SADDR), Family::V6) => Some(Field::Source),
            (Self::Network(offset::IPV4_DADDR), Family::V4)
            | (Self::Network(offset::IPV6_DADDR), Family::V6) => Some(Field::Destination),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Condition {
    pub operand: Operand,
    /// Empty if the operand is taken whole.
    pub mask: Vec<u8>,
    pub values: Values,
    pub inverted: bool,
}

#[derive(Debug, Clone, Default)]
pub enum Values {
    /// Both ends included. They may be shorter than the operand, and then test only its start.
    Between(Vec<u8>, Vec<u8>),
    InSet(String),
    /// The map gives the rule's verdict.
    InVerdictMap(String),
    #[default]
    Unknown,
}
