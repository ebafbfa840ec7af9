//! One netlink socket: requests with their acknowledgements, dumps, and notifications.

use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::message::{self, Attributes, DUMP_INTERRUPTED, HEADER_LEN, Message, Writer};

const ERROR: u16 = 2;
const DONE: u16 = 3;
/// The kernel fills at most 32 KiB a datagram unless one object needs more.
const RECEIVE_LEN: usize = 64 << 10;
/// A dump that objects keep changing under is given up after this many tries.
const DUMP_TRIES: usize = 10;

/// What the kernel refused, and why.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot {action}: {errno}{}", .detail.as_ref().map(|text| format!(": {text}")).unwrap_or_default())]
pub struct Error {
    action: String,
    pub errno: Errno,
    detail: Option<String>,
}

impl Error {
    pub(crate) fn during(self, action: impl Display) -> Self {
        Self {
            action: action.to_string(),
            ..self
        }
    }

    pub(crate) fn because(self, detail: Option<&str>) -> Self {
        Self {
            detail: detail.map(str::to_owned),
            ..self
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self {
            action: "talk to the kernel".into(),
            errno,
            detail: None,
        }
    }
}

/// Notifications were lost, so anything may have changed.
#[derive(Debug)]
pub struct Overrun;

pub struct Socket {
    fd: OwnedFd,
    sequence: u32,
    buffer: Vec<u8>,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Socket {
    pub fn open(protocol: Option<Protocol>) -> Result<Self, Error> {
        let open = || {
            let fd = net::socket_with(
                AddressFamily::NETLINK,
                SocketType::RAW,
                SocketFlags::CLOEXEC,
                protocol,
            )?;
            net::bind(&fd, &SocketAddrNetlink::new(0, 0))?;
            let socket = Self {
                fd,
                sequence: 0,
                buffer: Vec::with_capacity(RECEIVE_LEN),
            };
            socket.set_option(libc::SOL_NETLINK, libc::NETLINK_CAP_ACK, &1u32)?;
            socket.set_option(libc::SOL_NETLINK, libc::NETLINK_EXT_ACK, &1u32)?;
            Ok(socket)
        };
        open().map_err(|error: Error| error.during("open a netlink socket"))
    }

    fn set_option<T>(&self, level: i32, name: i32, value: &T) -> Result<(), Error> {
        let (pointer, length) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the pointer and length describe `value`, which outlives the call.
        match unsafe { libc::setsockopt(self.fd.as_raw_fd(), level, name, pointer, length) } {
            0 => Ok(()),
            _ => Err(last_errno().into()),
        }
    }

    /// Asks for a send buffer of `wanted` bytes, and returns the largest datagram that fits.
    /// In a user namespace the buffer cannot be forced past `net.core.wmem_max`.
    pub fn grow_send_buffer(&self, wanted: usize) -> Result<usize, Error> {
        if net::sockopt::set_socket_send_buffer_size_force(&self.fd, wanted).is_err() {
            net::sockopt::set_socket_send_buffer_size(&self.fd, wanted)?;
        }
        Ok(net::sockopt::socket_send_buffer_size(&self.fd)?.saturating_sub(32))
    }

    pub fn subscribe(&self, group: u32, member: bool) -> Result<(), Error> {
        let option = if member {
            libc::NETLINK_ADD_MEMBERSHIP
        } else {
            libc::NETLINK_DROP_MEMBERSHIP
        };
        self.set_option(libc::SOL_NETLINK, option, &group)
            .map_err(|error| error.during("listen for changes in the kernel"))
    }

    /// Has the kernel drop the notifications that `writer`'s own requests cause.
    pub fn ignore_echoes_of(&self, writer: &Self) -> Result<(), Error> {
        let port = SocketAddrNetlink::try_from(net::getsockname(&writer.fd)?)?.pid();
        let step = |code: u32, jf, k| libc::sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        let mut steps = [
            // The sender's port is at byte 12, and BPF loads words as big-endian.
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 12),
            step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, port.to_be()),
            step(libc::BPF_RET | libc::BPF_K, 0, 0),
            step(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
        ];
        let program = libc::sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        self.set_option(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)?;
        let size = 4 << 20;
        net::sockopt::set_socket_recv_buffer_size_force(&self.fd, size)
            .or_else(|_| net::sockopt::set_socket_recv_buffer_size(&self.fd, size))?;
        Ok(())
    }

    /// Numbers the messages in `bytes`, sends them, and returns the first one's number.
    fn send(&mut self, bytes: &mut [u8]) -> Result<u32, Error> {
        let first = self.sequence.wrapping_add(1);
        let mut offset = 0;
        while let Some(length) = message::array(bytes, offset).map(u32::from_ne_bytes) {
            self.sequence = self.sequence.wrapping_add(1);
            bytes[offset + 8..offset + 12].copy_from_slice(&self.sequence.to_ne_bytes());
            offset += length as usize;
        }
        retry_on_intr(|| net::send(&self.fd, bytes, SendFlags::empty()))?;
        Ok(first)
    }

