//! A pod's link to its node. The process that attaches the pod does this part, since the agent
//! may be in a container from which the pod's namespace cannot be seen.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use marline_model::net::{POD_GATEWAY_V4, ROUTE_OWNER};
use marline_model::pods::leases::{Attachment, Lease};
use marline_netlink::namespace::NetNamespace;
use marline_netlink::route::{Link, MAIN_TABLE, Neighbour, NextHop, Route, Routing};
use marline_netlink::{Errno, Error, sysctl};

/// The MAC of every host end. It is set when the link is made, so that udev does not replace it.
const HOST_MAC: [u8; 6] = [0xee; 6];
/// Every host end has this address.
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
        POD_GATEWAY_V4.into()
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

/// Overrides those of a pod's settings that would cut it off. A new namespace inherits them from
/// the host. A setting that is missing or read-only is passed over, and what depends on it fails
/// later with a better message.
fn adjust_pod_sysctls(interface: &str, has_v6: bool) {
    // From 2 on, ARP may go unanswered, since the node is in no subnet of the pod's. The kernel
    // takes the higher of the two values.
    for link in ["all", interface] {
        let name = format!("net/ipv4/conf/{link}/arp_ignore");
        if sysctl::get(&name).is_some_and(|value| value != "0") {
            let _ = sysctl::ensure(&name, "1");
        }
    }
    // The node must hear of it when a later plugin changes the pod's MAC.
    let _ = sysctl::ensure(&format!("net/ipv4/conf/{interface}/arp_notify"), "1");
    if has_v6 {
        let _ = sysctl::ensure(&format!("net/ipv6/conf/{interface}/ndisc_notify"), "1");
        for link in ["lo", interface] {
            let _ = sysctl::ensure(&format!("net/ipv6/conf/{link}/disable_ipv6"), "0");
        }
    }
}

/// Whether the pod can learn its IPv4 gateway's MAC, or knows it already.
fn finds_gateway(pod: &mut Routing, pod_end: &Link, host_end: &Link) -> Result<bool, Error> {
    let proxy_arp = sysctl::get(&format!("net/ipv4/conf/{}/proxy_arp", host_end.name));
    let entry = Neighbour::Ip {
        address: POD_GATEWAY_V4.into(),
        mac: HOST_MAC,
    };
    Ok(proxy_arp.as_deref() == Some("1") || pod.neighbours(pod_end.index)?.contains(&entry))
}

pub struct Veth {
    namespace: NetNamespace,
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
    pub fn create(lease: &Lease, namespace: &NetNamespace) -> Result<Veth, VethError> {
        let (attachment, kept_namespace) = (&lease.attachment, namespace.try_clone()?);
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
        // The host may have IPv6 off by default, and the agent adds its routes before `configure`.
        let _ = sysctl::ensure(&format!("net/ipv6/conf/{name}/disable_ipv6"), "0");
        let pod_end = host
            .set_alias(&host_end, &lease.alias().unwrap_or_default())
            .and_then(|()| host.bring_up(&host_end))
            .and_then(|()| pod.link(&attachment.interface))
            .inspect_err(|_| drop(host.delete_link(&name)))?;
        Ok(Veth {
            namespace: kept_namespace,
            host,
            pod,
            host_end,
            pod_end,
        })
    }

    pub fn configure(&mut self, addresses: &[IpAddr], mtu: u32) -> Result<(), VethError> {
        let has_v6 = addresses.iter().any(IpAddr::is_ipv6);
        let _ = sysctl::ensure(
            &format!("net/ipv6/conf/{}/disable_ipv6", self.host_end.name),
            if has_v6 { "0" } else { "1" },
        );
        self.host.set_mtu(&self.host_end, mtu)?;
        self.pod.set_mtu(&self.pod_end, mtu)?;
        let interface = &self.pod_end.name;
        self.namespace
            .run(|| adjust_pod_sysctls(interface, has_v6))?;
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
            // The kernel drops this entry when the link's MAC changes. The pod then asks, and the
            // node answers: for IPv4 by proxy ARP, which the agent turns on.
            self.pod.set_neighbour(
                link,
                &Neighbour::Ip {
                    address: gateway,
                    mac: HOST_MAC,
                },
            )?;
            // Later plugins, such as `sbr`, add routes of their own through the gateway.
            if address.is_ipv4() {
                let to_gateway = Route::new(gateway.into(), NextHop::Link(link), ROUTE_OWNER);
                self.pod.set_route(&to_gateway)?;
            }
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
            if address.is_ipv4() && !finds_gateway(&mut pod, &pod_end, &host_end)? {
                return broken("the node does not answer ARP for the gateway of");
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
