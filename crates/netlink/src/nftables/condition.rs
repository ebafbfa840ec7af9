//! What another program's rule asks of a packet, as far as that can be told.

use super::Field;
use crate::Family;
use crate::message::{Attributes, array};

/// What a rule loads in order to test it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Operand {
    /// From this offset in the IP header.
    Network(u32),
    Known(Field),
    /// As one byte, numbered as [`Family`] is.
    IpVersion,
    /// The connection's state, and then its status.
    StateAndStatus,
    #[default]
    Unknown,
}

impl Operand {
    pub fn field(self, family: Family) -> Option<Field> {
        match (self, family) {
            (Self::Known(field), _) => Some(field),
            (Self::Network(9), Family::V4) | (Self::Network(6), Family::V6) => {
                Some(Field::Protocol)
            }
            (Self::Network(12), Family::V4) | (Self::Network(8), Family::V6) => Some(Field::Source),
            (Self::Network(16), Family::V4) | (Self::Network(24), Family::V6) => {
                Some(Field::Destination)
            }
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

/// Reads a rule's expressions from left to right.
#[derive(Default)]
pub(super) struct Reader {
    pub conditions: Vec<Condition>,
    loaded: Option<Condition>,
}

fn constant(data: Attributes, kind: u16) -> Vec<u8> {
    data.nested(kind).raw(1).unwrap_or_default().to_vec()
}

impl Reader {
    pub fn take(&mut self, name: &str, data: Attributes) {
        match name {
            "payload" | "meta" | "ct" => self.load(operand(name, data)),
            "bitwise" => match &mut self.loaded {
                Some(loaded) if loaded.mask.is_empty() && is_plain_mask(data) => {
                    loaded.mask = constant(data, 4)
                }
                _ => self.load(Operand::Unknown),
            },
            "cmp" => {
                let value = constant(data, 3);
                let (least, most) = (vec![0; value.len()], vec![0xff; value.len()]);
                // The operators are =, !=, <, <=, > and >=.
                let operator = data.be32(2).unwrap_or(0);
                let values = match operator {
                    0 | 1 => Values::Between(value.clone(), value),
                    3 | 4 => Values::Between(least, value),
                    _ => Values::Between(value, most),
                };
                self.test(values, matches!(operator, 1 | 2 | 4));
            }
            "range" => self.test(
                Values::Between(constant(data, 3), constant(data, 4)),
                data.be32(2) == Some(1),
            ),
            "lookup" => {
                let values = match (data.text(1), data.be32(3)) {
                    (Some(set), None) => Values::InSet(set),
                    (Some(map), Some(0)) => Values::InVerdictMap(map),
                    _ => Values::Unknown,
                };
                self.test(values, data.be32(5) == Some(1));
            }
            "match" => match data.text(1).as_deref() {
                Some("comment") => {}
                name => self
                    .conditions
                    .push(iptables_match(name, data).unwrap_or_default()),
            },
            "limit" | "quota" | "connlimit" => self.conditions.push(Condition::default()),
            "counter" | "log" | "immediate" | "reject" | "target" => {}
            _ => self.load(Operand::Unknown),
        }
    }

    /// A second load before a test makes a concatenation, which is not read.
    fn load(&mut self, operand: Operand) {
        let operand = if self.loaded.is_some() {
            Operand::Unknown
        } else {
            operand
        };
        self.loaded = Some(Condition {
            operand,
            ..Condition::default()
        });
    }

    fn test(&mut self, values: Values, inverted: bool) {
        let loaded = self.loaded.take().unwrap_or_default();
        self.conditions.push(Condition {
            values,
            inverted,
            ..loaded
        });
    }
}

fn is_plain_mask(bitwise: Attributes) -> bool {
    bitwise.be32(6).unwrap_or(0) == 0 && constant(bitwise, 5).iter().all(|byte| *byte == 0)
}

fn operand(name: &str, data: Attributes) -> Operand {
    match (name, data.be32(2), data.be32(3)) {
        ("payload", Some(1), Some(offset)) => Operand::Network(offset),
        ("payload", Some(2), Some(2)) => Operand::Known(Field::Port),
        ("meta", Some(6), _) => Operand::Known(Field::InputLink),
        ("meta", Some(7), _) => Operand::Known(Field::OutputLink),
        ("meta", Some(15), _) => Operand::IpVersion,
        ("meta", Some(16), _) => Operand::Known(Field::Protocol),
        ("ct", Some(0), _) => Operand::Known(Field::CtState),
        ("ct", Some(2), _) => Operand::Known(Field::CtStatus),
        _ => Operand::Unknown,
    }
}

/// iptables-nft wraps its own matches, with their C structures as they are.
fn iptables_match(name: Option<&str>, data: Attributes) -> Option<Condition> {
    let info = data.raw(3)?;
    let word = |offset| array(info, offset).map(u16::from_ne_bytes);
    match name? {
        // `xt_conntrack_mtinfo3`, with nothing tested but the state.
        "conntrack" if data.be32(2) == Some(3) && word(146)? & !0x2000 == 1 => {
            let states = u32::from(word(150)?);
            let (state, status) = (states & 0xf | (states & 0x100) >> 2, (states & 0x80) >> 2);
            Some(Condition {
                operand: Operand::StateAndStatus,
                mask: [state.to_ne_bytes(), status.to_ne_bytes()].concat(),
                values: Values::Between(vec![0; 8], vec![0; 8]),
                inverted: word(148)? & 1 == 0,
            })
        }
        // `xt_tcp` and `xt_udp`, with nothing tested but the destination port.
        "tcp" | "udp" if (word(0)?, word(2)?) == (0, u16::MAX) && array(info, 8)? == [0; 4] => {
            Some(Condition {
                operand: Operand::Known(Field::Port),
                values: Values::Between(
                    word(4)?.to_be_bytes().into(),
                    word(6)?.to_be_bytes().into(),
                ),
                ..Condition::default()
            })
        }
        _ => None,
    }
}
