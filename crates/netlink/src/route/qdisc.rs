//! Which links have an ingress qdisc.

use std::os::fd::{AsFd, BorrowedFd};

use super::routing::{NETLINK_ROUTE, Routing};
use crate::Error;
use crate::message::{Message, Writer};
use crate::socket::Socket;
use crate::uapi::rtnetlink::*;
use crate::uapi::structs::tcmsg;

/// The link's index, if the message is about an `ingress` or `clsact` qdisc. Both have the parent
/// `TC_H_INGRESS`.
fn parse(message: Message) -> Option<u32> {
    let (header, _) = message.split::<tcmsg>()?;
    (header.tcm_parent == TC_H_INGRESS).then_some(header.tcm_ifindex)
}

impl Routing {
    pub fn links_with_ingress_qdisc(&mut self) -> Result<Vec<u32>, Error> {
        self.list(Writer::dump(RTM_GETQDISC, tcmsg::default()), parse)
            .map_err(|error| error.during("list qdiscs"))
    }
}

/// Is notified of changes to links and to their ingress qdiscs, whoever makes them.
pub struct LinkMonitor(Socket);

impl LinkMonitor {
    pub fn open() -> Result<Self, Error> {
        let socket = Socket::open(NETLINK_ROUTE)?;
        socket.subscribe(RTNLGRP_LINK, true)?;
        socket.subscribe(RTNLGRP_TC, true)?;
        Ok(Self(socket))
    }

    /// Whether there may have been a change since the last call.
    pub fn drain(&mut self) -> bool {
        let mut changed = false;
        let outcome = self.0.notifications(|message| {
            changed |= match message.kind {
                RTM_NEWLINK | RTM_DELLINK => true,
                RTM_NEWQDISC | RTM_DELQDISC => parse(message).is_some(),
                _ => false,
            }
        });
        changed || outcome.is_err()
    }
}

impl AsFd for LinkMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
