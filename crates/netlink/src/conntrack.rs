//! The connection-tracking table: list flows, delete one.

use std::net::SocketAddr;

use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

use crate::message::{Attributes, DUMP, Message, Writer};
use crate::socket::{Socket, allowing};
use crate::{Error, Family};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const GET_STATISTICS: u16 = 0x105;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const SEEN_REPLY: u32 = 2;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;

#[derive(Debug, Clone)]
pub struct Flow {
    pub protocol: u8,
    pub client: SocketAddr,
    /// Where the client sent its packets.
    pub destination: SocketAddr,
    /// Where they go after translation.
    pub backend: SocketAddr,
    pub seen_reply: bool,
    key: Vec<u8>,
    id: u32,
    zone: Option<[u8; 2]>,
}

/// Narrows a listing inside the kernel. Old kernels ignore it, so check the flows too.
#[derive(Clone, Copy, Debug)]
pub enum Filter {
    All,
    Unreplied,
    Protocol(u8),
}

pub struct Conntrack(Socket);

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        Socket::open(Some(NETFILTER)).map(Self)
    }

    /// Fails if the kernel does not offer connection tracking over netlink.
    pub fn check(&mut self) -> Result<(), Error> {
        self.0
            .execute(Writer::request(GET_STATISTICS, 0, &[0; 4], |_| {}))
            .map_err(|error| error.during("reach connection tracking"))
    }

    /// The flows with ports that `keep` accepts. The kernel walks its whole table for this.
    pub fn flows(
        &mut self,
        family: Family,
        only: Filter,
        keep: impl Fn(&Flow) -> bool,
    ) -> Result<Vec<Flow>, Error> {
        let request = Writer::request(GET, DUMP, &[family as u8, 0, 0, 0], |w| match only {
            Filter::All => {}
            Filter::Unreplied => {
                w.be32(STATUS, 0).be32(STATUS_MASK, SEEN_REPLY);
            }
            Filter::Protocol(number) => {
                w.nest(ORIGINAL, |w| _ = w.nest(2, |w| _ = w.raw(1, &[number])));
                w.nest(FILTER, |w| _ = w.u32(1, FILTER_BY_PROTOCOL).u32(2, 0));
            }
        });
        self.0
            .dump(request, |message, flows| {
                flows.extend(parse(message).filter(&keep))
            })
            .map_err(|error| error.during("list tracked connections"))
    }

    /// The flow's id keeps a newer flow with the same addresses safe.
    pub fn delete(&mut self, flow: &Flow) -> Result<(), Error> {
        let header = [Family::of(flow.client.ip()) as u8, 0, 0, 0];
        let request = Writer::request(DELETE, 0, &header, |w| {
            w.nest(ORIGINAL, |w| w.bytes.extend(&flow.key))
                .be32(ID, flow.id);
            if let Some(zone) = flow.zone {
                w.raw(ZONE, &zone);
            }
        });
        allowing(self.0.execute(request), &[Errno::NOENT])
            .map_err(|error| error.during("delete a tracked connection"))
    }
}

fn parse(message: Message) -> Option<Flow> {
    let (_, attributes) = message.split::<4>()?;
    let original = attributes.nested(ORIGINAL);
    let (client, destination) = ends(original)?;
    Some(Flow {
        protocol: original.nested(2).array::<1>(1)?[0],
        client,
        destination,
        backend: ends(attributes.nested(REPLY))?.0,
        seen_reply: attributes.be32(STATUS)? & SEEN_REPLY != 0,
        key: original.0.to_vec(),
        id: attributes.be32(ID)?,
        zone: attributes.array(ZONE),
    })
}

fn ends(tuple: Attributes) -> Option<(SocketAddr, SocketAddr)> {
    let (addresses, ports) = (tuple.nested(1), tuple.nested(2));
    let end = |v4, v6, port| {
        let address = addresses.address(v4).or(addresses.address(v6))?;
        Some(SocketAddr::new(
            address,
            u16::from_be_bytes(ports.array(port)?),
        ))
    };
    end(1, 3, 2).zip(end(2, 4, 3))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        survives(|message| parse(message).is_some());
    }
}
