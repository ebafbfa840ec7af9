//! Sets, maps and their elements.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use smallvec::SmallVec;

use super::field::{Field, item, number_item};
use super::rule::Verdict;
use crate::Family;
use crate::message::{self, Attributes, Writer};

pub(super) const INTERVAL: u32 = 0x4;
const MAP: u32 = 0x8;
const TIMEOUT: u32 = 0x10;
const DYNAMIC: u32 = 0x20;
const CONCATENATED: u32 = 0x80;
const VERDICT_TYPE: u32 = 0xffff_ff00;
const ADDRESS_AND_PORT: &[Field] = &[Field::Destination, Field::Port];

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Set {
    pub name: Cow<'static, str>,
    pub key: &'static [Field],
    pub kind: SetKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SetKind {
    Plain,
    /// Each element is a range, from its key to its [`Value::KeyEnd`]. Needs a key of several
    /// fields.
    Interval,
    VerdictMap,
    /// Maps to an address and port.
    DnatMap,
    /// Filled by rules, with elements that expire.
    Dynamic {
        capacity: u32,
    },
    /// The same, and maps to an address and port.
    DynamicDnatMap {
        capacity: u32,
    },
}

/// A key or a value: fields in a row, each padded to four bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Datum(SmallVec<[u8; 16]>);

impl Datum {
    fn with(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn address(self, address: IpAddr) -> Self {
        self.with(&message::octets(address))
    }

    pub fn protocol(self, number: u8) -> Self {
        self.with(&[number])
    }

    pub fn port(self, port: u16) -> Self {
        self.with(&port.to_be_bytes())
    }

    pub fn number(self, number: u32) -> Self {
        self.with(&number.to_ne_bytes())
    }

    /// Link names have at most 15 bytes.
    pub fn link(self, name: &str) -> Self {
        let mut bytes = [0; 16];
        bytes
            .iter_mut()
            .take(15)
            .zip(name.bytes())
            .for_each(|(slot, byte)| *slot = byte);
        self.with(&bytes)
    }

    pub fn target(target: SocketAddr) -> Self {
        Self::default().address(target.ip()).port(target.port())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn reader(&self, family: Family) -> DatumReader<'_> {
        DatumReader {
            rest: &self.0,
            family,
        }
    }
}

/// Takes a [`Datum`] apart, field by field.
pub struct DatumReader<'a> {
    rest: &'a [u8],
    family: Family,
}

impl DatumReader<'_> {
    fn word(&mut self) -> Option<[u8; 4]> {
        message::array(self.rest.split_off(..4)?, 0)
    }

    pub fn address(&mut self) -> Option<IpAddr> {
        message::address(self.rest.split_off(..self.family.address_len())?)
    }

    pub fn protocol(&mut self) -> Option<u8> {
        self.word().map(|word| word[0])
    }

    pub fn port(&mut self) -> Option<u16> {
        self.word()
            .map(|word| u16::from_be_bytes([word[0], word[1]]))
    }

    pub fn number(&mut self) -> Option<u32> {
        self.word().map(u32::from_ne_bytes)
    }

    pub fn target(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address()?, self.port()?))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    None,
    /// The last key of a range.
    KeyEnd(Datum),
    Data(Datum),
    Verdict(Verdict),
}

pub type Element = (Datum, Value);

/// A deletion names the key, and for a range its end.
pub(super) fn write_element(w: &mut Writer, key: &Datum, value: &Value, deleting: bool) {
    let datum = |w: &mut Writer, kind, datum: &Datum| _ = w.nest(kind, |w| _ = w.raw(1, &datum.0));
    w.nest(1, |w| {
        datum(w, 1, key);
        match value {
            Value::KeyEnd(end) => datum(w, 10, end),
            Value::Data(data) if !deleting => datum(w, 2, data),
            Value::Verdict(verdict) if !deleting => _ = w.nest(2, |w| verdict.write(w)),
            _ => {}
        }
    });
}

