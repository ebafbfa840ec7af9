//! Routes, in any routing table.

use std::net::IpAddr;

use ipnet::IpNet;
use rustix::io::Errno;

use super::routing::Routing;
use crate::error::allowing;
use crate::message::{self, Attributes, Message, Writer};
use crate::uapi::netlink::*;
use crate::uapi::rtnetlink::*;
use crate::uapi::structs::{Header, rtmsg, rtnexthop, rtvia};
use crate::{Error, Family};

pub const MAIN_TABLE: u32 = RT_TABLE_MAIN;
/// IPv4 looks here when the main table has no route.
pub const DEFAULT_TABLE: u32 = RT_TABLE_DEFAULT;
pub const LOCAL_TABLE: u32 = RT_TABLE_LOCAL;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub next: NextHop,
    pub source: Option<IpAddr>,
    pub metric: u32,
    /// Who added it: an `RTPROT_*` number, as in `/etc/iproute2/rt_protos`.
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

impl Route {
    /// A route in the main table with the family's default metric.
    pub fn new(destination: IpNet, next: NextHop, protocol: u8) -> Self {
        let metric = if destination.addr().is_ipv4() {
            0
        } else {
            IP6_RT_PRIO_USER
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

    fn header(&self) -> rtmsg {
        let (rtm_type, rtm_scope) = match self.next {
            NextHop::Link(_) => (RTN_UNICAST, RT_SCOPE_LINK),
            NextHop::Gateway { .. } => (RTN_UNICAST, RT_SCOPE_UNIVERSE),
            NextHop::Blackhole => (RTN_BLACKHOLE, RT_SCOPE_UNIVERSE),
            NextHop::Local(_) => (RTN_LOCAL, RT_SCOPE_HOST),
        };
        let on_link = matches!(self.next, NextHop::Gateway { on_link: true, .. });
        rtmsg {
            rtm_family: Family::of(self.destination.addr()) as u8,
            rtm_dst_len: self.destination.prefix_len(),
            rtm_protocol: self.protocol,
            rtm_scope,
            rtm_type,
            rtm_flags: if on_link { RTNH_F_ONLINK } else { 0 },
            ..Default::default()
        }
    }

    /// The attributes by which the kernel tells one route from another.
    fn write_key(&self, w: &mut Writer) {
        w.address(RTA_DST, self.destination.network())
            .u32(RTA_TABLE, self.table)
            .u32(RTA_PRIORITY, self.metric);
    }

    fn write_next_hop(&self, w: &mut Writer) {
        if let Some(link) = self.link() {
            w.u32(RTA_OIF, link);
        }
        if let Some(source) = self.source {
            w.address(RTA_PREFSRC, source);
        }
        let NextHop::Gateway { gateway, .. } = self.next else {
            return;
        };
        let family = Family::of(gateway);
        if family == Family::of(self.destination.addr()) {
            w.address(RTA_GATEWAY, gateway);
        } else {
            let mut via = Vec::new();
            let rtvia_family = family as u16;
            rtvia { rtvia_family }.write(&mut via);
            via.extend(message::octets(gateway));
            w.raw(RTA_VIA, &via);
        }
    }
}

fn parse_next_hop(link: u32, attributes: Attributes, on_link: bool) -> NextHop {
    let via = || {
        let (_, address) = rtvia::read(attributes.raw(RTA_VIA)?)?;
        message::address(address)
    };
    match attributes.address(RTA_GATEWAY).or_else(via) {
        Some(gateway) => NextHop::Gateway {
            link,
            gateway,
            on_link,
        },
        None => NextHop::Link(link),
    }
}

fn parse_first_next_hop(multipath: &[u8]) -> Option<NextHop> {
    let (hop, _) = rtnexthop::read(multipath)?;
    let attributes = Attributes(multipath.get(rtnexthop::LEN..hop.rtnh_len.into())?);
    Some(parse_next_hop(hop.rtnh_ifindex, attributes, false))
}

/// Of a route with several next hops only the first is kept.
pub(super) fn parse(message: Message) -> Option<Route> {
    let (header, attributes) = message.split::<rtmsg>()?;
    // A dump also has what the kernel has learned about single hosts, such as a path's MTU or a
    // redirect. Those entries look like host routes, but nobody added them, and they expire.
    if header.rtm_flags & RTM_F_CLONED != 0 {
        return None;
    }
    let family = Family::from_number(header.rtm_family)?;
    let on_link = header.rtm_flags & RTNH_F_ONLINK != 0;
    let next = match (header.rtm_type, attributes.raw(RTA_MULTIPATH)) {
        (RTN_BLACKHOLE, _) => NextHop::Blackhole,
        (RTN_LOCAL, _) => NextHop::Local(attributes.u32(RTA_OIF)?),
        (RTN_UNICAST, None) => parse_next_hop(attributes.u32(RTA_OIF)?, attributes, on_link),
        (RTN_UNICAST, Some(multipath)) => parse_first_next_hop(multipath)?,
        _ => return None,
    };
    // A default route has no `RTA_DST`.
    let destination = attributes.address(RTA_DST).unwrap_or(family.unspecified());
    Some(Route {
        table: attributes.u32(RTA_TABLE).unwrap_or(header.rtm_table.into()),
        destination: IpNet::new(destination, header.rtm_dst_len).ok()?,
        next,
        source: attributes.address(RTA_PREFSRC),
        metric: attributes.u32(RTA_PRIORITY).unwrap_or(0),
        protocol: header.rtm_protocol,
    })
}

impl Routing {
    /// The unicast, local and blackhole routes of every table.
    pub fn routes(&mut self) -> Result<Vec<Route>, Error> {
        self.list(Writer::dump(RTM_GETROUTE, rtmsg::default()), parse)
            .map_err(|error| error.during("list routes"))
    }

    /// Adds the route, in place of one with the same table, destination and metric.
    pub fn set_route(&mut self, route: &Route) -> Result<(), Error> {
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        let request = Writer::request(RTM_NEWROUTE, flags, route.header(), |w| {
            route.write_key(w);
            route.write_next_hop(w);
        });
        self.socket
            .execute(request)
            .map_err(|error| error.during(format_args!("add a route to {}", route.destination)))
    }

    /// Deletes only a route of the same protocol.
    pub fn delete_route(&mut self, route: &Route) -> Result<(), Error> {
        // In a deletion, `RT_SCOPE_NOWHERE` matches a route of any scope.
        let header = rtmsg {
            rtm_scope: RT_SCOPE_NOWHERE,
            ..route.header()
        };
        let request = Writer::request(RTM_DELROUTE, 0, header, |w| route.write_key(w));
        allowing(self.socket.execute(request), &[Errno::SRCH]).map_err(|error| {
            error.during(format_args!("delete the route to {}", route.destination))
        })
    }
}
