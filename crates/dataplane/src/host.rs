//! Reads the host's addresses and routes.

use std::collections::HashMap;

use marline_model::net::{IpFamily, POD_LINK_PREFIX, ROUTE_OWNER, TUNNEL_LINK};
use marline_model::node::host::SeenRoute;
use marline_model::node::host::{HostAddress, HostNetwork, HostRoute};
use marline_netlink::route::{MAIN_TABLE, NextHop, Routing};
use marline_netlink::{Error, sysctl};

/// Leaves out what marline itself added.
pub fn read_host() -> Result<HostNetwork, Error> {
    let mut routing = Routing::open()?;
    let foreign = routing
        .links()?
        .into_iter()
        .filter(|link| !link.name.starts_with(POD_LINK_PREFIX) && link.name != TUNNEL_LINK);
    let links: HashMap<_, _> = foreign.map(|link| (link.index, link)).collect();
    let mut addresses = routing.addresses()?;
    addresses.sort_by_key(|address| address.link);
    let addresses = addresses.into_iter().filter_map(|address| {
        let link = links.get(&address.link)?;
        Some(HostAddress {
            net: address.net,
            link: link.name.clone(),
            mtu: link.mtu,
            down: !link.up,
            on_loopback: link.loopback,
            on_dummy: link.kind.as_deref() == Some("dummy"),
            scoped: !address.global,
            secondary: address.secondary,
            deprecated: address.deprecated,
        })
    });
    let routes = routing
        .routes()?
        .into_iter()
        .filter(|route| route.table == MAIN_TABLE && route.protocol != ROUTE_OWNER)
        .filter_map(|route| {
            let gateway = if let NextHop::Gateway { gateway, .. } = route.next {
                Some(gateway)
            } else {
                None
            };
            Some(HostRoute {
                destination: route.destination,
                link: links.get(&route.link()?)?.name.clone(),
                gateway,
                source: route.source,
                metric: route.metric,
            })
        });
    Ok(HostNetwork {
        addresses: addresses.collect(),
        routes: routes.collect(),
    })
}

/// Every route of the main table. Pods' routes are among them.
pub fn read_routes() -> Result<Vec<SeenRoute>, Error> {
    let mut routing = Routing::open()?;
    let links: HashMap<_, _> = routing
        .links()?
        .into_iter()
        .map(|link| (link.index, link))
        .collect();
    let mut routes = routing.routes()?;
    routes.retain(|route| route.table == MAIN_TABLE);
    routes.sort_by_key(|route| std::cmp::Reverse(route.metric));
    let seen = routes.into_iter().filter_map(|route| {
        let link = links.get(&route.link()?)?;
        Some(SeenRoute {
            destination: route.destination,
            link: link.name.clone(),
            mtu: link.mtu,
        })
    });
    Ok(seen.collect())
}

/// The families whose packets the host does not forward.
pub fn not_forwarded() -> Vec<IpFamily> {
    let settings = ["net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"];
    let all = IpFamily::BOTH.into_iter().zip(settings);
    all.filter(|(_, name)| sysctl::get(name).as_deref() == Some("0"))
        .map(|(family, _)| family)
        .collect()
}

/// The names of the links that lead to pods.
pub fn pod_links() -> Result<Vec<String>, Error> {
    Ok(Routing::open()?
        .links()?
        .into_iter()
        .map(|link| link.name)
        .filter(|name| name.starts_with(POD_LINK_PREFIX))
        .collect())
}
