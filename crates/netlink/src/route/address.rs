//! The IP addresses of links.

use ipnet::IpNet;
use rustix::io::Errno;

use super::routing::Routing;
use crate::error::allowing;
use crate::message::{Message, Writer};
use crate::uapi::netlink::*;
use crate::uapi::rtnetlink::*;
use crate::uapi::structs::ifaddrmsg;
use crate::{Error, Family};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Address {
    pub link: u32,
    /// The address itself, with its network's prefix length.
    pub net: IpNet,
    /// Not limited to the link or the host.
    pub global: bool,
    /// IPv4: not the first in its subnet. IPv6: a privacy address.
    pub secondary: bool,
    /// Past its preferred lifetime, or found to be someone else's.
    pub deprecated: bool,
}

pub(super) fn parse(message: Message) -> Option<Address> {
    let (header, attributes) = message.split::<ifaddrmsg>()?;
    let flags = attributes.u32(IFA_FLAGS).unwrap_or(header.ifa_flags.into());
    // On a point-to-point link `IFA_ADDRESS` is the peer's. Elsewhere IPv6 has no `IFA_LOCAL`.
    let address = attributes
        .address(IFA_LOCAL)
        .or(attributes.address(IFA_ADDRESS))?;
    Some(Address {
        link: header.ifa_index,
        net: IpNet::new(address, header.ifa_prefixlen).ok()?,
        global: header.ifa_scope < RT_SCOPE_LINK,
        secondary: flags & IFA_F_SECONDARY != 0,
        deprecated: flags & (IFA_F_DEPRECATED | IFA_F_DADFAILED) != 0,
    })
}

fn request(kind: u16, flags: u16, link: u32, net: IpNet) -> Writer {
    let header = ifaddrmsg {
        ifa_family: Family::of(net.addr()) as u8,
        ifa_prefixlen: net.prefix_len(),
        ifa_index: link,
        ..Default::default()
    };
    let mut address_flags = IFA_F_NODAD;
    if net.prefix_len() == net.max_prefix_len() {
        address_flags |= IFA_F_NOPREFIXROUTE;
    }
    Writer::request(kind, flags, header, |w| {
        w.address(IFA_LOCAL, net.addr())
            .address(IFA_ADDRESS, net.addr())
            .u32(IFA_FLAGS, address_flags);
    })
}

impl Routing {
    pub fn addresses(&mut self) -> Result<Vec<Address>, Error> {
        self.list(Writer::dump(RTM_GETADDR, ifaddrmsg::default()), parse)
            .map_err(|error| error.during("list addresses"))
    }

    /// The address is usable at once: IPv6 duplicate detection is skipped.
    pub fn add_address(&mut self, link: u32, net: IpNet) -> Result<(), Error> {
        self.socket
            .execute(request(
                RTM_NEWADDR,
                NLM_F_CREATE | NLM_F_REPLACE,
                link,
                net,
            ))
            .map_err(|error| error.during(format_args!("add address {net}")))
    }

    pub fn delete_address(&mut self, link: u32, net: IpNet) -> Result<(), Error> {
        allowing(
            self.socket.execute(request(RTM_DELADDR, 0, link, net)),
            &[Errno::ADDRNOTAVAIL, Errno::NODEV],
        )
        .map_err(|error| error.during(format_args!("delete address {net}")))
    }
}