pub(super) fn parse_element(element: Attributes) -> Option<Element> {
    let datum = |kind| element.nested(kind).raw(1).map(|bytes| Datum(bytes.into()));
    let verdict = || Verdict::parse(element.nested(2)).map(Value::Verdict);
    let value = datum(10)
        .map(Value::KeyEnd)
        .or(datum(2).map(Value::Data))
        .or_else(verdict);
    Some((datum(1)?, value.unwrap_or(Value::None)))
}

fn data_type(fields: &[Field], family: Family) -> u32 {
    fields
        .iter()
        .fold(0, |all, field| all << 6 | field.data_type(family))
}

fn length(fields: &[Field], family: Family) -> u32 {
    fields
        .iter()
        .map(|field| field.words(family) as u32 * 4)
        .sum()
}

/// A concatenation as `nft` records it. With no parts, `nft` prints plain type names.
fn description(parts: &[Field], family: Family) -> Vec<u8> {
    const CONCATENATION: u32 = 13;
    let parts = (0..)
        .zip(parts)
        .filter_map(|(index, field)| Some(item(index, &field.description(family)?)));
    [
        number_item(0, CONCATENATION),
        item(1, &parts.flatten().collect::<Vec<u8>>()),
    ]
    .concat()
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
            SetKind::Interval => INTERVAL | CONCATENATED,
            SetKind::VerdictMap | SetKind::DnatMap => MAP,
            SetKind::Dynamic { .. } => TIMEOUT | DYNAMIC,
            SetKind::DynamicDnatMap { .. } => MAP | TIMEOUT | DYNAMIC,
        }
    }

    pub fn is_dynamic(&self) -> bool {
        self.flags() & DYNAMIC != 0
    }

    fn holds_targets(&self) -> bool {
        matches!(self.kind, SetKind::DnatMap | SetKind::DynamicDnatMap { .. })
    }

    /// Whether a set in the kernel has this definition.
    pub fn matches(&self, found: &super::SetInfo, family: Family) -> bool {
        found.name == self.name
            && found.flags == self.flags()
            && found.key_type == data_type(self.key, family)
    }

    /// Notes that only `nft` reads. A random number has no type name, so a key with one can be
    /// printed only as `typeof`; notes that `nft` does not expect can crash it.
    fn notes(&self, family: Family) -> Vec<u8> {
        const BIG_ENDIAN: u32 = 2;
        let spelled_out = self
            .key
            .iter()
            .any(|field| matches!(field, Field::Random(_)));
        let describe = |fields| description(if spelled_out { fields } else { &[] }, family);
        let is_map = self.flags() & MAP != 0;
        let mut notes = number_item(
            0,
            match self.key {
                [Field::InputLink | Field::OutputLink] => 1,
                [_] => BIG_ENDIAN,
                _ => 0,
            },
        );
        if is_map {
            notes.extend(number_item(1, 0));
        }
        if self.key.len() > 1 {
            notes.extend(item(3, &describe(self.key)));
        }
        if self.holds_targets() {
            notes.extend(item(4, &describe(ADDRESS_AND_PORT)));
        }
        if is_map {
            notes.extend(number_item(6, 0));
        }
        notes
    }

    pub(super) fn write(&self, w: &mut Writer, family: Family) {
        w.text(2, &self.name).be32(3, self.flags()).be32(10, 1);
        w.be32(4, data_type(self.key, family))
            .be32(5, length(self.key, family));
        if self.holds_targets() {
            w.be32(6, data_type(ADDRESS_AND_PORT, family))
                .be32(7, length(ADDRESS_AND_PORT, family));
        }
        match self.kind {
            SetKind::VerdictMap => _ = w.be32(6, VERDICT_TYPE),
            SetKind::Dynamic { capacity } | SetKind::DynamicDnatMap { capacity } => {
                _ = w.nest(9, |w| _ = w.be32(1, capacity))
            }
            SetKind::Interval => {
                let lengths = |w: &mut Writer| {
                    for field in self.key {
                        w.nest(1, |w| _ = w.be32(1, field.len(family) as u32));
                    }
                };
                w.nest(9, |w| _ = w.nest(2, lengths));
            }
            SetKind::Plain | SetKind::DnatMap => {}
        }
        w.raw(13, &self.notes(family));
    }
}

/// Chain names are shared between the many elements that point at one chain.
pub type ChainName = Arc<str>;
