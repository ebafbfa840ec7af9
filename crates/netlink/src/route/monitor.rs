//! What other software changes in links, addresses and routes.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use super::{Address, Link, Neighbour, Route, Routing, address, link, neighbour, table};
use crate::message::Message;
use crate::socket::Socket;
use crate::{Error, Overrun};

/// Links, neighbours, then for each family its addresses, routes, rules and settings.
const GROUPS: [u32; 10] = [1, 3, 5, 7, 8, 24, 9, 11, 19, 25];
const NEW_SETTING: u16 = 80;

#[derive(Debug)]
pub enum Change {
    Link {
        link: Link,
        removed: bool,
    },
    Address(Address),
    Route {
        route: Route,
        removed: bool,
    },
    /// `entry` is there if it is permanent, which an ARP or NDP entry stops being before it goes.
    Neighbour {
        link: u32,
        /// What an ARP or NDP entry is for.
        address: Option<IpAddr>,
        entry: Option<Neighbour>,
        removed: bool,
    },
    RuleRemoved,
    /// Forwarding or the like, for all links at once.
    Netconf,
}

pub struct Monitor(Socket);

impl Monitor {
    /// Most changes made through `own` are left out; the kernel does not sign all of them.
    pub fn open(own: &Routing) -> Result<Self, Error> {
        let socket = Socket::open(None)?;
        socket.ignore_echoes_of(&own.0)?;
        GROUPS
            .into_iter()
            .try_for_each(|group| socket.subscribe(group, true))?;
        Ok(Self(socket))
    }

    pub fn drain(&mut self, mut each: impl FnMut(Change)) -> Result<(), Overrun> {
        self.0
            .notifications(|message| parse(message).into_iter().for_each(&mut each))
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(message: Message) -> Option<Change> {
    Some(match message.kind {
        link::NEW | link::DELETE => Change::Link {
            link: link::parse(message)?,
            removed: message.kind == link::DELETE,
        },
        address::NEW | address::DELETE => Change::Address(address::parse(message)?),
        table::NEW | table::DELETE => Change::Route {
            route: table::parse(message)?,
            removed: message.kind == table::DELETE,
        },
        neighbour::NEW | neighbour::DELETE => {
            let link = neighbour::link_of(message)?;
            Change::Neighbour {
                link,
                address: neighbour::address_of(message),
                entry: neighbour::parse(message, link),
                removed: message.kind == neighbour::DELETE,
            }
        }
        table::DELETE_RULE => Change::RuleRemoved,
        // Link index -1 stands for "all".
        NEW_SETTING if message.split::<4>()?.1.u32(1) == Some(u32::MAX) => Change::Netconf,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        for kind in [link::NEW, address::NEW, table::NEW, neighbour::NEW] {
            survives(|message| message.kind == kind && parse(message).is_some());
        }
    }
}
