//! A pod's link to its node. The process that attaches the pod does this part, since the agent
//! may be in a container from which the pod's namespace cannot be seen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use marline_model::net::ROUTE_OWNER;
use marline_model::pods::leases::Attachment;
use marline_netlink::namespace::NetNamespace;
use marline_netlink::route::{Link, MAIN_TABLE, Neighbour, NextHop, Route, Routing};
use marline_netlink::{Errno, Error, sysctl};

/// The same on every link, and set at creation, so that udev leaves it alone.
const HOST_MAC: [u8; 6] = [0xee; 6];
/// No one has this address. The pod only needs something to find `HOST_MAC` by.
const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 1, 1);
const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

#[derive(Debug, thiserror::Error)]
pub enum VethError {
    #[error("container {} already has interface {}; delete that attachment first", .0.container, .0.interface)]
    Exists(Attachment),
    #[error(
        "the sandbox has a default route already; marline must be its first network, and give it \
         one interface"
    )]
    HasNetwork,
    #[error("the sandbox's network namespace is the host's own")]
    HostNamespace,
    #[error("cannot enter the sandbox's network namespace: {0}")]
    Namespace(#[from] std::io::Error),
    #[error("{0}")]
    Broken(String),
    #[error(transparent)]
    Kernel(#[from] Error),
}

pub fn gateway(address: IpAddr) -> IpAddr {
    if address.is_ipv4() {
        GATEWAY_V4.into()
    } else {
        GATEWAY_V6.into()
    }
}

pub fn everything(address: IpAddr) -> IpNet {
    IpNet::new(address, 0).map_or(address.into(), |net| net.trunc())
}

pub struct Veth {
    host: Routing,
    pod: Routing,
    pub outer: Link,
    pub inner: Link,
}

impl Veth {
    pub fn exists(link: &str) -> Result<bool, Error> {
        Ok(Routing::open()?.link_if_present(link)?.is_some())
    }

    /// The pod's end stays down, so nothing passes before `configure`.
    pub fn create(attachment: &Attachment, namespace: &NetNamespace) -> Result<Veth, VethError> {
        if namespace.is_same_as(&NetNamespace::current()?)? {
            return Err(VethError::HostNamespace);
        }
        let (mut host, mut pod, name) = (
            Routing::open()?,
            namespace.run(Routing::open)??,
            attachment.link(),
        );
        let is_default = |route: &Route| {
            route.table == MAIN_TABLE
                && route.destination.prefix_len() == 0
                && route.link().is_some()
        };
        if pod.routes()?.iter().any(is_default)
            && pod.link_if_present(&attachment.interface)?.is_none()
        {
            return Err(VethError::HasNetwork);
        }
        let outer = match host.add_veth(&name, Some(HOST_MAC), &attachment.interface, namespace) {
            Err(error) if error.errno == Errno::EXIST => {
                return Err(VethError::Exists(attachment.clone()));
            }
            other => other?,
        };
        // A pod must not be able to advertise itself as the node's router.
        let _ = sysctl::ensure(&format!("net/ipv6/conf/{name}/accept_ra"), "0");
        let inner = host
            .bring_up(&outer)
            .and_then(|()| pod.link(&attachment.interface))
            .inspect_err(|_| drop(host.delete_link(&name)))?;
        Ok(Veth {
            host,
            pod,
            outer,
            inner,
        })
    }

    pub fn configure(&mut self, addresses: &[IpAddr], mtu: u32) -> Result<(), Error> {
        let has_v6 = addresses.iter().any(IpAddr::is_ipv6);
        let _ = sysctl::ensure(
            &format!("net/ipv6/conf/{}/disable_ipv6", self.outer.name),
            if has_v6 { "0" } else { "1" },
        );
        self.host.set_mtu(&self.outer, mtu)?;
        self.pod.set_mtu(&self.inner, mtu)?;
        if has_v6 {
            self.host
                .add_address(self.outer.index, IpNet::new_assert(GATEWAY_V6.into(), 64))?;
        }
        let loopback = self.pod.link("lo")?;
        self.pod.bring_up(&loopback)?;
        self.pod.bring_up(&self.inner)?;
        self.host.notice_carrier(&self.outer.name)?;
        let link = self.inner.index;
        for address in addresses {
            let gateway = gateway(*address);
            self.pod.add_address(link, (*address).into())?;
            self.pod.set_neighbour(
                link,
                &Neighbour::Ip {
                    address: gateway,
                    mac: HOST_MAC,
                },
            )?;
            self.pod.set_route(&Route::new(
                everything(*address),
                NextHop::Gateway {
                    link,
                    gateway,
                    on_link: address.is_ipv4(),
                },
                ROUTE_OWNER,
            ))?;
        }
        Ok(())
    }

    /// Whether both ends are as `configure` left them, and the node routes to the pod. A later
    /// plugin may have taken a default route away, so only those among `routes` are required.
    pub fn check(
        attachment: &Attachment,
        namespace: &NetNamespace,
        addresses: &[IpAddr],
        routes: &[IpNet],
    ) -> Result<(), VethError> {
        let (mut host, mut pod) = (Routing::open()?, namespace.run(Routing::open)??);
        let (outer, inner) = (
            host.link(&attachment.link())?,
            pod.link(&attachment.interface)?,
        );
        let (own, inward, outward) = (pod.addresses()?, host.routes()?, pod.routes()?);
        for address in addresses {
            let leads = |routes: &[Route], destination: IpNet, link: &Link| {
                routes.iter().any(|route| {
                    route.destination == destination && route.link() == Some(link.index)
                })
            };
            let checks = [
                (
                    own.iter()
                        .any(|own| own.link == inner.index && own.net.addr() == *address),
                    "the pod has lost",
                ),
                (
                    leads(&inward, (*address).into(), &outer),
                    "the node has no route to",
                ),
                (
                    !routes.contains(&everything(*address))
                        || leads(&outward, everything(*address), &inner),
                    "the pod has no default route for",
                ),
            ];
            if let Some((_, what)) = checks.iter().find(|(holds, _)| !holds) {
                return Err(VethError::Broken(format!("{what} {address}")));
            }
        }
        Ok(())
    }

    /// Succeeds if there is no such link. Routes and the pod's end go with it.
    pub fn remove(link: &str) -> Result<(), Error> {
        Routing::open()?.delete_link(link)
    }
}
