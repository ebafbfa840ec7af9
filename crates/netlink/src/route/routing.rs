//! The rtnetlink socket. The files beside this one add the requests for each kind of object.

use crate::Error;
use crate::message::{Message, Writer};
use crate::socket::Socket;

/// This is protocol 0, which rustix spells as `None`.
pub(super) const NETLINK_ROUTE: Option<rustix::net::Protocol> = None;

pub struct Routing {
    pub(super) socket: Socket,
}

impl Routing {
    pub fn open() -> Result<Self, Error> {
        Socket::open(NETLINK_ROUTE).map(|socket| Self { socket })
    }

    /// Collects the objects of a dump that `parse` accepts.
    pub(super) fn list<T>(
        &mut self,
        request: Writer,
        parse: impl Fn(Message) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        self.socket
            .dump(request, |message, all| all.extend(parse(message)))
    }
}
