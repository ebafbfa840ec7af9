use marline_model::config::{Config, ServicesConfig};
use marline_model::net::{IpFamily, Protocol};
use marline_model::objects::{Endpoint, Exposure, NamedPort, Service, ServicePort, Slice};
use marline_model::plan::Input;

use super::harness::{TestNode, assert_snapshot};
use super::inputs::{NODE, dual_stack_cluster, ipv4_cluster, list, name, parse};

fn proxy(cluster: Vec<Input>, services: Vec<Vec<Input>>) -> TestNode {
    let config = Config {
        node_name: NODE.to_owned(),
        services: Some(ServicesConfig::default()),
        ..Config::default()
    };
    TestNode::new(config, [cluster, services.concat()].concat())
}

fn service(cluster_ips: &str, protocol: Protocol, node_port: Option<u16>) -> Service {
    let port = ServicePort {
        protocol,
        port: 80,
        node_port,
        ..ServicePort::default()
    };
    Service {
        cluster_ips: list(cluster_ips).into(),
        ports: [port].into(),
        ..Service::default()
    }
}

/// The Service, and an EndpointSlice for each family. `local` endpoints are on this node.
fn with_endpoints(id: &str, service: Service, local: &str, remote: &str) -> Vec<Input> {
    let mut endpoints = Vec::new();
    for (addresses, node) in [(local, NODE), (remote, "node-2")] {
        for address in list(addresses) {
            endpoints.push(Endpoint {
                node: Some(node.into()),
                ..Endpoint::ready(address)
            });
        }
    }
    let port = NamedPort {
        name: "".into(),
        protocol: service.ports[0].protocol,
        port: 8080,
    };
    let mut inputs = vec![Input::Service(name(id), Some(service))];
    for family in IpFamily::BOTH {
        let of_family = endpoints.iter().filter(|it| family.holds(it.address));
        let slice = Slice {
            service: name(id),
            family,
            ports: [port.clone()].into(),
            endpoints: of_family.cloned().collect(),
        };
        inputs.push(Input::EndpointSlice(
            name(&format!("{id}-{family}")),
            Some(slice),
        ));
    }
    inputs
}

/// A ClusterIP Service whose endpoints are all on another node.
fn with_many_endpoints(count: u8) -> Vec<Input> {
    let addresses: String = (1..=count).map(|it| format!("10.244.2.{it} ")).collect();
    with_endpoints(
        "big",
        service("10.96.0.70", Protocol::Tcp, None),
        "",
        &addresses,
    )
}

fn load_balancer() -> Vec<Input> {
    let exposure = Exposure {
        load_balancer_ips: vec![parse("203.0.113.10")],
        source_ranges: Some(list("198.51.100.0/24 192.0.2.7/32")),
        ..Exposure::default()
    };
    let service = Service {
        exposure: Some(Box::new(exposure)),
        ..service("10.96.0.31", Protocol::Tcp, Some(30443))
    };
    with_endpoints("balanced", service, "", "10.244.2.6")
}

fn local_policy(id: &str, cluster_ip: &str, node_port: u16, local: &str) -> Vec<Input> {
    let service = Service {
        external_local: true,
        ..service(cluster_ip, Protocol::Tcp, Some(node_port))
    };
    with_endpoints(id, service, local, "10.244.2.5")
}

fn affinity() -> Vec<Input> {
    let service = Service {
        affinity_seconds: Some(10_800),
        ..service("10.96.0.50", Protocol::Tcp, None)
    };
    with_endpoints("sticky", service, "10.244.1.5", "10.244.2.5")
}

#[test]
fn a_cluster_ip_picks_an_endpoint_or_refuses_without_one() {
    let web = service("10.96.0.20", Protocol::Tcp, None);
    let empty = service("10.96.0.21", Protocol::Udp, None);
    let services = vec![
        with_endpoints("web", web, "10.244.1.5", "10.244.2.5 10.244.2.6"),
        with_endpoints("empty", empty, "", ""),
    ];
    assert_snapshot("cluster-ip.nft", &proxy(ipv4_cluster(), services).ruleset());
}

