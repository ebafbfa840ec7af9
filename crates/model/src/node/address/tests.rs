use std::net::IpAddr;

use super::*;
use crate::node::host::{HostAddress, HostNetwork};
use crate::text::join;

const DUAL_NIC: &[&str] = &[
    "lo 127.0.0.1/8 scoped",
    "docker0 172.17.0.1/16",
    "eth0 203.0.113.12/24",
    "eth1 10.68.48.12/22",
    "eth1 fd00::12/64",
    "eth2 253.255.0.35/24",
    "eth0 0.0.0.0/0 via 203.0.113.1",
];

fn chosen(layout: &[&str], selector: &str, internal: &str, api: &str) -> Result<String, String> {
    let parse = |text: &str| text.parse().into_iter().collect::<Vec<IpAddr>>();
    let evidence = Evidence {
        internal_ips: parse(internal),
        api_server: parse(api),
        reach: parse("10.68.48.1"),
    };
    let selector = (!selector.is_empty()).then(|| selector.parse().unwrap());
    let choice = choose(&HostNetwork::sketch(layout), selector.as_ref(), &evidence)
        .map_err(|error| error.to_string())?;
    Ok(join(choice.addresses().map(HostAddress::address), ","))
}

#[test]
fn every_form_of_selector_finds_its_address() {
    for (selector, expected) in [
        ("253.255.0.0/16", "253.255.0.35"),
        ("253.255.0.35", "253.255.0.35"),
        ("eth1", "10.68.48.12,fd00::12"),
        ("fd00::/64", "fd00::12,10.68.48.12"),
        ("cidr=192.168.0.0/16,253.0.0.0/8", "253.255.0.35"),
        ("interface=en.*,eth[2-9]", "253.255.0.35"),
        ("skip-interface=eth0,eth1", "253.255.0.35"),
        ("can-reach=gateway", "10.68.48.12,fd00::12"),
        ("kubernetes-internal-ip", "203.0.113.12"),
        ("first-found", "203.0.113.12"),
        ("docker0", "172.17.0.1"),
    ] {
        assert_eq!(
            chosen(DUAL_NIC, selector, "203.0.113.12", "").as_deref(),
            Ok(expected),
            "{selector}"
        );
    }
}

#[test]
fn no_match_is_an_error_that_lists_the_candidates() {
    let error = chosen(DUAL_NIC, "192.168.0.0/16", "", "").unwrap_err();
    assert!(
        error.contains("no address matches 192.168.0.0/16") && error.contains("253.255.0.35/24"),
        "{error}"
    );
}

