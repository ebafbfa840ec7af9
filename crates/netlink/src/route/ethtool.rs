//! A link's offloads, through the `SIOCETHTOOL` ioctl.

use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::link::Link;
use crate::error::{Error, last_errno};
use crate::uapi::rtnetlink::ETHTOOL_STXCSUM;

/// The kernel's `ethtool_value`.
#[repr(C)]
struct EthtoolValue {
    cmd: u32,
    data: u32,
}

impl Link {
    /// Makes the kernel finish checksums itself before a packet leaves by this link.
    pub fn disable_checksum_offload(&self) -> Result<(), Error> {
        disable_tx_checksum(&self.name).map_err(|errno| {
            Error::from(errno).during(format_args!("turn checksum offload off on {}", self.name))
        })
    }
}

fn disable_tx_checksum(link: &str) -> Result<(), Errno> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut value = EthtoolValue {
        cmd: ETHTOOL_STXCSUM,
        data: false.into(),
    };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: (&raw mut value).cast(),
        },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(link.bytes()) {
        *slot = byte as libc::c_char;
    }
    // SAFETY: for this command, SIOCETHTOOL reads an `ifreq` that points at an `ethtool_value`.
    // Both outlive the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } {
        0 => Ok(()),
        _ => Err(last_errno()),
    }
}
