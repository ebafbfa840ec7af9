//! Routes, and the rules that choose a routing table.

use std::net::IpAddr;

use ipnet::IpNet;
use rustix::io::Errno;

use super::Routing;
use crate::message::{self, Attributes, CREATE, DUMP, EXCLUSIVE, Message, REPLACE, Writer};
use crate::socket::allowing;
use crate::{Error, Family};

pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;
pub(super) const NEW: u16 = 24;
pub(super) const DELETE: u16 = 25;
const GET: u16 = 26;
const NEW_RULE: u16 = 32;
pub(super) const DELETE_RULE: u16 = 33;
const GET_RULE: u16 = 34;
const DESTINATION: u16 = 1;
const SOURCE: u16 = 2;
const LINK: u16 = 4;
const GATEWAY: u16 = 5;
const PRIORITY: u16 = 6;
const PREFERRED_SOURCE: u16 = 7;
const MULTIPATH: u16 = 9;
const TABLE: u16 = 15;
const VIA: u16 = 18;
const RULE_PROTOCOL: u16 = 21;
const UNICAST: u8 = 1;
const LOCAL: u8 = 2;
const BLACKHOLE: u8 = 6;
const ON_LINK: u32 = 4;
const SCOPE_LINK: u8 = 253;
const SCOPE_HOST: u8 = 254;
const SCOPE_ANY: u8 = 255;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub next: NextHop,
    pub source: Option<IpAddr>,
    pub metric: u32,
    /// Who added it, by the numbers of `/etc/iproute2/rt_protos`.
    pub protocol: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NextHop {
    Link(u32),
    /// `on_link` tells the kernel that the gateway is a neighbour whatever the link's subnets say.
    Gateway {
        link: u32,
        gateway: IpAddr,
        on_link: bool,
    },
    Blackhole,
    /// This host takes the packets, though no link has the address.
    Local(u32),
}

/// Packets from `source` are looked up in `table` first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SourceRule {
    pub priority: u32,
    pub source: IpNet,
    pub table: u32,
    pub protocol: u8,
}

impl Route {
    /// A route in the main table with the family's default metric.
    pub fn new(destination: IpNet, next: NextHop, protocol: u8) -> Self {
        let metric = if destination.addr().is_ipv4() {
            0
        } else {
            1024
        };
        Self {
            table: MAIN_TABLE,
            destination,
            next,
            source: None,
            metric,
            protocol,
        }
    }

    pub fn link(&self) -> Option<u32> {
        match self.next {
            NextHop::Link(link) | NextHop::Local(link) | NextHop::Gateway { link, .. } => {
                Some(link)
            }
            NextHop::Blackhole => None,
        }
    }

    fn request(&self, kind: u16, flags: u16) -> Writer {
        let (scope, class, hop_flags) = match self.next {
            NextHop::Link(_) => (SCOPE_LINK, UNICAST, 0),
            NextHop::Gateway { on_link, .. } => (0, UNICAST, if on_link { ON_LINK } else { 0 }),
            NextHop::Blackhole => (0, BLACKHOLE, 0),
            NextHop::Local(_) => (SCOPE_HOST, LOCAL, 0),
        };
        let family = Family::of(self.destination.addr());
        let scope = if kind == DELETE { SCOPE_ANY } else { scope };
        let [a, b, c, d] = hop_flags.to_ne_bytes();
        let header = [
            family as u8,
            self.destination.prefix_len(),
            0,
            0,
            0,
            self.protocol,
            scope,
            class,
            a,
            b,
            c,
            d,
        ];
        Writer::request(kind, flags, &header, |w| {
            w.address(DESTINATION, self.destination.network())
                .u32(TABLE, self.table)
                .u32(PRIORITY, self.metric);
            if kind == DELETE {
                return;
            }
            if let Some(link) = self.link() {
                w.u32(LINK, link);
            }
            if let Some(source) = self.source {
                w.address(PREFERRED_SOURCE, source);
            }
            match self.next {
                NextHop::Gateway { gateway, .. } if Family::of(gateway) == family => {
                    _ = w.address(GATEWAY, gateway)
                }
                NextHop::Gateway { gateway, .. } => {
                    let family = (Family::of(gateway) as u16).to_ne_bytes();
                    w.raw(
                        VIA,
                        &[family.as_slice(), &message::octets(gateway)].concat(),
                    );
                }
                _ => {}
            }
        })
    }
}

fn next_hop(link: u32, attributes: Attributes, flags: u32) -> NextHop {
    let via = || message::address(attributes.raw(VIA)?.get(2..)?);
    match attributes.address(GATEWAY).or_else(via) {
        Some(gateway) => NextHop::Gateway {
            link,
            gateway,
            on_link: flags & ON_LINK != 0,
        },
        None => NextHop::Link(link),
    }
}

