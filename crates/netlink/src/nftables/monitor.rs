//! What other software changes in the ruleset.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::netlink::NETFILTER;

use super::connection::Nftables;
use super::framing;
use super::table::TableId;
use crate::message::Message;
use crate::socket::Socket;
use crate::uapi::netfilter::NFNLGRP_NFTABLES;
use crate::uapi::nftables::*;
use crate::uapi::structs::{Header, nfgenmsg, nlmsghdr};
use crate::{Error, Overrun, filter};

#[derive(Debug)]
pub struct Change {
    pub table: TableId,
    /// The set, when only its elements changed.
    pub elements_of: Option<String>,
}

pub struct Monitor(Socket);

impl Monitor {
    /// Changes made through `own` are left out.
    pub fn open(own: &Nftables) -> Result<Self, Error> {
        let monitor = Self(Socket::open(Some(NETFILTER))?);
        monitor.0.ignore_echoes_of(&own.socket)?;
        monitor.listen(true)?;
        Ok(monitor)
    }

    /// Leaves out most changes to the elements of tables whose names do not start with `prefix`. A
    /// blocklist that is loaded would otherwise overrun the socket.
    pub fn ignore_other_elements(&self, own: &Nftables, prefix: [u8; 4]) -> Result<(), Error> {
        let types = [NFT_MSG_NEWSETELEM, NFT_MSG_DELSETELEM].map(framing::message_type);
        // The table's name is the first attribute.
        let name = nlmsghdr::LEN + nfgenmsg::LEN + size_of::<libc::nlattr>();
        self.0
            .filter(&own.socket, &filter::drop_all_without(types, name, prefix))
            .map_err(|error| error.during("filter nftables notifications"))
    }

    /// While anyone listens, the kernel allocates a page for every element written, so it pays
    /// to stop for a large load.
    pub fn listen(&self, on: bool) -> Result<(), Error> {
        self.0.subscribe(NFNLGRP_NFTABLES, on)
    }

    pub fn drain(&mut self, mut each: impl FnMut(Change)) -> Result<(), Overrun> {
        self.0.notifications(|message| {
            if let Some(change) = parse(message) {
                each(change);
            }
        })
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(message: Message) -> Option<Change> {
    let (table, object) = framing::parse(message)?;
    let elements_of = match framing::operation(message)? {
        // This ends each transaction, and is about no table.
        NFT_MSG_NEWGEN => return None,
        NFT_MSG_NEWSETELEM | NFT_MSG_DELSETELEM => object.text(NFTA_SET_ELEM_LIST_SET),
        _ => None,
    };
    Some(Change { table, elements_of })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        let kind = framing::message_type(NFT_MSG_NEWSETELEM);
        survives(|message| message.kind == kind && parse(message).is_some());
    }
}
