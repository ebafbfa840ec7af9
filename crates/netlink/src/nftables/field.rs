//! The parts of a packet, or of its connection, that rules match and sets are keyed by.

use crate::Family;
use crate::message::Writer;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    SourcePort,
    InputLink,
    OutputLink,
    /// A number below the modulus, drawn anew for each packet.
    Random(u32),
    /// The `Original` fields are as the client sent them, before any translation.
    OriginalSource,
    OriginalDestination,
    /// `nft` can load a rule with this, or `ReplyPort`, only after a match on one protocol.
    OriginalPort,
    ReplySource,
    ReplyPort,
    CtState,
    CtStatus,
    /// The 24-bit network identifier, if the packet is VXLAN over UDP.
    VxlanId,
}

/// One expression of a rule.
pub(super) fn expression(w: &mut Writer, name: &str, body: impl FnOnce(&mut Writer)) {
    w.nest(1, |w| _ = w.text(1, name).nest(2, body));
}

/// The 32-bit register `word` words into the register file.
pub(super) fn register(word: usize) -> u32 {
    8 + word as u32
}

/// One type-length-value item of `nft`'s private data.
pub(super) fn item(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

pub(super) fn number_item(kind: u8, value: u32) -> Vec<u8> {
    item(kind, &value.to_ne_bytes())
}

impl Field {
    pub(super) fn len(self, family: Family) -> usize {
        match self {
            Self::Source
            | Self::Destination
            | Self::OriginalSource
            | Self::OriginalDestination
            | Self::ReplySource => family.address_len(),
            Self::Protocol => 1,
            Self::Port | Self::SourcePort | Self::OriginalPort | Self::ReplyPort => 2,
            Self::VxlanId => 3,
            Self::Random(_) | Self::CtState | Self::CtStatus => 4,
            Self::InputLink | Self::OutputLink => 16,
        }
    }

    pub(super) fn words(self, family: Family) -> usize {
        self.len(family).div_ceil(4)
    }

    /// `nft`'s number for the field's data type.
    pub(super) fn data_type(self, family: Family) -> u32 {
        match self {
            Self::Source
            | Self::Destination
            | Self::OriginalSource
            | Self::OriginalDestination
            | Self::ReplySource => match family {
                Family::V4 => 7,
                Family::V6 => 8,
            },
            Self::Protocol => 12,
            Self::Port | Self::SourcePort | Self::OriginalPort | Self::ReplyPort => 13,
            Self::CtState => 26,
            Self::CtStatus => 28,
            Self::InputLink | Self::OutputLink => 41,
            Self::Random(_) | Self::VxlanId => 4,
        }
    }

    pub(super) fn load(self, w: &mut Writer, family: Family, word: usize) {
        let (target, length) = (register(word), self.len(family) as u32);
        let by_family = |v4: u32, v6: u32| if family == Family::V4 { v4 } else { v6 };
        let payload = |w: &mut Writer, header, offset| {
            expression(w, "payload", |w| {
                _ = w
                    .be32(1, target)
                    .be32(2, header)
                    .be32(3, offset)
                    .be32(4, length)
            });
        };
        let meta =
            |w: &mut Writer, key| expression(w, "meta", |w| _ = w.be32(1, target).be32(2, key));
        let connection = |w: &mut Writer, key, direction: Option<u8>| {
            expression(w, "ct", |w| {
                w.be32(1, target).be32(2, key);
                if let Some(direction) = direction {
                    w.raw(3, &[direction]);
                }
            });
        };
        match self {
            Self::Source => payload(w, 1, by_family(12, 8)),
            Self::Destination => payload(w, 1, by_family(16, 24)),
            Self::Port => payload(w, 2, 2),
            Self::SourcePort => payload(w, 2, 0),
            Self::VxlanId => payload(w, 2, 12),
            Self::Protocol => meta(w, 16),
            Self::InputLink => meta(w, 6),
            Self::OutputLink => meta(w, 7),
            Self::Random(modulus) => expression(w, "numgen", |w| {
                _ = w.be32(1, target).be32(2, modulus).be32(3, 1).be32(4, 0)
            }),
            Self::OriginalSource => connection(w, by_family(19, 21), Some(0)),
            Self::OriginalDestination => connection(w, by_family(20, 22), Some(0)),
            Self::OriginalPort => connection(w, 12, Some(0)),
            Self::ReplySource => connection(w, by_family(19, 21), Some(1)),
            Self::ReplyPort => connection(w, 11, Some(1)),
            Self::CtState => connection(w, 0, None),
            Self::CtStatus => connection(w, 2, None),
        }
    }

    /// How `nft` records the field in a `typeof` declaration: an expression type and its details.
    pub(super) fn description(self, family: Family) -> Option<Vec<u8>> {
        let (expression, details): (u32, &[u32]) = match (self, family) {
            (Self::Destination, Family::V4) => (7, &[12, 12]),
            (Self::Destination, Family::V6) => (7, &[13, 9]),
            (Self::Port, _) => (7, &[11, 2]),
            (Self::Protocol, _) => (9, &[16]),
            (Self::Random(_), _) => (23, &[1, 1, 0]),
            _ => return None,
        };
        let details: Vec<u8> = (0..)
            .zip(details)
            .flat_map(|(index, value)| number_item(index, *value))
            .collect();
        Some([number_item(0, expression), item(1, &details)].concat())
    }
}
