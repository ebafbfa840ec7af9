use super::inputs::*;
use crate::finding::Code;
use crate::net::Encapsulation;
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
