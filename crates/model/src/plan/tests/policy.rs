use std::net::{IpAddr, SocketAddr};

use super::inputs::*;
use crate::net::{Frontend, Protocol};
use crate::objects::labels::{LabelSelector, Operator, Requirement};
use crate::plan::{Input, NodePlanner};
use crate::policy::Direction::{Egress, Ingress};
use crate::policy::Verdict::{Allowed, Denied, NotIsolated};
use crate::policy::{Flow, Peer, PodSet, Ports, RemotePodDemand, Scope};

const LOCAL: &str = "10.244.0.1";
const WEB: &str = "10.244.1.1";

/// With the local pod `x/db`, and the remote pod `y/web` in a namespace that is not seen yet.
fn with_pods() -> NodePlanner {
    let mut planner = started(config(|_| {}));
    let inputs = [
        Input::LeaseBegan(lease("x/db", LOCAL)),
        Input::LocalPod(name("x/db"), Some(pod("app=db", LOCAL))),
        Input::RemotePod(name("y/web"), Some(pod("app=web", WEB))),
    ];
    replan(&mut planner, inputs);
    planner
}

fn tcp(client: &str, server: &str) -> Flow {
    let server: SocketAddr = parse(server);
    Flow {
        client: parse(client),
        server: Frontend {
            address: server.ip(),
            protocol: Protocol::Tcp,
            port: server.port(),
        },
    }
}

#[test]
fn the_verdict_follows_peers_ports_and_direction() {
    let http = || Some(Ports::Named(Protocol::Tcp, "http".into()));
    let block = Peer::Block {
        range: parse("10.0.0.0/8"),
        except: list("10.9.0.0/16"),
    };
    let mut planner = with_pods();
    replan(
        &mut planner,
        [policy("x/in", |it| {
            it.ingress = rule(peer_pods("app=web", ""), http())
        })],
    );
    assert_eq!(
        planner.policy_verdict(Egress, tcp(LOCAL, "10.9.0.1:1")),
        NotIsolated
    );
    let egress = [
        policy("x/pods", |it| it.egress = rule(peer_pods("", ""), http())),
        policy("x/block", |it| {
            it.egress = rule(block, Some(Ports::Range(Protocol::Tcp, 20, 29)))
        }),
    ];
    replan(&mut planner, egress);
    for (direction, client, server, expected) in [
        (Ingress, WEB, "10.244.0.1:8080", Allowed),
        (Ingress, WEB, "10.244.0.1:8081", Denied),
        (Ingress, "10.244.1.2", "10.244.0.1:8080", Denied),
        (Ingress, LOCAL, "10.244.0.1:1", Allowed),
        (Egress, LOCAL, "10.244.1.1:8080", Allowed),
        (Egress, LOCAL, "10.244.1.1:8081", Denied),
        (Egress, LOCAL, "10.8.0.1:29", Allowed),
        (Egress, LOCAL, "10.9.0.1:29", Denied),
    ] {
        let found = planner.policy_verdict(direction, tcp(client, server));
        assert_eq!(found, expected, "{direction} from {client} to {server}");
    }
}

#[test]
fn a_peer_counts_from_when_its_namespace_is_known_until_it_departs() {
    let untrusted = Requirement {
        key: "untrusted".into(),
        operator: Operator::DoesNotExist,
        values: Vec::new(),
    };
    let peer = Peer::Pods(PodSet {
        scope: Scope::Selected(LabelSelector {
            match_expressions: vec![untrusted],
            ..LabelSelector::default()
        }),
        pods: LabelSelector::default(),
    });
    let mut planner = with_pods();
    let mut step = |input| replan(&mut planner, [input]).policy;
    assert_eq!(
        step(policy("x/p", |it| it.ingress = rule(peer, None)))
            .members
            .len(),
        0
    );
    assert_eq!(step(namespace("y", "")).members.len(), 1);
    assert_eq!(
        step(Input::RemotePod(name("y/web"), None)).departed,
        list::<IpAddr>(WEB)
    );
}

#[test]
fn a_sandbox_keeps_the_last_labels_of_its_deleted_pod() {
    let mut planner = with_pods();
    let deny = policy("x/p", |it| {
        (it.subjects, it.ingress) = (labels("app=db").into(), Some(Vec::new()))
    });
    replan(&mut planner, [deny, Input::LocalPod(name("x/db"), None)]);
    assert_eq!(
        planner.policy_verdict(Ingress, tcp(WEB, "10.244.0.1:80")),
        Denied
    );
}

#[test]
fn the_usual_dns_rule_admits_the_built_in_server_wherever_it_is() {
    let mut planner = with_pods();
    let dns = rule(
        peer_pods("k8s-app=kube-dns", ""),
        Some(Ports::Named(Protocol::Tcp, "dns-tcp".into())),
    );
    replan(&mut planner, [policy("x/p", |it| it.egress = dns)]);
    assert_eq!(
        planner.policy_verdict(Egress, tcp(LOCAL, "10.96.0.10:53")),
        Allowed
    );

    let moved = Input::ServiceCidr(name("kubernetes"), Some(list("10.97.0.0/16")));
    let delta = replan(&mut planner, [moved]);
    assert_eq!(delta.policy.policies.len(), 1);
    let verdicts = ["10.96.0.10:53", "10.97.0.10:53", "10.97.0.10:54"]
        .map(|server| planner.policy_verdict(Egress, tcp(LOCAL, server)));
    assert_eq!(verdicts, [Denied, Allowed, Denied]);
}

#[test]
fn remote_pods_are_needed_only_while_a_local_pods_rule_selects_pods() {
    let mut planner = with_pods();
    let selecting = |text| policy(text, |it| it.ingress = rule(peer_pods("", ""), None));
    assert_eq!(planner.remote_pod_demand(), RemotePodDemand::None);
    for (input, expected) in [
        (selecting("y/p"), RemotePodDemand::Possible),
        (selecting("x/p"), RemotePodDemand::Needed),
        (end_of("x/db"), RemotePodDemand::Possible),
    ] {
        replan(&mut planner, [input]);
        assert_eq!(planner.remote_pod_demand(), expected);
    }
}
