use std::time::{Duration, Instant};

use super::inputs::*;
use crate::ipam::pool::Loan;
use crate::ipam::{
    Acquisition, Action, Assignment, BlockEdit, GraceTimers, NoAddress, Requests, UnownedAddress,
};
use crate::plan::{Input, NodePlanner};
use crate::text::join;

const OWN: &str = "10.244.0.0/26";

fn with_own_block() -> NodePlanner {
    let mut planner = started(config(|_| {}));
    replan(&mut planner, [block(OWN, HERE, None)]);
    planner
}

fn first_action(planner: &NodePlanner) -> Result<Action, NoAddress> {
    Assignment::new(Requests::default()).next(&planner.allocator()?, 0)
}

#[test]
fn a_block_is_not_drawn_on_while_its_deletion_is_under_way() {
    let mut planner = with_own_block();
    assert_eq!(
        first_action(&planner),
        Ok(Action::Lease(list("10.244.0.1")))
    );
    let empty = planner.empty_blocks().next().unwrap().clone();
    planner.record(Input::ReleasingBlock(empty));
    assert!(matches!(
        first_action(&planner),
        Ok(Action::Acquire(Acquisition::Claim { .. }))
    ));
    planner.record(block(OWN, HERE, None));
    assert_eq!(
        first_action(&planner),
        Ok(Action::Lease(list("10.244.0.1")))
    );
}

#[test]
fn the_addresses_of_the_old_networks_bridge_and_pods_are_spared() {
    let mut planner = with_own_block();
    let old_pod = Input::LocalPod(name("x/old"), Some(pod("", "10.244.0.2")));
    replan(
        &mut planner,
        [host(&["eth1 10.0.0.1/24", "cni0 10.244.0.1/24"]), old_pod],
    );
    assert_eq!(
        first_action(&planner),
        Ok(Action::Lease(list("10.244.0.3")))
    );
}

#[test]
fn a_node_that_loses_every_claim_gives_up_for_now() {
    let planner = started(config(|_| {}));
    let (allocator, mut assignment) = (
        planner.allocator().unwrap(),
        Assignment::new(Requests::default()),
    );
    let error = (0..100).find_map(|_| assignment.next(&allocator, 0).err());
    assert!(error.is_some_and(|it| it.is_transient() && it.finding().is_none()));
}

#[test]
fn a_loan_is_granted_if_the_address_is_free_and_otherwise_another_is_offered() {
    let mut planner = with_own_block();
    let inputs = [
        Input::LeaseBegan(lease("x/a", "10.244.0.1")),
        block("10.244.0.1/32", "a", Some(Loan::Requested)),
        block("10.244.0.2/32", "a", Some(Loan::Requested)),
    ];
    assert!(replan(&mut planner, inputs).reconcile_ipam);
    let edits = planner.allocator().unwrap().block_edits();
    let edits: Vec<_> = edits.into_iter().map(|(_, edit)| edit).collect();
    assert_eq!(
        edits,
        [
            BlockEdit::Refuse {
                offer: Some(parse("10.244.0.3"))
            },
            BlockEdit::Grant
        ]
    );
}

#[test]
fn a_node_that_was_made_anew_adopts_its_blocks() {
    let mut planner = with_own_block();
    replan(
        &mut planner,
        [node(HERE, "10.0.0.1/24", |it| it.uid = "new".into())],
    );
    let edits = planner.allocator().unwrap().block_edits();
    assert_eq!(
        edits[0].1,
        BlockEdit::Adopt {
            node_uid: "new".into()
        }
    );
}

