//! A pod's link to its node. The process that attaches the pod does this part, since the agent
//! may be in a container from which the pod's namespace cannot be seen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use marline_model::net::ROUTE_OWNER;
use marline_model::pods::leases::Attachment;
use marline_netlink::namespace::NetNamespace;
use marline_netlink::route::{Link, MAIN_TABLE, Neighbour, NextHop, Route, Routing};
use marline_netlink::{Errno, Error, sysctl};

/// The MAC of every host end. It is set when the link is made, so that udev does not replace it.
const HOST_MAC: [u8; 6] = [0xee; 6];
/// No interface has this address. A permanent neighbour entry in the pod maps it to `HOST_MAC`.
const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 1, 1);
const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

#[derive(Debug, thiserror::Error)]
pub enum VethError {
    #[error(
        "container {} already has interface {}; delete that attachment first",
        .0.container, .0.interface
    )]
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

/// The pod's gateway in the address's family.
pub fn gateway(address: IpAddr) -> IpAddr {
    if address.is_ipv4() {
        GATEWAY_V4.into()
    } else {
        GATEWAY_V6.into()
    }
}

/// The destination of the default route in the address's family.
pub fn default_route(address: IpAddr) -> IpNet {
    IpNet::new(address, 0).map_or(address.into(), |net| net.trunc())
}

fn has_route(routes: &[Route], destination: IpNet, link: &Link) -> bool {
    routes
        .iter()
        .any(|route| route.destination == destination && route.link() == Some(link.index))
}

pub struct Veth {
    host: Routing,
    pod: Routing,
    pub host_end: Link,
    pub pod_end: Link,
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
        let mut host = Routing::open()?;
        let mut pod = namespace.run(Routing::open)??;
        let name = attachment.link();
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
        let host_end = match host.add_veth(&name, Some(HOST_MAC), &attachment.interface, namespace)
        {
            Err(error) if error.errno == Errno::EXIST => {
                return Err(VethError::Exists(attachment.clone()));
            }
            other => other?,
        };
        // A pod must not be able to advertise itself as the node's router.
        let _ = sysctl::ensure(&format!("net/ipv6/conf/{name}/accept_ra"), "0");
        let pod_end = host
            .bring_up(&host_end)
            .and_then(|()| pod.link(&attachment.interface))
            .inspect_err(|_| drop(host.delete_link(&name)))?;
        Ok(Veth {
            host,
            pod,
            host_end,
            pod_end,
        })
    }

    pub fn configure(&mut self, addresses: &[IpAddr], mtu: u32) -> Result<(), Error> {
        let has_v6 = addresses.iter().any(IpAddr::is_ipv6);
        let _ = sysctl::ensure(
            &format!("net/ipv6/conf/{}/disable_ipv6", self.host_end.name),
            if has_v6 { "0" } else { "1" },
        );
        self.host.set_mtu(&self.host_end, mtu)?;
        self.pod.set_mtu(&self.pod_end, mtu)?;
        if has_v6 {
            self.host.add_address(
                self.host_end.index,
                IpNet::new_assert(GATEWAY_V6.into(), 64),
            )?;
        }
        let loopback = self.pod.link("lo")?;
        self.pod.bring_up(&loopback)?;
        self.pod.bring_up(&self.pod_end)?;
        self.host.notice_carrier(&self.host_end.name)?;
        let link = self.pod_end.index;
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
                default_route(*address),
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
        let mut host = Routing::open()?;
        let mut pod = namespace.run(Routing::open)??;
        let host_end = host.link(&attachment.link())?;
        let pod_end = pod.link(&attachment.interface)?;
        let pod_addresses = pod.addresses()?;
        let host_routes = host.routes()?;
        let pod_routes = pod.routes()?;
        for &address in addresses {
            let broken = |what| Err(VethError::Broken(format!("{what} {address}")));
            let mut assigned = pod_addresses.iter().filter(|own| own.link == pod_end.index);
            if !assigned.any(|own| own.net.addr() == address) {
                return broken("the pod has lost");
            }
            if !has_route(&host_routes, address.into(), &host_end) {
                return broken("the node has no route to");
            }
            let default = default_route(address);
            if routes.contains(&default) && !has_route(&pod_routes, default, &pod_end) {
                return broken("the pod has no default route for");
            }
        }
        Ok(())
    }

    /// Succeeds if there is no such link. Routes and the pod's end go with it.
    pub fn remove(link: &str) -> Result<(), Error> {
        Routing::open()?.delete_link(link)
    }
}
