use std::net::IpAddr;

use rustix::io::Errno;

use super::{Mac, Routing};
use crate::message::{CREATE, DUMP, Message, REPLACE, Writer, array};
use crate::socket::allowing;
use crate::{Error, Family};

pub(super) const NEW: u16 = 28;
pub(super) const DELETE: u16 = 29;
const GET: u16 = 30;
const ADDRESS: u16 = 1;
const MAC: u16 = 2;
const BRIDGE_FAMILY: u8 = 7;
const PERMANENT: u16 = 0x80;
const OWN_DATABASE: u8 = 2;

/// A permanent entry on one link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Neighbour {
    /// ARP or NDP: `address` is at `mac`.
    Ip { address: IpAddr, mac: Mac },
    /// A tunnel's forwarding database: frames for `mac` are sent to `remote`.
    Fdb { mac: Mac, remote: IpAddr },
}

fn header(family: u8, link: u32, state: u16, flags: u8) -> [u8; 12] {
    let ([a, b, c, d], [e, f]) = (link.to_ne_bytes(), state.to_ne_bytes());
    [family, 0, 0, 0, a, b, c, d, e, f, flags, 0]
}

impl Neighbour {
    fn request(&self, kind: u16, flags: u16, link: u32) -> Writer {
        let (header, address, mac) = match *self {
            Self::Ip { address, mac } => (
                header(Family::of(address) as u8, link, PERMANENT, 0),
                address,
                mac,
            ),
            Self::Fdb { mac, remote } => (
                header(BRIDGE_FAMILY, link, PERMANENT, OWN_DATABASE),
                remote,
                mac,
            ),
        };
        Writer::request(kind, flags, &header, |w| {
            _ = w.address(ADDRESS, address).raw(MAC, &mac)
        })
    }
}

pub(super) fn link_of(message: Message) -> Option<u32> {
    array(message.payload, 4).map(u32::from_ne_bytes)
}

/// The address of an ARP or NDP entry in any state.
pub(super) fn address_of(message: Message) -> Option<IpAddr> {
    let (header, attributes) = message.split::<12>()?;
    attributes
        .address(ADDRESS)
        .filter(|_| header[0] != BRIDGE_FAMILY)
}

pub(super) fn parse(message: Message, link: u32) -> Option<Neighbour> {
    let (header, attributes) = message.split::<12>()?;
    if link_of(message)? != link || u16::from_ne_bytes(array(&header, 8)?) & PERMANENT == 0 {
        return None;
    }
    let (address, mac) = (attributes.address(ADDRESS)?, attributes.array(MAC)?);
    Some(match header[0] {
        BRIDGE_FAMILY => Neighbour::Fdb {
            mac,
            remote: address,
        },
        _ => Neighbour::Ip { address, mac },
    })
}

impl Routing {
    pub fn neighbours(&mut self, link: u32) -> Result<Vec<Neighbour>, Error> {
        let mut all = Vec::new();
        for family in [0, BRIDGE_FAMILY] {
            let request = Writer::request(GET, DUMP, &header(family, 0, 0, 0), |_| {});
            let found = self
                .0
                .dump(request, |message, found| found.extend(parse(message, link)));
            all.extend(found.map_err(|error| error.during("list neighbours"))?);
        }
        Ok(all)
    }

    pub fn set_neighbour(&mut self, link: u32, neighbour: &Neighbour) -> Result<(), Error> {
        self.0
            .execute(neighbour.request(NEW, CREATE | REPLACE, link))
            .map_err(|error| error.during("add a neighbour entry"))
    }

    pub fn delete_neighbour(&mut self, link: u32, neighbour: &Neighbour) -> Result<(), Error> {
        allowing(
            self.0.execute(neighbour.request(DELETE, 0, link)),
            &[Errno::NOENT, Errno::NODEV],
        )
        .map_err(|error| error.during("delete a neighbour entry"))
    }
}
