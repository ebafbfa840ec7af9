//! The socket to nftables. `batch` adds the writes, and `read` the reads.

use rustix::net::netlink::NETFILTER;

use crate::Error;
use crate::socket::Socket;
use crate::uapi::netfilter::NFNLGRP_NFTABLES;

/// Enough for 100,000 Services in one transaction. It is a limit, not an allocation.
const WANTED_SEND_BUFFER: usize = 64 << 20;

pub struct Nftables {
    pub(super) socket: Socket,
    pub(super) largest_batch: usize,
    pub(super) commits: u32,
}

impl Nftables {
    pub fn open() -> Result<Self, Error> {
        Self::with_send_buffer(WANTED_SEND_BUFFER)
    }

    pub fn with_send_buffer(size: usize) -> Result<Self, Error> {
        let socket = Socket::open(Some(NETFILTER))?;
        Ok(Self {
            largest_batch: socket.grow_send_buffer(size)?,
            socket,
            commits: 0,
        })
    }

    /// The kernel marks a dump as interrupted by a commit to any table, so under steady commits a
    /// long dump never ends unmarked. A reader that hears of changes to the tables that it reads,
    /// and then reads again, can take the dump as it is.
    pub fn accept_interrupted_dumps(&mut self) {
        self.socket.accepts_interrupted_dumps = true;
    }

    /// How many sockets of this thread's namespace listen for changes to the ruleset.
    pub fn listeners() -> usize {
        let sockets = std::fs::read_to_string("/proc/thread-self/net/netlink").unwrap_or_default();
        let listens = |line: &str| {
            let mut columns = line.split_whitespace();
            let protocol: i32 = columns.nth(1)?.parse().ok()?;
            let groups = u32::from_str_radix(columns.nth(1)?, 16).ok()?;
            Some(protocol == libc::NETLINK_NETFILTER && groups >> (NFNLGRP_NFTABLES - 1) & 1 == 1)
        };
        sockets.lines().filter_map(listens).filter(|it| *it).count()
    }

    /// How many transactions this socket has committed.
    pub fn commits(&self) -> u32 {
        self.commits
    }
}
