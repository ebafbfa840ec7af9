//! Rules, built from left to right as `nft` would print them.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::field::{Field, expression, register};
use super::set::{ChainName, Set};
use crate::Family;
use crate::message::{Attributes, Writer, octets};

const VERDICT_REGISTER: u32 = 0;
const FIB_SOURCE: u32 = 1;
const FIB_INPUT_LINK: u32 = 8;
const FIB_PRESENT: u32 = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(ChainName),
    Goto(ChainName),
}

impl Verdict {
    pub fn chain(&self) -> Option<&ChainName> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }

    pub(super) fn write(&self, w: &mut Writer) {
        let code: i32 = match self {
            Self::Drop => 0,
            Self::Accept => 1,
            Self::Jump(_) => -3,
            Self::Goto(_) => -4,
            Self::Return => -5,
        };
        w.nest(2, |w| {
            w.be32(1, code as u32);
            if let Some(chain) = self.chain() {
                w.text(2, chain);
            }
        });
    }

    pub(super) fn parse(data: Attributes) -> Option<Self> {
        let verdict = data.nested(2);
        Some(match verdict.be32(1)? as i32 {
            0 => Self::Drop,
            1 => Self::Accept,
            -3 => Self::Jump(verdict.text(2)?.into()),
            -4 => Self::Goto(verdict.text(2)?.into()),
            -5 => Self::Return,
            _ => return None,
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    family: Family,
    pub(super) expressions: Vec<u8>,
}

impl Rule {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            expressions: Vec::new(),
        }
    }

    fn append(self, write: impl FnOnce(&mut Writer)) -> Self {
        let mut writer = Writer {
            bytes: self.expressions,
        };
        write(&mut writer);
        Self {
            expressions: writer.bytes,
            ..self
        }
    }

    fn step(self, name: &str, body: impl FnOnce(&mut Writer)) -> Self {
        self.append(|w| expression(w, name, body))
    }

    fn words(&self, fields: &[Field]) -> usize {
        fields.iter().map(|field| field.words(self.family)).sum()
    }

    fn load(self, fields: &[Field], mut word: usize) -> Self {
        let family = self.family;
        self.append(|w| {
            for field in fields {
                field.load(w, family, word);
                word += field.words(family);
            }
        })
    }

    fn compare(self, equal: bool, value: &[u8]) -> Self {
        self.step("cmp", |w| {
            _ = w
                .be32(1, register(0))
                .be32(2, (!equal).into())
                .nest(3, |w| _ = w.raw(1, value))
        })
    }

    fn mask(self, mask: &[u8]) -> Self {
        self.step("bitwise", |w| {
            w.be32(1, register(0))
                .be32(2, register(0))
                .be32(3, mask.len() as u32);
            w.nest(4, |w| _ = w.raw(1, mask))
                .nest(5, |w| _ = w.raw(1, &vec![0; mask.len()]));
        })
    }

    fn look_up(self, key: &[Field], set: &Set, options: impl FnOnce(&mut Writer)) -> Self {
        self.load(key, 0).step("lookup", |w| {
            options(w.text(1, &set.name).be32(2, register(0)))
        })
    }

    pub fn protocol(self, number: u8) -> Self {
        self.load(&[Field::Protocol], 0).compare(true, &[number])
    }

    pub fn port(self, port: u16) -> Self {
        self.load(&[Field::Port], 0)
            .compare(true, &port.to_be_bytes())
    }

    pub fn vxlan_id(self, id: u32) -> Self {
        self.load(&[Field::VxlanId], 0)
            .compare(true, &id.to_be_bytes()[1..])
    }

    pub fn source_port(self, port: u16) -> Self {
        self.load(&[Field::SourcePort], 0)
            .compare(true, &port.to_be_bytes())
    }

    pub fn ports(self, first: u16, last: u16) -> Self {
        match (first, last) {
            (0, u16::MAX) => self,
            _ if first == last => self.port(first),
            _ => self.range(Field::Port, &first.to_be_bytes(), &last.to_be_bytes()),
        }
    }

    pub fn between(self, field: Field, first: IpAddr, last: IpAddr) -> Self {
        if first == last {
            return self.within(field, first.into());
        }
        self.range(field, &octets(first), &octets(last))
    }

    fn range(self, field: Field, first: &[u8], last: &[u8]) -> Self {
        self.load(&[field], 0).step("range", |w| {
            w.be32(1, register(0)).be32(2, 0);
            w.nest(3, |w| _ = w.raw(1, first))
                .nest(4, |w| _ = w.raw(1, last));
        })
    }

    pub fn within(self, field: Field, net: IpNet) -> Self {
        let loaded = self.load(&[field], 0);
        let whole = net.prefix_len() == net.max_prefix_len();
        let masked = if whole {
            loaded
        } else {
            loaded.mask(&octets(net.netmask()))
        };
        masked.compare(true, &octets(net.network()))
    }

    /// A socket of this host is bound to the very address that the packet is for.
    pub fn has_bound_socket(self) -> Self {
        const WILDCARD: u32 = 2;
        self.step("socket", |w| _ = w.be32(1, WILDCARD).be32(2, register(0)))
            .compare(true, &[0])
    }

    pub fn notrack(self) -> Self {
        self.step("notrack", |_| {})
    }

    /// Sets the packet's traffic class, which only qdiscs and their filters look at.
    pub fn set_priority(self, class: u32) -> Self {
        const PRIORITY_KEY: u32 = 2;
        self.step("immediate", |w| {
            _ = w.be32(1, register(0)).nest(2, |w| _ = w.u32(1, class))
        })
        .step("meta", |w| _ = w.be32(2, PRIORITY_KEY).be32(3, register(0)))
    }

    pub fn counter(self) -> Self {
        self.step("counter", |_| {})
    }

    pub fn link_starts_with(self, field: Field, prefix: &str) -> Self {
        self.load(&[field], 0).compare(true, prefix.as_bytes())
    }

    pub fn link_is(self, field: Field, name: &str) -> Self {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(16, 0);
        self.load(&[field], 0).compare(true, &padded)
    }

    /// Any of `bits` is set in the connection's state or status.
    pub fn has_bits(self, field: Field, bits: u32) -> Self {
        self.load(&[field], 0)
            .mask(&bits.to_ne_bytes())
            .compare(false, &[0; 4])
    }

    /// The connection's destination has been translated, by anyone.
    pub fn ct_status_dnat(self) -> Self {
        self.has_bits(Field::CtStatus, 0x20)
    }

    fn route_lookup(self, result: u32, flags: u32) -> Self {
        self.step("fib", |w| {
            _ = w.be32(1, register(0)).be32(2, result).be32(3, flags)
        })
    }

    /// The source is one of this host's addresses.
    pub fn fib_saddr_is_local(self) -> Self {
        self.route_lookup(3, FIB_SOURCE)
            .compare(true, &2u32.to_ne_bytes())
    }

    /// A reply would not leave by the link that the packet came in on.
    pub fn fails_reverse_path(self) -> Self {
        self.route_lookup(1, FIB_SOURCE | FIB_INPUT_LINK | FIB_PRESENT)
            .compare(true, &[0; 4])
    }

    pub fn in_set(self, key: &[Field], set: &Set) -> Self {
        self.look_up(key, set, |_| {})
    }

    pub fn not_in_set(self, key: &[Field], set: &Set) -> Self {
        self.look_up(key, set, |w| _ = w.be32(5, 1))
    }

    pub fn vmap(self, key: &[Field], map: &Set) -> Self {
        self.look_up(key, map, |w| _ = w.be32(3, VERDICT_REGISTER))
    }

    /// Translates the destination to what the map holds. Without an element the rule does nothing.
    pub fn dnat_from(self, key: &[Field], map: &Set) -> Self {
        let (family, port) = (self.family, register(self.words(&[Field::Destination])));
        self.look_up(key, map, |w| _ = w.be32(3, register(0)))
            .step("nat", |w| {
                _ = w
                    .be32(1, 1)
                    .be32(2, family as u32)
                    .be32(3, register(0))
                    .be32(5, port)
            })
    }

    /// Adds an element, or renews the time of the one that is there. A set's has no `value`.
    pub fn update_set(self, key: &[Field], value: &[Field], map: &Set, time: Duration) -> Self {
        let value_at = self.words(key);
        self.load(key, 0).load(value, value_at).step("dynset", |w| {
            w.text(1, &map.name).be32(3, 1).be32(4, register(0));
            if !value.is_empty() {
                w.be32(5, register(value_at));
            }
            w.raw(6, &(time.as_millis() as u64).to_be_bytes());
        })
    }

    /// Ports are picked fully at random, so that concurrent flows do not race for one.
    pub fn masquerade(self) -> Self {
        self.step("masq", |w| _ = w.be32(1, 0x10))
    }

    pub fn reject_with_tcp_reset(self) -> Self {
        self.protocol(6)
            .step("reject", |w| _ = w.be32(1, 1).raw(2, &[0]))
    }

    pub fn reject_with_port_unreachable(self) -> Self {
        let port_unreachable = if self.family == Family::V4 { 3 } else { 4 };
        self.step("reject", |w| _ = w.be32(1, 0).raw(2, &[port_unreachable]))
    }

    pub fn then(self, verdict: Verdict) -> Self {
        self.step("immediate", |w| {
            _ = w.be32(1, VERDICT_REGISTER).nest(2, |w| verdict.write(w))
        })
    }
}
