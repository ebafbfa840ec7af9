use super::inputs::*;
use crate::finding::Code;
use crate::ipam::Refusal;
use crate::ipam::pool::Loan;
use crate::net::Encapsulation;
use crate::node::ResolvedNames;
use crate::plan::Input;
use crate::routing::{OffLinkRange, Path};

#[test]
fn a_peers_paths_follow_this_nodes_address() {
    let mut planner = started(config(|_| {}));
    let range = "10.244.1.0/26";
    replan(
        &mut planner,
        [node("a", "10.0.0.2/24", |_| {}), block(range, "a", None)],
    );
    let address = parse("10.0.0.2");
    assert_eq!(
        planner.peer("a").unwrap().blocks,
        [(parse(range), Path::Direct { gateway: address })]
    );

    let delta = replan(&mut planner, [host(&["eth1 10.0.5.1/24"])]);
    let (_, peer) = &delta.routing.peers[0];
    assert_eq!(
        peer.as_ref().unwrap().blocks,
        [(parse(range), Path::Tunnel { remote: address })]
    );
}

#[test]
fn a_block_over_a_host_network_gets_no_route() {
    let mut planner = started(config(|_| {}));
    replan(
        &mut planner,
        [
            node("a", "10.0.0.2/24", |_| {}),
            block("203.0.113.0/26", "a", None),
        ],
    );
    assert_eq!(planner.peer("a").unwrap().blocks, []);
}

