//! Permanent entries in the ARP and NDP tables, and in a VXLAN link's forwarding database (FDB).

use std::net::IpAddr;

use rustix::io::Errno;

use super::link::Mac;
use super::routing::Routing;
use crate::error::allowing;
use crate::message::{Message, Writer};
use crate::uapi::netlink::*;
use crate::uapi::rtnetlink::*;
use crate::uapi::structs::ndmsg;
use crate::{Error, Family};

/// A permanent entry on one link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Neighbour {
    /// ARP or NDP: `address` is at `mac`.
    Ip { address: IpAddr, mac: Mac },
    /// A tunnel's forwarding database: frames for `mac` are sent to `remote`.
    Fdb { mac: Mac, remote: IpAddr },
}

impl Neighbour {
    fn request(&self, kind: u16, flags: u16, link: u32) -> Writer {
        let mut header = ndmsg {
            ndm_ifindex: link,
            ndm_state: NUD_PERMANENT,
            ..Default::default()
        };
        let (address, mac) = match *self {
            Self::Ip { address, mac } => {
                header.ndm_family = Family::of(address) as u8;
                (address, mac)
            }
            Self::Fdb { mac, remote } => {
                header.ndm_family = AF_BRIDGE;
                // The entry is for the link's own database, not for that of a bridge above it.
                header.ndm_flags = NTF_SELF;
                (remote, mac)
            }
        };
        Writer::request(kind, flags, header, |w| {
            w.address(NDA_DST, address).raw(NDA_LLADDR, &mac);
        })
    }
}

/// The address of an ARP or NDP entry in any state.
pub(super) fn address_of(message: Message) -> Option<IpAddr> {
    let (header, attributes) = message.split::<ndmsg>()?;
    if header.ndm_family == AF_BRIDGE {
        return None;
    }
    attributes.address(NDA_DST)
}

/// The entry, if it is permanent and on `link`.
pub(super) fn parse(message: Message, link: u32) -> Option<Neighbour> {
    let (header, attributes) = message.split::<ndmsg>()?;
    if header.ndm_ifindex != link || header.ndm_state & NUD_PERMANENT == 0 {
        return None;
    }
    let (address, mac) = (attributes.address(NDA_DST)?, attributes.array(NDA_LLADDR)?);
    Some(match header.ndm_family {
        AF_BRIDGE => Neighbour::Fdb {
            mac,
            remote: address,
        },
        _ => Neighbour::Ip { address, mac },
    })
}

impl Routing {
    pub fn neighbours(&mut self, link: u32) -> Result<Vec<Neighbour>, Error> {
        let mut all = Vec::new();
        // A dump of `AF_UNSPEC` has ARP and NDP, but no FDB.
        for ndm_family in [AF_UNSPEC, AF_BRIDGE] {
            let header = ndmsg {
                ndm_family,
                ..Default::default()
            };
            let request = Writer::dump(RTM_GETNEIGH, header);
            let found = self.list(request, |message| parse(message, link));
            all.extend(found.map_err(|error| error.during("list neighbours"))?);
        }
        Ok(all)
    }

    pub fn set_neighbour(&mut self, link: u32, neighbour: &Neighbour) -> Result<(), Error> {
        self.socket
            .execute(neighbour.request(RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, link))
            .map_err(|error| error.during("add a neighbour entry"))
    }

    pub fn delete_neighbour(&mut self, link: u32, neighbour: &Neighbour) -> Result<(), Error> {
        allowing(
            self.socket
                .execute(neighbour.request(RTM_DELNEIGH, 0, link)),
            &[Errno::NOENT, Errno::NODEV],
        )
        .map_err(|error| error.during("delete a neighbour entry"))
    }
}
