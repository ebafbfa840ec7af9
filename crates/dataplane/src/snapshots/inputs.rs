//! Short ways to write the planner's inputs. The node that is planned for is always `node-1`.

use std::fmt::Debug;
use std::str::FromStr;

use ipnet::IpNet;
use marline_model::config::{Config, PodsConfig};
use marline_model::ipam::pool::{Block, Pool, block_name};
use marline_model::node::host::{HostAddress, HostNetwork, HostRoute};
use marline_model::objects::{Name, Node};
use marline_model::plan::Input;
use marline_model::pods::leases::{Attachment, Lease};

pub const NODE: &str = "node-1";

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

/// Parses a list that is separated by spaces.
pub fn list<T: FromStr<Err: Debug>>(text: &str) -> Vec<T> {
    text.split_whitespace().map(parse).collect()
}

pub fn name(name: &str) -> Name {
    Name::new("shop", name)
}

/// For an agent that runs the pod network, and leaves Services to another proxy.
pub fn pod_network(pods: PodsConfig) -> Config {
    Config {
        node_name: NODE.to_owned(),
        pods: Some(pods),
        ..Config::default()
    }
}

/// Takes each link with its addresses. The last link has the default route.
pub fn host(links: &[(&str, &str)]) -> Input {
    let mut host = HostNetwork::default();
    for (link, addresses) in links {
        for net in list(addresses) {
            host.addresses.push(HostAddress {
                net,
                link: link.to_string(),
                mtu: 1500,
                ..HostAddress::default()
            });
        }
    }
    host.routes.push(HostRoute {
        destination: parse("0.0.0.0/0"),
        link: links.last().unwrap().0.to_owned(),
        ..HostRoute::default()
    });
    Input::Host(host)
}

/// A Node whose agent has published these addresses.
pub fn node(name: &str, addresses: &str) -> Input {
    let published: Vec<IpNet> = list(addresses);
    let node = Node {
        uid: name.to_owned(),
        internal_ips: published.iter().map(IpNet::addr).collect(),
        published,
        ..Node::default()
    };
    Input::Node(Name::global(name), Some(node))
}

pub fn service_cidr(ranges: &str) -> Input {
    Input::ServiceCidr(Name::global("kubernetes"), Some(list(ranges)))
}

pub fn pool(name: &str, cidr: &str, nat_outgoing: bool) -> Input {
    let pool = Pool {
        nat_outgoing,
        ..Pool::new(name, parse(cidr))
    };
    Input::AddressPool(Name::global(name), Some(pool))
}

pub fn block(pool: &str, cidr: &str, node: &str) -> Input {
    let block = Block {
        cidr: parse(cidr),
        pool: pool.to_owned(),
        node: node.to_owned(),
        node_uid: node.to_owned(),
        ..Block::default()
    };
    Input::AddressBlock(Name::global(&block_name(block.cidr)), Some(block))
}

/// The lease of a pod whose UID is its name.
pub fn lease(pod: &str, addresses: &str) -> Lease {
    Lease {
        attachment: Attachment {
            container: pod.to_owned(),
            interface: "eth0".to_owned(),
        },
        addresses: list(addresses),
        pod: Some(name(pod)),
        pod_uid: Some(pod.to_owned()),
        ..Lease::default()
    }
}

/// The node with one link, in a cluster that has only IPv4.
pub fn ipv4_cluster() -> Vec<Input> {
    vec![
        host(&[("eth0", "192.168.1.1/24")]),
        node(NODE, "192.168.1.1/24"),
        service_cidr("10.96.0.0/16"),
        pool("v4", "10.244.0.0/16", true),
    ]
}

pub fn dual_stack_cluster() -> Vec<Input> {
    vec![
        host(&[("eth0", "192.168.1.1/24 2001:db8:1::1/64")]),
        node(NODE, "192.168.1.1/24 2001:db8:1::1/64"),
        service_cidr("10.96.0.0/16 fd00:96::/112"),
        pool("v4", "10.244.0.0/16", true),
        pool("v6", "fd00:244::/104", true),
    ]
}