#[test]
fn malformed_selectors_are_refused() {
    for text in [
        "",
        "10.0.0.0/33",
        "10.0.0",
        "cidr=eth0",
        "interface=(",
        "subnet=10.0.0.0/8",
        "can-reach=",
    ] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

#[test]
fn with_no_selector_the_evidence_counts_in_order() {
    for (internal, api, expected) in [
        ("253.255.0.35", "10.68.48.10", "253.255.0.35"),
        ("203.0.113.12", "10.68.48.10", "10.68.48.12,fd00::12"),
        ("172.17.0.1", "10.68.48.12", "10.68.48.12,fd00::12"),
        ("", "127.0.0.1", "203.0.113.12"),
        ("10.9.9.9", "", "203.0.113.12"),
    ] {
        assert_eq!(
            chosen(DUAL_NIC, "", internal, api).as_deref(),
            Ok(expected),
            "{internal} {api}"
        );
    }
}

#[test]
fn addresses_that_do_not_last_are_passed_over() {
    let cases: [(&[&str], &str, &str); 7] = [
        (
            &["eth0 192.168.50.100/32", "eth0 192.168.50.11/24"],
            "",
            "192.168.50.11",
        ),
        (
            &["eth0 192.168.50.100/32", "eth0 192.168.50.11/24"],
            "192.168.50.0/24",
            "192.168.50.11",
        ),
        (
            &["eth0 192.168.50.11/24", "eth0 192.168.50.100/24 secondary"],
            "",
            "192.168.50.11",
        ),
        (
            &["eth0 192.168.50.100/32", "docker0 172.17.0.1/16"],
            "",
            "192.168.50.100",
        ),
        (
            &[
                "eth0 2001:db8::a/64 secondary",
                "eth0 2001:db8:1::b/64 deprecated",
                "eth0 2001:db8::1/64",
            ],
            "",
            "2001:db8::1",
        ),
        (
            &[
                "eth0 10.0.0.2/24 down",
                "br-0123456789ab 172.18.0.1/16",
                "br-lan 10.1.0.2/24",
            ],
            "",
            "10.1.0.2",
        ),
        (
            &[
                "eth0 10.0.0.2/24",
                "virbr0 192.168.122.5/24",
                "virbr0 0.0.0.0/0 via 192.168.122.1",
            ],
            "",
            "192.168.122.5",
        ),
    ];
    for (layout, selector, expected) in cases {
        assert_eq!(
            chosen(layout, selector, "", "").as_deref(),
            Ok(expected),
            "{layout:?}"
        );
    }
}

#[test]
fn two_equal_candidates_are_not_guessed_between() {
    assert!(
        chosen(&["eth0 10.0.0.2/24", "eth1 10.1.0.2/24"], "", "", "")
            .unwrap_err()
            .contains("--cluster-network")
    );
}

#[test]
fn only_an_address_on_no_wire_takes_the_mtu_of_other_links() {
    let lines = [
        "lo 172.31.0.1/32",
        "dummy0 172.31.0.2/32",
        "tailscale0 100.64.0.1/32",
        "eth0 10.0.0.1/24",
    ];
    let mut host = HostNetwork::sketch(&lines);
    host.addresses[3].mtu = 1400;
    // A VPN keeps its routes in a table of its own.
    host.routes.retain(|route| route.link == "eth0");
    let mtus: Vec<_> = (host.addresses.iter())
        .map(|own| carrying_mtu(&host, own))
        .collect();
    assert_eq!(mtus, [1400, 1400, 1500, 1400]);
}

#[test]
fn a_node_is_not_moved_by_what_leaves_its_address_as_good_as_it_was() {
    let (public, private) = ("eth0 203.0.113.12/24", "eth1 10.68.48.12/22");
    let (old, default) = ("eth0 fd00::12/64", "eth0 0.0.0.0/0 via 203.0.113.1");
    let (new, via) = ("eth0 fd00::100/64", "eth0 ::/0 via fd00::1");
    let cases: [(&[_], &[_], _, _, _); 8] = [
        (&[old, via], &[new, old, via], "", "fd00::100", "fd00::12"),
        (
            &[public, private, default],
            &[public, private],
            "",
            "203.0.113.12",
            "10.68.48.12",
        ),
        (
            &[private],
            &[public, private],
            "",
            "203.0.113.12",
            "203.0.113.12",
        ),
        (&[old], &[new, old], "fd00::/64", "", "fd00::12"),
        (
            &["eth0 fd00::12/128"],
            &["eth0 fd00::100/128", "eth0 fd00::12/128"],
            "eth0",
            "",
            "fd00::12",
        ),
        (
            &[old],
            &[new, "eth0 fd00::12/64 deprecated"],
            "eth0",
            "",
            "fd00::100",
        ),
        (&[old], &[new, old], "", "fd00::100", "fd00::100"),
        (
            &[public, old],
            &[public, new, old],
            "eth0",
            "",
            "203.0.113.12,fd00::12",
        ),
    ];
    for (before, after, selector, internal, expected) in cases {
        let found = chosen_in_turn(&[before, after, after], selector, internal);
        assert_eq!(found, expected, "{after:?}");
    }
}

/// The last choice of an agent that sees these layouts one after the other.
fn chosen_in_turn(layouts: &[&[&str]], selector: &str, internal: &str) -> String {
    let selector = (!selector.is_empty()).then(|| selector.parse().unwrap());
    let evidence = Evidence {
        internal_ips: internal.parse().into_iter().collect(),
        api_server: vec!["10.68.48.10".parse().unwrap()],
        reach: Vec::new(),
    };
    let (mut history, mut in_use) = (History::default(), Vec::new());
    for host in layouts.iter().copied().map(HostNetwork::sketch) {
        history.note(&host, in_use, internal.parse().ok());
        let choice = choose_after(&history, &host, selector.as_ref(), &evidence).unwrap();
        in_use = choice.addresses().map(HostAddress::address).collect();
    }
    join(in_use, ",")
}
