//! A large cluster. Work that grew as a product of its lists would take hours here.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use marline_model::finding::Code;
use marline_model::objects::Endpoint;
use marline_model::policy::Policy;

use super::setup::{Setup, ip};
use crate::diagnosis::overview;

#[test]
fn ten_thousand_services_on_many_nodes_are_checked_one_by_one() {
    let mut setup = Setup::healthy();
    for number in 3..=250 {
        setup.add_node(number);
    }
    setup.inspections.retain(|node, _| node == "n1");
    setup.add_policy(Policy {
        ingress: Some(Vec::new()),
        ..Policy::default()
    });
    for number in 0..10_000 {
        let (name, node, place) = (format!("s{number}"), 1 + number % 250, 10 + number / 250);
        let (address, node) = (format!("192.168.{node}.{place}"), format!("n{node}"));
        match node.as_str() {
            "n1" => setup.start_pod(&name, &node, &address),
            _ => setup.add_pod(&name, &node, &address),
        }
        let cluster_ip = Ipv4Addr::from_bits(Ipv4Addr::new(10, 100, 0, 0).to_bits() + number);
        setup.add_service(&name, &cluster_ip.to_string(), None);
        setup.service(&name).endpoints = vec![Endpoint::ready(ip(&address))];
        setup.service(&name).spec.ports[0].port = 1 + (number / 2) as u16;
        setup.exposure(&name).external_ips = vec![ip("198.51.100.10")];
    }
    let snapshot = setup.build();

    let started = Instant::now();
    let services = overview(&snapshot, |_| {}).services;
    let elapsed = started.elapsed();
    let count = |code| {
        let findings = services.iter().flat_map(|(_, findings)| findings);
        findings.filter(|it| it.code == code).count()
    };
    assert_eq!(count(Code::Isolated), 10_001);
    assert_eq!(count(Code::PortInUse), 5_000);
    assert!(elapsed < Duration::from_secs(60), "{elapsed:?}");
}