    fn receive(&mut self, flags: RecvFlags) -> Result<&[u8], Errno> {
        self.buffer.clear();
        let flags = flags | RecvFlags::TRUNC;
        let (kept, length) =
            retry_on_intr(|| net::recv(&self.fd, spare_capacity(&mut self.buffer), flags))?;
        if length > kept {
            Err(Errno::MSGSIZE)
        } else {
            Ok(&self.buffer)
        }
    }

    /// Sends messages and hands over what comes back. A failure comes with the index of the
    /// message that was refused.
    ///
    /// The kernel handles requests inside `send`, so every reply is queued by the time it
    /// returns, and silence means success.
    pub fn exchange(
        &mut self,
        bytes: &mut [u8],
        mut each: impl FnMut(Message),
    ) -> Result<(), (usize, Error)> {
        let first = self.send(bytes).map_err(|error| (0, error))?;
        let last = self.sequence.wrapping_sub(first);
        let (mut refusal, mut overrun) = (None, false);
        loop {
            let replies = match self.receive(RecvFlags::DONTWAIT) {
                Ok(replies) => replies,
                Err(Errno::AGAIN) => break,
                Err(Errno::NOBUFS) => {
                    overrun = true;
                    continue;
                }
                Err(errno) => return Err((0, errno.into())),
            };
            for reply in message::messages(replies) {
                match reply.sequence.wrapping_sub(first) {
                    index if index > last => {}
                    index if reply.kind == ERROR => {
                        refusal =
                            refusal.or(status(reply).err().map(|error| (index as usize, error)));
                    }
                    _ => each(reply),
                }
            }
        }
        refusal
            .or(overrun.then(|| (0, Errno::NOBUFS.into())))
            .map_or(Ok(()), Err)
    }

    pub fn execute(&mut self, mut request: Writer) -> Result<(), Error> {
        self.exchange(&mut request.bytes, |_| {})
            .map_err(|(_, error)| error)
    }

    pub fn get<T>(
        &mut self,
        mut request: Writer,
        parse: impl Fn(Message) -> Option<T>,
    ) -> Result<T, Error> {
        let mut found = None;
        self.exchange(&mut request.bytes, |reply| found = parse(reply))
            .map_err(|(_, error)| error)?;
        found.ok_or(Errno::NOMSG.into())
    }

    /// Collects a dump, again if the kernel says that it changed meanwhile.
    pub fn dump<T>(
        &mut self,
        mut request: Writer,
        mut each: impl FnMut(Message, &mut Vec<T>),
    ) -> Result<Vec<T>, Error> {
        for _ in 0..DUMP_TRIES {
            let sequence = self.send(&mut request.bytes)?;
            let (mut items, mut interrupted, mut done) = (Vec::new(), false, false);
            while !done {
                let replies = message::messages(self.receive(RecvFlags::empty())?);
                for reply in replies.filter(|reply| reply.sequence == sequence) {
                    interrupted |= reply.flags & DUMP_INTERRUPTED != 0;
                    if matches!(reply.kind, ERROR | DONE) {
                        status(reply)?;
                        done = true;
                    } else {
                        each(reply, &mut items);
                    }
                }
            }
            if !interrupted {
                return Ok(items);
            }
        }
        Err(Errno::AGAIN.into())
    }

    /// Hands over the queued notifications without waiting.
    pub fn notifications(&mut self, mut each: impl FnMut(Message)) -> Result<(), Overrun> {
        let mut outcome = Ok(());
        loop {
            match self.receive(RecvFlags::DONTWAIT) {
                Ok(bytes) => message::messages(bytes).for_each(&mut each),
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS | Errno::MSGSIZE) => outcome = Err(Overrun),
                Err(_) => return Err(Overrun),
            }
        }
    }
}

fn status(reply: Message) -> Result<(), Error> {
    let code = message::array(reply.payload, 0).map_or(0, i32::from_ne_bytes);
    if code >= 0 {
        return Ok(());
    }
    let skip = if reply.kind == ERROR {
        4 + HEADER_LEN
    } else {
        4
    };
    let detail = Attributes(reply.payload.get(skip..).unwrap_or_default()).text(1);
    let errno = Errno::from_raw_os_error(code.saturating_neg().min(4095));
    Err(Error {
        detail,
        ..errno.into()
    })
}

/// Treats the listed refusals as success: for removing what is already gone.
pub fn allowing(result: Result<(), Error>, harmless: &[Errno]) -> Result<(), Error> {
    result.or_else(|error| {
        if harmless.contains(&error.errno) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        survives(|message| message.kind == ERROR && status(message).is_err());
    }
}
