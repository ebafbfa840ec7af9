//! Short ways to write the inputs of a node named `here`.

use std::fmt::Debug;
use std::str::FromStr;

use crate::config::{Config, DnsConfig, PodsConfig, ServicesConfig};
use crate::ipam::pool::{Block, Loan, Pool};
use crate::net::{IpFamily, Protocol};
use crate::node::host::HostNetwork;
use crate::objects::labels::Labels;
use crate::objects::{
    Endpoint, Name, NamedPort, Namespace, Node, Pod, Service, ServicePort, Slice,
};
use crate::plan::{Input, NodePlanner, PlanDelta};
use crate::pods::leases::{Attachment, Lease};
use crate::policy::{Peer, PodSet, Policy, Ports, Rule, Scope};

pub const HERE: &str = "here";
pub const TWO_NICS: [&str; 3] = [
    "eth0 203.0.113.1/24",
    "eth1 10.0.0.1/24",
    "eth0 0.0.0.0/0 via 203.0.113.254",
];

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

/// From words with spaces between.
pub fn list<T: FromStr<Err: Debug>>(text: &str) -> Vec<T> {
    text.split_whitespace().map(parse).collect()
}

/// From `namespace/name`, or a name alone.
pub fn name(text: &str) -> Name {
    Name::global(text)
}

/// From `key=value` words.
pub fn labels(text: &str) -> Labels {
    let pairs = text.split_whitespace().filter_map(|it| it.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// Every feature is on, and cluster traffic uses `eth1`.
pub fn config(edit: impl FnOnce(&mut PodsConfig)) -> Config {
    let mut pods = PodsConfig {
        cluster_network: Some(parse("eth1")),
        service_ranges: list("10.96.0.0/16"),
        policy: true,
        dns: Some(DnsConfig::default()),
        ..PodsConfig::default()
    };
    edit(&mut pods);
    Config {
        node_name: HERE.into(),
        services: Some(ServicesConfig::default()),
        pods: Some(pods),
        ..Config::default()
    }
}

/// A planner that has planned for `TWO_NICS`, its own Node, and the pool 10.244.0.0/16.
pub fn started(config: Config) -> NodePlanner {
    let mut planner = NodePlanner::new(config);
    let own = node(HERE, "10.0.0.1/24", |_| {});
    replan(
        &mut planner,
        [host(&TWO_NICS), own, pool("p", "10.244.0.0/16", |_| {})],
    );
    planner
}

pub fn replan(planner: &mut NodePlanner, inputs: impl IntoIterator<Item = Input>) -> PlanDelta {
    for input in inputs {
        planner.record(input);
    }
    planner.plan()
}

pub fn host(lines: &[&str]) -> Input {
    Input::Host(HostNetwork::sketch(lines))
}

pub fn node(text: &str, published: &str, edit: impl FnOnce(&mut Node)) -> Input {
    let mut node = Node {
        uid: text.into(),
        published: list(published),
        ..Node::default()
    };
    edit(&mut node);
    Input::Node(name(text), Some(node))
}

pub fn pool(text: &str, range: &str, edit: impl FnOnce(&mut Pool)) -> Input {
    let mut pool = Pool::new(text, parse(range));
    edit(&mut pool);
    Input::AddressPool(name(text), Some(pool))
}

pub fn block(range: &str, node: &str, loan: Option<Loan>) -> Input {
    let block = Block {
        cidr: parse(range),
        pool: "p".into(),
        node: node.into(),
        node_uid: node.into(),
        loan,
        ..Block::default()
    };
    Input::AddressBlock(name(range), Some(block))
}

pub fn namespace(text: &str, with: &str) -> Input {
    let namespace = Namespace {
        labels: labels(with),
        ..Namespace::default()
    };
    Input::Namespace(name(text), Some(namespace))
}

/// It names its port 8080 `http`.
pub fn pod(with: &str, addresses: &str) -> Pod {
    Pod {
        labels: labels(with),
        addresses: list(addresses),
        named_ports: vec![http(8080)],
        ..Pod::default()
    }
}

pub fn http(port: u16) -> NamedPort {
    NamedPort {
        name: "http".into(),
        protocol: Protocol::Tcp,
        port,
    }
}

pub fn lease(pod: &str, addresses: &str) -> Lease {
    Lease {
        attachment: Attachment {
            container: pod.into(),
            interface: "eth0".into(),
        },
        addresses: list(addresses),
        pod: Some(name(pod)),
        ..Lease::default()
    }
}

pub fn end_of(pod: &str) -> Input {
    Input::LeaseEnded(lease(pod, "").attachment.link())
}

pub fn service(text: &str, cluster_ip: &str, edit: impl FnOnce(&mut Service)) -> Input {
    let port = ServicePort {
        name: "http".into(),
        port: 80,
        ..ServicePort::default()
    };
    let mut service = Service {
        cluster_ips: list(cluster_ip).into(),
        ports: [port].into(),
        ..Service::default()
    };
    edit(&mut service);
    Input::Service(name(text), Some(service))
}

pub fn slice(text: &str, service: &str, addresses: &str, node: &str) -> Input {
    let endpoint = |address| Endpoint {
        node: Some(node.into()),
        ..Endpoint::ready(address)
    };
    let slice = Slice {
        service: name(service),
        family: IpFamily::V4,
        ports: [http(8080)].into(),
        endpoints: list(addresses).into_iter().map(endpoint).collect(),
    };
    Input::EndpointSlice(name(text), Some(slice))
}

/// The pods with these labels, in the namespaces with those.
pub fn peer_pods(pods: &str, namespaces: &str) -> Peer {
    Peer::Pods(PodSet {
        scope: Scope::Selected(labels(namespaces).into()),
        pods: labels(pods).into(),
    })
}

pub fn rule(peer: Peer, ports: Option<Ports>) -> Option<Vec<Rule>> {
    Some(vec![Rule {
        peers: Some(vec![peer]),
        ports: ports.map(|ports| vec![ports]),
    }])
}

pub fn policy(text: &str, edit: impl FnOnce(&mut Policy)) -> Input {
    let mut policy = Policy::default();
    edit(&mut policy);
    Input::NetworkPolicy(name(text), Some(policy))
}