#[test]
fn a_peer_with_blocks_and_no_address_is_reported_until_it_has_one() {
    let mut planner = started(config(|_| {}));
    for (published, expected) in [("", &[Code::PeerUnreachable][..]), ("10.0.0.2/24", &[])] {
        let delta = replan(
            &mut planner,
            [
                node("a", published, |_| {}),
                block("10.244.1.0/26", "a", None),
            ],
        );
        let [(_, findings)] = &delta.findings.0[..] else {
            panic!("{:?}", delta.findings);
        };
        assert_eq!(
            findings
                .iter()
                .map(|it| it.code.clone())
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn pod_traffic_is_kept_off_the_public_link_unless_that_may_be_its_way() {
    let mut planner = started(config(|it| it.public_network = Some(parse("eth0"))));
    let off_link = OffLinkRange {
        range: parse("10.244.0.0/16"),
        link: "eth0".into(),
    };
    let peer = |encapsulation| node("a", "10.0.7.2/24", |it| it.encapsulation = encapsulation);
    for (input, expected) in [
        (block("10.244.1.0/26", "a", None), None),
        (peer(Encapsulation::None), Some(Vec::new())),
        (peer(Encapsulation::Auto), Some(vec![off_link])),
        (
            pool("p", "10.244.0.0/16", |it| it.disabled = true),
            Some(Vec::new()),
        ),
    ] {
        assert_eq!(
            replan(&mut planner, [input]).routing.off_link_ranges,
            expected
        );
    }
}

#[test]
fn what_leaves_the_cluster_is_masqueraded_if_its_pool_says_so() {
    let mut planner = started(config(|_| {}));
    let routed = pool("q", "10.245.0.0/16", |it| it.nat_outgoing = false);
    replan(&mut planner, [routed, node("a", "10.0.0.2/24", |_| {})]);
    for (source, destination, expected) in [
        ("10.244.0.1", "198.51.100.1", true),
        ("10.244.0.1", "10.245.0.1", false),
        ("10.244.0.1", "10.0.0.2", false),
        ("10.245.0.1", "198.51.100.1", false),
    ] {
        let found = planner.masquerades_outgoing(parse(source), parse(destination));
        assert_eq!(found, expected, "{source} to {destination}");
    }
}

#[test]
fn a_block_that_would_take_the_traffic_of_another_route_is_refused() {
    let (outer, office) = (parse("10.244.0.0/26"), parse("10.50.0.0/24"));
    for (range, loan, expected) in [
        ("10.244.0.1/32", None, Some(Refusal::Nested(outer))),
        ("10.244.0.0/28", None, Some(Refusal::Nested(outer))),
        (
            "10.244.0.0/28",
            Some(Loan::Granted),
            Some(Refusal::WideLoan),
        ),
        ("10.244.0.0/16", None, Some(Refusal::TooLarge)),
        ("10.50.0.0/24", None, Some(Refusal::Shadows(office))),
        ("10.244.0.1/32", Some(Loan::Granted), None),
        ("10.245.0.0/26", None, None),
    ] {
        let mut planner = started(config(|_| {}));
        let inputs = [
            host(&["eth1 10.0.0.1/24", "eth1 10.50.0.0/24 via 10.0.0.254"]),
            node("a", "10.0.0.2/24", |_| {}),
            block(range, "a", loan),
            block("10.244.0.0/26", "b", None),
        ];
        let refused = replan(&mut planner, inputs).routing.refused_blocks;
        assert_eq!(refused.first().map(|it| it.why), expected, "{range}");
        let is_routed = !planner.peer("a").unwrap().blocks.is_empty();
        assert_eq!(is_routed, expected.is_none(), "{range}");
    }
}

#[test]
fn a_block_that_holds_the_api_server_gets_no_route() {
    let mut planner = started(config(|_| {}));
    let resolved = ResolvedNames {
        api_server: list("10.244.1.9"),
        ..ResolvedNames::default()
    };
    let inputs = [
        Input::ResolvedNames(resolved),
        node("a", "10.0.0.2/24", |_| {}),
        block("10.244.1.0/26", "a", None),
    ];
    assert_eq!(
        replan(&mut planner, inputs).routing.stray_routes,
        Some(Vec::new())
    );
    assert_eq!(planner.peer("a").unwrap().blocks, []);
}

#[test]
fn a_node_whose_address_is_in_a_block_gets_no_route_to_it() {
    let mut planner = started(config(|_| {}));
    replan(&mut planner, [node("a", "10.244.1.5/24", |_| {})]);
    let range = "10.244.1.0/26";
    for (input, is_tunnelled) in [
        (block(range, "b", None), false),
        (Input::AddressBlock(name(range), None), true),
    ] {
        let (_, peer) = &replan(&mut planner, [input]).routing.peers[0];
        assert_eq!(peer.as_ref().unwrap().tunnel_end().is_some(), is_tunnelled);
    }
}

#[test]
fn only_a_route_that_is_not_meant_for_the_pool_is_stray() {
    let mut planner = started(config(|_| {}));
    let [public, private, default] = TWO_NICS;
    let on_purpose = [
        "eth0 10.244.8.0/24 via 203.0.113.254",
        "eth0 10.244.9.0/24 via 203.0.113.254",
        "eth0 10.244.10.0/24 via 203.0.113.7",
    ];
    let lines = [&[public, private, default][..], &on_purpose].concat();
    let routes = replan(&mut planner, [host(&lines)])
        .routing
        .stray_routes
        .unwrap();
    let [route] = &routes[..] else {
        panic!("{routes:?}");
    };
    assert_eq!(route.gateway, Some(parse("203.0.113.254")));
    assert_eq!(route.intended, list("10.244.8.0/23"));

    let disabled = pool("p", "10.244.0.0/16", |it| it.disabled = true);
    assert_eq!(
        replan(&mut planner, [disabled]).routing.stray_routes,
        Some(Vec::new())
    );
}

#[test]
fn a_peer_with_another_ipam_is_reported() {
    let mut planner = started(config(|it| it.record = Some(Default::default())));
    for (uses_pod_cidrs, expected) in [(Some(true), 1), (Some(false), 0), (None, 0)] {
        let peer = node("a", "10.0.0.2/24", |it| it.uses_pod_cidrs = uses_pod_cidrs);
        let findings = replan(&mut planner, [peer]).findings.0;
        let all = findings.iter().flat_map(|(_, all)| all);
        let unreachable = all.filter(|it| it.code == Code::PeerUnreachable);
        assert_eq!(unreachable.count(), expected, "{uses_pod_cidrs:?}");
    }
}
