//! Which links have traffic control for what arrives on them.

use std::os::fd::{AsFd, BorrowedFd};

use super::{Routing, link};
use crate::Error;
use crate::message::{DUMP, Message, Writer, array};
use crate::socket::Socket;

const NEW: u16 = 36;
const DELETE: u16 = 37;
const GET: u16 = 38;
/// The parent of an `ingress` or `clsact` qdisc.
const INGRESS: u32 = 0xffff_fff1;
const HEADER_LEN: usize = 20;

/// The link, if the message is about such a qdisc.
fn parse(message: Message) -> Option<u32> {
    let (header, _) = message.split::<HEADER_LEN>()?;
    let field = |offset| array(&header, offset).map(u32::from_ne_bytes);
    field(4).filter(|_| field(12) == Some(INGRESS))
}

impl Routing {
    pub fn links_with_ingress_qdisc(&mut self) -> Result<Vec<u32>, Error> {
        let request = Writer::request(GET, DUMP, &[0; HEADER_LEN], |_| {});
        self.0
            .dump(request, |message, links| links.extend(parse(message)))
            .map_err(|error| error.during("list qdiscs"))
    }
}

/// Hears of changes to links and to their ingress qdiscs, whoever makes them.
pub struct LinkMonitor(Socket);

impl LinkMonitor {
    pub fn open() -> Result<Self, Error> {
        let socket = Socket::open(None)?;
        socket.subscribe(libc::RTNLGRP_LINK, true)?;
        socket.subscribe(libc::RTNLGRP_TC, true)?;
        Ok(Self(socket))
    }

    /// Whether there may have been any since the last call.
    pub fn drain(&mut self) -> bool {
        let mut changed = false;
        let heard = self.0.notifications(|message| {
            changed |= match message.kind {
                link::NEW | link::DELETE => true,
                NEW | DELETE => parse(message).is_some(),
                _ => false,
            }
        });
        changed || heard.is_err()
    }
}

impl AsFd for LinkMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
