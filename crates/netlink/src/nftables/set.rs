//! The definitions of sets and maps.

use std::borrow::Cow;

use super::field::Field;
use super::userdata::{self, data_type};
use crate::Family;
use crate::message::{Attributes, Writer};
use crate::uapi::nftables::*;

const ADDRESS_AND_PORT: &[Field] = &[Field::Destination, Field::Port];
/// The kernel demands an `NFTA_SET_ID`. Rules here refer to sets by name, so any will do.
const UNUSED_SET_ID: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Set {
    pub name: Cow<'static, str>,
    pub key: &'static [Field],
    pub kind: SetKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SetKind {
    Plain,
    /// Each element is a range, from its key to its `Value::KeyEnd`. Needs a key of several
    /// fields.
    Interval,
    /// Like `Interval`, for a key of one field. Deleting from such a set is cheap, whereas for
    /// `Interval` the kernel takes time that grows with the set for each element.
    Ranges,
    VerdictMap,
    /// Maps to an address and port.
    DnatMap,
    /// Filled by rules, with elements that expire.
    Dynamic {
        capacity: u32,
    },
    /// Like `Dynamic`, and maps to an address and port.
    DynamicDnatMap {
        capacity: u32,
    },
}

impl Set {
    pub const fn new(name: &'static str, key: &'static [Field], kind: SetKind) -> Self {
        Self {
            name: Cow::Borrowed(name),
            key,
            kind,
        }
    }

    fn flags(&self) -> u32 {
        match self.kind {
            SetKind::Plain => 0,
            SetKind::Interval => NFT_SET_INTERVAL | NFT_SET_CONCAT,
            SetKind::Ranges => NFT_SET_INTERVAL,
            SetKind::VerdictMap | SetKind::DnatMap => NFT_SET_MAP,
            SetKind::Dynamic { .. } => NFT_SET_TIMEOUT | NFT_SET_EVAL,
            SetKind::DynamicDnatMap { .. } => NFT_SET_MAP | NFT_SET_TIMEOUT | NFT_SET_EVAL,
        }
    }

    pub fn is_dynamic(&self) -> bool {
        self.flags() & NFT_SET_EVAL != 0
    }

    /// The fields of a map's values, of which a verdict has none. `None` if it is not a map.
    fn value(&self) -> Option<&'static [Field]> {
        match self.kind {
            SetKind::DnatMap | SetKind::DynamicDnatMap { .. } => Some(ADDRESS_AND_PORT),
            SetKind::VerdictMap => Some(&[]),
            SetKind::Plain | SetKind::Interval | SetKind::Ranges | SetKind::Dynamic { .. } => None,
        }
    }

    /// Whether a set in the kernel has this definition.
    pub fn matches(&self, found: &SetInfo, family: Family) -> bool {
        found.name == self.name
            && found.flags == self.flags()
            && found.key_type == data_type(self.key, family)
    }

    pub(super) fn write(&self, w: &mut Writer, family: Family) {
        w.text(NFTA_SET_NAME, &self.name)
            .be32(NFTA_SET_FLAGS, self.flags())
            .be32(NFTA_SET_ID, UNUSED_SET_ID)
            .be32(NFTA_SET_KEY_TYPE, data_type(self.key, family))
            .be32(NFTA_SET_KEY_LEN, key_len(self.key, family));
        if self.kind == SetKind::VerdictMap {
            w.be32(NFTA_SET_DATA_TYPE, NFT_DATA_VERDICT);
        } else if let Some(value) = self.value() {
            w.be32(NFTA_SET_DATA_TYPE, data_type(value, family))
                .be32(NFTA_SET_DATA_LEN, padded_len(value, family));
        }
        match self.kind {
            SetKind::Dynamic { capacity } | SetKind::DynamicDnatMap { capacity } => {
                w.nest(NFTA_SET_DESC, |w| _ = w.be32(NFTA_SET_DESC_SIZE, capacity));
            }
            SetKind::Interval => {
                w.nest(NFTA_SET_DESC, |w| self.write_field_lengths(w, family));
            }
            SetKind::Plain | SetKind::Ranges | SetKind::VerdictMap | SetKind::DnatMap => {}
        }
        let notes = userdata::for_set(self.key, self.value(), family);
        w.raw(NFTA_SET_USERDATA, &notes);
    }

    /// The kernel matches a range in each field of the key, so it must know where they end.
    fn write_field_lengths(&self, w: &mut Writer, family: Family) {
        w.nest(NFTA_SET_DESC_CONCAT, |w| {
            for field in self.key {
                let length = field.len(family) as u32;
                w.nest(NFTA_LIST_ELEM, |w| _ = w.be32(NFTA_SET_FIELD_LEN, length));
            }
        });
    }
}

/// Only the fields of a concatenation are padded.
fn key_len(key: &[Field], family: Family) -> u32 {
    match key {
        [field] => field.len(family) as u32,
        _ => padded_len(key, family),
    }
}

fn padded_len(fields: &[Field], family: Family) -> u32 {
    let registers = fields.iter().map(|field| field.registers(family));
    registers.sum::<u32>() * NFT_REG32_SIZE
}

/// A set as the kernel lists it.
#[derive(Debug, Clone)]
pub struct SetInfo {
    pub name: String,
    flags: u32,
    key_type: u32,
}

impl SetInfo {
    /// Written inside a rule, and gone with it.
    pub fn is_anonymous(&self) -> bool {
        self.flags & NFT_SET_ANONYMOUS != 0
    }

    pub fn is_interval(&self) -> bool {
        self.flags & NFT_SET_INTERVAL != 0
    }
}

pub(super) fn parse_set(set: Attributes) -> Option<SetInfo> {
    Some(SetInfo {
        name: set.text(NFTA_SET_NAME)?,
        flags: set.be32(NFTA_SET_FLAGS).unwrap_or(0),
        key_type: set.be32(NFTA_SET_KEY_TYPE)?,
    })
}
