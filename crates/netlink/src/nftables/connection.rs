//! The socket to nftables. `batch` adds the writes, and `read` the reads.

use rustix::net::netlink::NETFILTER;

use crate::Error;
use crate::socket::Socket;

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

    /// How many transactions this socket has committed.
    pub fn commits(&self) -> u32 {
        self.commits
    }
}