#[test]
fn a_pod_that_outlives_its_block_has_it_reclaimed_unless_another_node_has_it() {
    let (mut planner, address) = (started(config(|_| {})), parse("10.244.0.1"));
    replan(
        &mut planner,
        [Input::LeaseBegan(lease("x/a", "10.244.0.1"))],
    );
    assert_eq!(
        planner.allocator().unwrap().block_to_reclaim(address),
        Some(("p".into(), parse(OWN)))
    );
    replan(&mut planner, [block(OWN, "a", None)]);
    assert_eq!(planner.allocator().unwrap().block_to_reclaim(address), None);
    assert_eq!(planner.unowned_addresses(), [UnownedAddress(address)]);
}

#[test]
fn a_node_has_departed_while_it_has_blocks_and_no_node_object() {
    let mut planner = started(config(|_| {}));
    let mut departures = Vec::new();
    for (input, expected) in [
        (block(OWN, "a", None), "a"),
        (node("a", "", |_| {}), ""),
        (Input::Node(name("a"), None), "a"),
        (Input::AddressBlock(name(OWN), None), ""),
    ] {
        assert!(replan(&mut planner, [input]).reconcile_ipam);
        let departed: Vec<_> = planner.ipam().departed_nodes().collect();
        assert_eq!(join(departed.iter().map(|it| &it.node), " "), expected);
        departures.extend(departed);
    }
    assert_ne!(departures[0], departures[1]);
}

#[test]
fn pod_cidrs_stand_in_for_blocks_and_survive_a_late_deletion_of_their_last_owner() {
    let mut planner = NodePlanner::new(config(|it| it.node_cidr = true));
    let with = |text, cidr| node(text, "", |it| it.pod_cidrs = list(cidr));
    let inputs = [
        with("a", "10.244.0.0/24"),
        with("b", "10.244.3.0/24"),
        with("c", "10.244.3.0/24"),
    ];
    replan(&mut planner, inputs);
    replan(&mut planner, [Input::Node(name("b"), None)]);
    assert_eq!(planner.ipam().pod_ranges(), list("10.244.0.0/22"));
    assert!(
        planner
            .ipam()
            .blocks()
            .is_routed_to(parse("10.244.3.1"), "c")
    );
}

#[test]
fn default_pools_are_made_only_for_families_that_have_none() {
    let planner = started(config(|it| {
        it.pod_ranges = list("10.200.0.0/16 fd00:1::/48")
    }));
    let pools = planner.default_pools().unwrap();
    assert_eq!(
        join(pools.missing.iter().map(|it| &it.name), " "),
        "default-ipv6"
    );
    assert_eq!(pools.ignored, list("10.200.0.0/16"));

    let planner = NodePlanner::new(config(|it| it.pod_ranges = list("10.96.0.0/12")));
    assert_eq!(
        planner.default_pools().unwrap_err().other,
        parse("10.96.0.0/16")
    );
}

#[test]
fn a_grace_period_starts_again_after_a_break() {
    let (start, mut timers) = (Instant::now(), GraceTimers::default());
    let at = |seconds| start + Duration::from_secs(seconds);
    timers.track(["kept", "broken"], || at(10));
    timers.track(["kept"], || at(11));
    timers.track(["kept", "broken"], || at(12));
    assert_eq!(timers.expired(at(11)), ["kept"]);
}

#[test]
fn a_node_that_lists_anothers_pod_cidr_neither_takes_nor_removes_it() {
    let mut planner = NodePlanner::new(config(|it| it.node_cidr = true));
    let with = |text| node(text, "", |it| it.pod_cidrs = list("10.244.3.0/24"));
    for input in [with("a"), with("b"), Input::Node(name("b"), None)] {
        replan(&mut planner, [input]);
        let blocks = planner.ipam().blocks();
        assert!(blocks.is_routed_to(parse("10.244.3.1"), "a"));
    }
}

#[test]
fn a_block_over_the_whole_pool_keeps_no_node_from_claiming() {
    let mut planner = started(config(|_| {}));
    replan(&mut planner, [block("10.244.0.0/15", "a", None)]);
    assert!(matches!(
        first_action(&planner),
        Ok(Action::Acquire(Acquisition::Claim { .. }))
    ));
}
