//! Blocking, typed access to the kernel's network configuration. Knows nothing of Kubernetes.
//!
//! A socket belongs to the network namespace that its thread was in when it was opened, and
//! stays there. Numbers named here come from the kernel's `include/uapi/linux` headers.

pub mod bpf;
pub mod conntrack;
#[cfg(test)]
mod fuzz;
mod message;
pub mod namespace;
pub mod nftables;
pub mod route;
mod socket;
pub mod sysctl;

pub use rustix::io::Errno;
pub use socket::{Error, Overrun};

/// An IP version, as the kernel numbers it for both sockets and netfilter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    V4 = 2,
    V6 = 10,
}

impl Family {
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    fn from_number(number: u8) -> Option<Self> {
        [Self::V4, Self::V6]
            .into_iter()
            .find(|family| *family as u8 == number)
    }

    fn address_len(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    fn unspecified(self) -> std::net::IpAddr {
        match self {
            Self::V4 => std::net::Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => std::net::Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}
