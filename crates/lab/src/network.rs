//! Two switched networks and the hosts on them. The switches are in the caller's own network
//! namespace, which must be one that [`isolate`](crate::isolate) made.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use marline_netlink::Error;
use marline_netlink::route::{Link, Mac, NextHop, Route, Routing};

use crate::host::{Host, prepare_namespace};

/// The last part of the switch's addresses. It is the default route, and leads nowhere.
pub const GATEWAY: u8 = 1;
/// The last part of the addresses of the host called `outside`.
pub const OUTSIDE: u8 = 250;

pub struct Lan {
    /// The name of the interface on each host, and of the switch.
    pub link: &'static str,
    v4: Ipv4Net,
    v6: Ipv6Net,
}

pub const PRIVATE: Lan = Lan {
    link: "priv0",
    v4: Ipv4Net::new_assert(Ipv4Addr::new(10, 68, 48, 0), 22),
    v6: Ipv6Net::new_assert(Ipv6Addr::new(0xfd68, 0x48, 0, 0, 0, 0, 0, 0), 64),
};
pub const PUBLIC: Lan = Lan {
    link: "pub0",
    v4: Ipv4Net::new_assert(Ipv4Addr::new(203, 0, 113, 0), 24),
    v6: Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0xdb8, 0x113, 0, 0, 0, 0, 0), 64),
};

impl Lan {
    pub fn v4(&self, last: u8) -> IpAddr {
        Ipv4Addr::from_bits(self.v4.addr().to_bits() | u32::from(last)).into()
    }

    pub fn v6(&self, last: u8) -> IpAddr {
        Ipv6Addr::from_bits(self.v6.addr().to_bits() | u128::from(last)).into()
    }

    /// A locally administered MAC address that differs between the networks.
    fn bridge_mac(&self) -> Mac {
        let [first_octet, ..] = self.v4.addr().octets();
        [0x02, 0, 0, 0, 0, first_octet]
    }

    fn add_bridge(&self, routing: &mut Routing) -> Result<(), Error> {
        let bridge = routing.add_bridge(self.link)?;
        // Left alone, a bridge changes its MAC as ports come and go.
        routing.set_mac(&bridge, self.bridge_mac())?;
        self.configure(routing, &bridge, GATEWAY)
    }

    fn add_default_routes(&self, routing: &mut Routing, link: &Link) -> Result<(), Error> {
        let default_via = |gateway| {
            let next = NextHop::Gateway {
                link: link.index,
                gateway,
                on_link: false,
            };
            Route::new(
                IpNet::new_assert(gateway, 0).trunc(),
                next,
                libc::RTPROT_STATIC,
            )
        };
        routing.set_route(&default_via(self.v4(GATEWAY)))?;
        // The machine may have no IPv6.
        let _ = routing.set_route(&default_via(self.v6(GATEWAY)));
        Ok(())
    }

    fn configure(&self, routing: &mut Routing, link: &Link, last: u8) -> Result<(), Error> {
        routing.bring_up(link)?;
        let v4 = IpNet::new_assert(self.v4(last), self.v4.prefix_len());
        let v6 = IpNet::new_assert(self.v6(last), self.v6.prefix_len());
        routing.add_address(link.index, v4)?;
        // The machine may have no IPv6.
        let _ = routing.add_address(link.index, v6);
        Ok(())
    }
}

pub struct Network {
    /// In the namespace of the switches.
    routing: Routing,
}

impl Network {
    pub fn build() -> io::Result<Network> {
        let mut routing = Routing::open().map_err(io::Error::other)?;
        let is_new = routing.addresses().map_err(io::Error::other)?.is_empty();
        if !is_new {
            return Err(io::Error::other(
                "a lab is built only in an empty network namespace",
            ));
        }
        prepare_namespace(&mut routing)?;
        for lan in [PRIVATE, PUBLIC] {
            lan.add_bridge(&mut routing).map_err(io::Error::other)?;
        }
        Ok(Network { routing })
    }

    /// `last` is the last part of each of the host's addresses.
    pub fn add_host(&mut self, name: &str, last: u8, lans: &[&Lan]) -> io::Result<Host> {
        let host = Host::create(name)?;
        let mut inside = host
            .namespace
            .run(Routing::open)?
            .map_err(io::Error::other)?;
        for lan in lans {
            self.connect(&host, &mut inside, lan, last)
                .map_err(io::Error::other)?;
        }
        Ok(host)
    }

    /// Joins the host to the bridge with a veth pair. `inside` is in the host's namespace.
    fn connect(
        &mut self,
        host: &Host,
        inside: &mut Routing,
        lan: &Lan,
        last: u8,
    ) -> Result<(), Error> {
        let switch = &mut self.routing;
        let port_name = format!("{}-{last}", lan.link);
        let port = switch.add_veth(&port_name, None, lan.link, &host.namespace)?;
        let bridge = switch.link(lan.link)?;
        switch.join_bridge(&port, &bridge)?;
        switch.bring_up(&port)?;
        let link = inside.link(lan.link)?;
        lan.configure(inside, &link, last)?;
        switch.notice_carrier(&port_name)?;
        switch.notice_carrier(lan.link)?;
        inside.notice_carrier(lan.link)?;
        if lan.link == PUBLIC.link {
            lan.add_default_routes(inside, &link)?;
        }
        Ok(())
    }
}