/// Of a route with several next hops only the first is kept.
pub(super) fn parse(message: Message) -> Option<Route> {
    let (header, attributes) = message.split::<12>()?;
    let family = Family::from_number(header[0])?;
    let flags = u32::from_ne_bytes(message::array(&header, 8)?);
    let next = match (header[7], attributes.raw(MULTIPATH)) {
        (BLACKHOLE, _) => NextHop::Blackhole,
        (LOCAL, _) => NextHop::Local(attributes.u32(LINK)?),
        (UNICAST, None) => next_hop(attributes.u32(LINK)?, attributes, flags),
        (UNICAST, Some(hops)) => {
            let length = u16::from_ne_bytes(message::array(hops, 0)?).into();
            next_hop(
                u32::from_ne_bytes(message::array(hops, 4)?),
                Attributes(hops.get(8..length)?),
                0,
            )
        }
        _ => return None,
    };
    Some(Route {
        table: attributes.u32(TABLE).unwrap_or(header[4].into()),
        destination: IpNet::new(
            attributes
                .address(DESTINATION)
                .unwrap_or(family.unspecified()),
            header[1],
        )
        .ok()?,
        next,
        source: attributes.address(PREFERRED_SOURCE),
        metric: attributes.u32(PRIORITY).unwrap_or(0),
        protocol: header[5],
    })
}

fn parse_rule(message: Message) -> Option<SourceRule> {
    let (header, attributes) = message.split::<12>()?;
    Some(SourceRule {
        priority: attributes.u32(PRIORITY)?,
        source: IpNet::new(attributes.address(SOURCE)?, header[2]).ok()?,
        table: attributes.u32(TABLE)?,
        protocol: attributes.array::<1>(RULE_PROTOCOL)?[0],
    })
}

impl SourceRule {
    fn request(&self, kind: u16, flags: u16) -> Writer {
        const TO_TABLE: u8 = 1;
        let family = Family::of(self.source.addr()) as u8;
        let header = [
            family,
            0,
            self.source.prefix_len(),
            0,
            0,
            0,
            0,
            TO_TABLE,
            0,
            0,
            0,
            0,
        ];
        Writer::request(kind, flags, &header, |w| {
            w.address(SOURCE, self.source.network())
                .u32(PRIORITY, self.priority);
            w.u32(TABLE, self.table)
                .raw(RULE_PROTOCOL, &[self.protocol]);
        })
    }
}

impl Routing {
    /// The unicast, local and blackhole routes of every table.
    pub fn routes(&mut self) -> Result<Vec<Route>, Error> {
        self.0
            .dump(
                Writer::request(GET, DUMP, &[0; 12], |_| {}),
                |message, all| all.extend(parse(message)),
            )
            .map_err(|error| error.during("list routes"))
    }

    /// Adds the route, in place of one with the same table, destination and metric.
    pub fn set_route(&mut self, route: &Route) -> Result<(), Error> {
        self.0
            .execute(route.request(NEW, CREATE | REPLACE))
            .map_err(|error| error.during(format_args!("add a route to {}", route.destination)))
    }

    /// Deletes only a route of the same protocol.
    pub fn delete_route(&mut self, route: &Route) -> Result<(), Error> {
        allowing(self.0.execute(route.request(DELETE, 0)), &[Errno::SRCH]).map_err(|error| {
            error.during(format_args!("delete the route to {}", route.destination))
        })
    }

    pub fn source_rules(&mut self) -> Result<Vec<SourceRule>, Error> {
        let request = Writer::request(GET_RULE, DUMP, &[0; 12], |_| {});
        match self
            .0
            .dump(request, |message, all| all.extend(parse_rule(message)))
        {
            Err(error) if error.errno == Errno::OPNOTSUPP => Ok(Vec::new()),
            rules => rules.map_err(|error| error.during("list routing rules")),
        }
    }

    pub fn add_source_rule(&mut self, rule: &SourceRule) -> Result<(), Error> {
        allowing(
            self.0.execute(rule.request(NEW_RULE, CREATE | EXCLUSIVE)),
            &[Errno::EXIST],
        )
        .map_err(|error| error.during(format_args!("add a routing rule for {}", rule.source)))
    }

    pub fn delete_source_rule(&mut self, rule: &SourceRule) -> Result<(), Error> {
        allowing(
            self.0.execute(rule.request(DELETE_RULE, 0)),
            &[Errno::NOENT],
        )
        .map_err(|error| error.during(format_args!("delete the routing rule for {}", rule.source)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        survives(|message| parse_rule(message).is_some());
    }
}
