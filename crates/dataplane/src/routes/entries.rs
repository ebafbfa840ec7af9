//! The routes, rules and neighbours that the node, a peer or a pod calls for.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use marline_model::net::{ROUTE_OWNER, TUNNEL_LINK, stable_hash};
use marline_model::routing::Path;
use marline_netlink::route::{LOCAL_TABLE, Neighbour, NextHop, Route, SourceRule};

use marline_model::node::Network;
use marline_model::routing::Peer;

/// Holds the way from pods to the addresses of tunnelled nodes. Those cannot be in the main table,
/// where the tunnel's own packets would find them.
const PEER_TABLE: u32 = ROUTE_OWNER as u32;
const RULE_PRIORITY: u32 = 10_900;
/// A metric that leaves the same range's route to the bridge of the CNI that marline replaces.
const LAST_RESORT: u32 = 10_900;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    Neighbour(Neighbour),
    Route(Route),
    Rule(SourceRule),
}

/// Link indexes by name.
pub type Links = HashMap<String, u32>;

impl Entry {
    /// Equal for two entries when writing one replaces the other.
    pub fn place(&self) -> Entry {
        match *self {
            Entry::Route(route) => Entry::Route(Route {
                next: NextHop::Blackhole,
                source: None,
                ..route
            }),
            Entry::Neighbour(Neighbour::Ip { address, .. }) => Entry::Neighbour(Neighbour::Ip {
                address,
                mac: [0; 6],
            }),
            Entry::Neighbour(Neighbour::Fdb { mac, .. }) => Entry::Neighbour(Neighbour::Fdb {
                mac,
                remote: Ipv6Addr::UNSPECIFIED.into(),
            }),
            rule => rule,
        }
    }
}

/// Follows from the node's name, so it needs no publishing and never changes.
pub fn tunnel_mac(node: &str) -> [u8; 6] {
    let [_, _, _, b, c, d, e, f] = stable_hash(&[node]).to_be_bytes();
    [0x6e, b, c, d, e, f]
}

fn route(network: &Network, destination: IpNet, next: NextHop) -> Route {
    let source = network
        .address_like(destination.addr())
        .map(|own| own.address());
    Route {
        source,
        ..Route::new(destination, next, ROUTE_OWNER)
    }
}

pub fn of_node(network: &Network, links: &Links) -> Vec<Entry> {
    // A free address of our own must not follow the default route out.
    let blocks = network
        .own_blocks
        .iter()
        .filter(|block| block.prefix_len() < block.max_prefix_len());
    let mut routes: Vec<_> = blocks
        .map(|block| Route {
            metric: LAST_RESORT,
            ..Route::new(*block, NextHop::Blackhole, ROUTE_OWNER)
        })
        .collect();
    // The host looks a route up before it translates, and may have no default route.
    for range in &network.service_ranges {
        let link = network
            .address_like(range.addr())
            .and_then(|own| links.get(&own.link));
        routes.extend(link.map(|link| route(network, *range, NextHop::Link(*link))));
    }
    if let Some((address, link)) = network.dns.zip(links.get("lo")) {
        routes.push(Route {
            table: LOCAL_TABLE,
            ..route(network, address.into(), NextHop::Local(*link))
        });
    }
    let holds_node = |range: &IpNet| {
        network
            .addresses
            .iter()
            .any(|own| range.contains(&own.address()))
    };
    let pools = network
        .pools
        .iter()
        .map(|(range, _)| *range)
        .filter(|range| links.contains_key(TUNNEL_LINK) && !holds_node(range));
    let rules = pools.map(|source| {
        Entry::Rule(SourceRule {
            priority: RULE_PRIORITY,
            source,
            table: PEER_TABLE,
            protocol: ROUTE_OWNER,
        })
    });
    routes.into_iter().map(Entry::Route).chain(rules).collect()
}

pub fn of_pod(link: u32, addresses: &[IpAddr]) -> Vec<Entry> {
    // With no source of its own, the route outlives a change of the node's address.
    addresses
        .iter()
        .map(|address| {
            Entry::Route(Route::new(
                (*address).into(),
                NextHop::Link(link),
                ROUTE_OWNER,
            ))
        })
        .collect()
}

pub fn of_peer(network: &Network, links: &Links, name: &str, peer: &Peer) -> Vec<Entry> {
    let mac = tunnel_mac(name);
    let tunnel = links.get(TUNNEL_LINK).copied().zip(peer.tunnel_end());
    let mut entries: Vec<_> = tunnel
        .iter()
        .map(|(_, remote)| {
            Entry::Neighbour(Neighbour::Fdb {
                mac,
                remote: *remote,
            })
        })
        .collect();
    let [a, b, c, d, e, f] = mac;
    let link_local = IpAddr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e, f]);
    let nodes = peer
        .addresses
        .iter()
        .filter(|(_, path)| matches!(path, Path::Tunnel { .. }))
        .map(|(address, path)| (IpNet::from(*address), path, true));
    for (destination, path, is_node) in peer
        .blocks
        .iter()
        .map(|(block, path)| (*block, path, false))
        .chain(nodes)
    {
        let next = match (path, tunnel) {
            (Path::Direct { gateway }, _) => network
                .address_like(*gateway)
                .and_then(|own| links.get(&own.link))
                .map(|link| NextHop::Gateway {
                    link: *link,
                    gateway: *gateway,
                    on_link: false,
                }),
            (Path::Tunnel { .. }, Some((link, remote))) => {
                let gateway = if remote.is_ipv4() && destination.addr().is_ipv4() {
                    remote
                } else {
                    link_local
                };
                let neighbour = Entry::Neighbour(Neighbour::Ip {
                    address: gateway,
                    mac,
                });
                if !entries.contains(&neighbour) {
                    entries.push(neighbour);
                }
                Some(NextHop::Gateway {
                    link,
                    gateway,
                    on_link: gateway.is_ipv4(),
                })
            }
            _ => None,
        };
        let table = |route: Route| {
            if is_node {
                Route {
                    table: PEER_TABLE,
                    ..route
                }
            } else {
                route
            }
        };
        entries.extend(next.map(|next| Entry::Route(table(route(network, destination, next)))));
    }
    entries
}