#[test]
fn external_frontends_masquerade_and_only_the_load_balancer_checks_sources() {
    let node_port = service("10.96.0.30", Protocol::Udp, Some(30080));
    let services = vec![
        with_endpoints("node-port", node_port, "", "10.244.2.5"),
        load_balancer(),
    ];
    assert_snapshot(
        "node-port-and-load-balancer.nft",
        &proxy(ipv4_cluster(), services).ruleset(),
    );
}

#[test]
fn the_local_policy_gives_external_clients_local_endpoints_or_drops() {
    let services = vec![
        local_policy("here", "10.96.0.40", 30040, "10.244.1.5 10.244.1.6"),
        local_policy("elsewhere", "10.96.0.41", 30041, ""),
    ];
    assert_snapshot(
        "external-traffic-policy-local.nft",
        &proxy(ipv4_cluster(), services).ruleset(),
    );
}

#[test]
fn affinity_is_looked_up_before_dnat_and_recorded_after_it() {
    assert_snapshot(
        "affinity.nft",
        &proxy(ipv4_cluster(), vec![affinity()]).ruleset(),
    );
}

#[test]
fn each_family_has_its_own_table() {
    let web = service("10.96.0.60 fd00:96::60", Protocol::Tcp, Some(30060));
    let web = with_endpoints("web", web, "10.244.1.5 fd00:244::1:5", "fd00:244::2:5");
    assert_snapshot(
        "dual-stack-services.nft",
        &proxy(dual_stack_cluster(), vec![web]).ruleset(),
    );
}

#[test]
fn deleted_services_leave_no_rule_chain_or_element() {
    let services = vec![
        load_balancer(),
        local_policy("here", "10.96.0.40", 30040, "10.244.1.5 10.244.1.6"),
        affinity(),
        with_many_endpoints(40),
    ];
    let mut node = proxy(ipv4_cluster(), services);
    assert!(node.ruleset().contains("chain pick-40 "));

    let names = ["balanced", "here", "sticky", "big"];
    node.apply(names.map(|id| Input::Service(name(id), None)).into());
    assert_eq!(node.ruleset(), proxy(ipv4_cluster(), Vec::new()).ruleset());
}

#[test]
fn one_more_endpoint_costs_the_same_in_a_large_service_as_in_a_small_one() {
    let batch_size = |count| {
        let mut node = proxy(ipv4_cluster(), vec![with_many_endpoints(count)]);
        node.apply(with_many_endpoints(count + 1))
    };
    // Both counts have as many digits, and so the chains' names have one length.
    assert!(batch_size(20) > 0);
    assert_eq!(batch_size(20), batch_size(90));
}

#[test]
fn a_load_balancer_costs_its_ports_plus_its_source_ranges() {
    let batch_size = |ports: u16, ranges: u8| {
        let ranges: String = (0..ranges).map(|it| format!("100.{it}.0.0/24 ")).collect();
        let exposure = Exposure {
            load_balancer_ips: list("203.0.113.10 203.0.113.11"),
            source_ranges: Some(list(&ranges)),
            ..Exposure::default()
        };
        let port = |port| ServicePort {
            port,
            ..ServicePort::default()
        };
        let service = Service {
            ports: (1..=ports).map(port).collect(),
            exposure: Some(Box::new(exposure)),
            ..service("10.96.0.31", Protocol::Tcp, None)
        };
        let mut node = proxy(ipv4_cluster(), Vec::new());
        let made = node.apply(vec![Input::Service(name("wide"), Some(service))]);
        made + node.apply(vec![Input::Service(name("wide"), None)])
    };
    assert_eq!(
        batch_size(50, 200) - batch_size(50, 1),
        batch_size(1, 200) - batch_size(1, 1)
    );
}
