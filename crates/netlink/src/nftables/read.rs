//! Reading the ruleset back, ours and other software's.

use std::time::Duration;

use super::condition::{Condition, Reader};
use super::set::{Datum, Element, INTERVAL, Value, parse_element, write_element};
use super::{Hook, HookPoint, Nftables, TableId, Verdict, kind};
use crate::message::{Attributes, DUMP, Writer};
use crate::{Errno, Error};

const ELEMENT_RETRIES: usize = 5;
const RESIZE_TIME: Duration = Duration::from_millis(20);

#[derive(Debug, Clone)]
pub struct ChainInfo {
    pub name: String,
    pub hook: Option<Hook>,
    pub drops_by_default: bool,
}

#[derive(Debug, Clone)]
pub struct SetInfo {
    pub name: String,
    pub(super) flags: u32,
    pub(super) key_type: u32,
}

impl SetInfo {
    /// Written inside a rule, and gone with it.
    pub fn is_anonymous(&self) -> bool {
        self.flags & 1 != 0
    }

    pub fn is_interval(&self) -> bool {
        self.flags & INTERVAL != 0
    }
}

#[derive(Debug, Clone)]
pub struct RuleInfo {
    pub chain: String,
    pub handle: u64,
    pub verdict: Option<Verdict>,
    pub conditions: Vec<Condition>,
    pub rejects: bool,
    /// What its counter shows, if it has one.
    pub packets: u64,
}

fn parse_chain(chain: Attributes) -> Option<ChainInfo> {
    use HookPoint::{Forward, Input, Output, Postrouting, Prerouting};
    let hook = || {
        let hook = chain.nested(4);
        Some(Hook {
            point: *[Prerouting, Input, Forward, Output, Postrouting].get(hook.be32(1)? as usize)?,
            priority: hook.be32(2)? as i32,
            nat: chain.text(7)? == "nat",
        })
    };
    Some(ChainInfo {
        name: chain.text(3)?,
        hook: hook(),
        drops_by_default: chain.be32(5) == Some(0),
    })
}

fn parse_rule(rule: Attributes) -> Option<RuleInfo> {
    let mut info = RuleInfo {
        chain: rule.text(2)?,
        handle: u64::from_be_bytes(rule.array(3)?),
        verdict: None,
        conditions: Vec::new(),
        rejects: false,
        packets: 0,
    };
    let mut reader = Reader::default();
    for expression in rule.nested(4).map(|(_, bytes)| Attributes(bytes)) {
        let (name, data) = (expression.text(1)?, expression.nested(2));
        reader.take(&name, data);
        match name.as_str() {
            "immediate" => info.verdict = Verdict::parse(data.nested(2)),
            "reject" => info.rejects = true,
            // iptables-nft wraps its own targets.
            "target" => info.rejects |= data.text(1).as_deref() == Some("REJECT"),
            "counter" => info.packets = data.array(2).map_or(0, u64::from_be_bytes),
            _ => {}
        }
    }
    info.conditions = reader.conditions;
    Some(info)
}

impl Nftables {
    /// Rises by one with every transaction that changes anything in this namespace.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let request = Writer::request(kind::GET_GENERATION, 0, &[0; 4], |_| {});
        self.socket
            .get(request, |reply| reply.split::<4>()?.1.be32(1))
            .map_err(|error| error.during("read the nftables ruleset"))
    }

    pub fn tables(&mut self) -> Result<Vec<TableId>, Error> {
        let request = Writer::request(kind::GET_TABLE, DUMP, &[0; 4], |_| {});
        let tables = self.socket.dump(request, |reply, tables| {
            tables.extend(reply.split::<4>().and_then(|([family, ..], table)| {
                Some(TableId {
                    family,
                    name: table.text(1)?,
                })
            }));
        });
        tables.map_err(|error| error.during("list nftables tables"))
    }

    fn objects<T>(
        &mut self,
        kind: u16,
        table: &TableId,
        set: Option<&str>,
        each: impl Fn(Attributes, &mut Vec<T>),
    ) -> Result<Vec<T>, Error> {
        let request = Writer::request(kind, DUMP, &table.header(), |w| {
            w.text(1, &table.name);
            if let Some(set) = set {
                w.text(2, set);
            }
        });
        let objects = self.socket.dump(request, |reply, objects| {
            // Not every dump honours the table's name.
            match reply.split::<4>() {
                Some((_, object)) if object.text(1).as_ref() == Some(&table.name) => {
                    each(object, objects)
                }
                _ => {}
            }
        });
        objects.map_err(|error| error.during(format_args!("read nftables table {table}")))
    }

    pub fn chains(&mut self, table: &TableId) -> Result<Vec<ChainInfo>, Error> {
        self.objects(kind::GET_CHAIN, table, None, |chain, all| {
            all.extend(parse_chain(chain))
        })
    }

    pub fn rules(&mut self, table: &TableId) -> Result<Vec<RuleInfo>, Error> {
        self.objects(kind::GET_RULE, table, None, |rule, all| {
            all.extend(parse_rule(rule))
        })
    }

    pub fn sets(&mut self, table: &TableId) -> Result<Vec<SetInfo>, Error> {
        let parse = |set: Attributes| {
            Some(SetInfo {
                name: set.text(2)?,
                flags: set.be32(3).unwrap_or(0),
                key_type: set.be32(4)?,
            })
        };
        self.objects(kind::GET_SET, table, None, |set, all| {
            all.extend(parse(set))
        })
    }

    /// A set that does not exist contains nothing.
    pub fn contains(&mut self, table: &TableId, set: &str, key: &Datum) -> Result<bool, Error> {
        let request = Writer::request(kind::GET_ELEMENTS, 0, &table.header(), |w| {
            w.text(1, &table.name)
                .text(2, set)
                .nest(3, |w| write_element(w, key, &Value::None, false));
        });
        match self.socket.execute(request) {
            Ok(()) => Ok(true),
            Err(error) if error.errno == Errno::NOENT => Ok(false),
            Err(error) => Err(error.during(format_args!("look in set {set} of table {table}"))),
        }
    }

    /// The kernel finds its place in a dump by counting, and resizes a set some time after a large
    /// change. A dump that meets this misses elements, which shows in that it repeats others.
    pub fn elements(&mut self, table: &TableId, set: &str) -> Result<Vec<Element>, Error> {
        let mut dump = || {
            self.objects(kind::GET_ELEMENTS, table, Some(set), |list, all| {
                all.extend(
                    list.nested(3)
                        .filter_map(|(_, element)| parse_element(Attributes(element))),
                );
            })
        };
        let repeats = |all: &mut Vec<Element>| {
            let count = all.len();
            all.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            all.dedup();
            all.len() < count
        };
        let mut all = dump()?;
        // Packets may never stop changing a set that rules fill, so this has an end.
        for _ in 0..ELEMENT_RETRIES {
            if !repeats(&mut all) {
                break;
            }
            std::thread::sleep(RESIZE_TIME);
            all = dump()?;
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        let objects = |kind, parse: fn(Attributes) -> bool| {
            survives(|message| {
                message.kind == kind
                    && message
                        .split::<4>()
                        .is_some_and(|(_, object)| parse(object))
            })
        };
        objects(kind::NEW_CHAIN, |chain| parse_chain(chain).is_some());
        objects(kind::NEW_RULE, |rule| parse_rule(rule).is_some());
        objects(kind::NEW_ELEMENTS, |list| {
            list.nested(3)
                .filter_map(|(_, element)| parse_element(Attributes(element)))
                .count()
                > 0
        });
    }
}
