//! Connections that take another way than through one ClusterIP.

use std::net::SocketAddr;

use marline_testbed::objects::{POD_PORT, address, cluster_port, node_port, object, service};
use marline_testbed::process::assert_has;
use marline_testbed::{Run, World, eventually};
use serde_json::json;

use super::case::{Case, FROM_POD};
use crate::services::DUAL_STACK;

tests! {
    "" => [
        each_of_the_services_at_one_address_is_traced,
        the_second_family_is_traced_too,
        dns_is_traced_to_whoever_answers,
    ],
    "kubectl" => [
        a_headless_service_is_traced_to_its_pods,
        egress_to_another_nodes_port_is_judged_untranslated,
    ],
}

fn a_headless_service_is_traced_to_its_pods(world: &World) {
    let mut case = Case::new(world, 2, "");
    let _pod = case.run(1, "", "8080");
    case.web(json!({"clusterIP": "None"}));
    let ip = || case.cluster.api.get("Pod", "web")["status"]["podIP"].take();
    eventually(true, || ip().is_string());
    let target = SocketAddr::new(address(&ip()), POD_PORT);
    case.works(&case.client, target, FROM_POD);
    let deny = object("NetworkPolicy", "deny", json!({"podSelector": {}}));
    case.cluster.api.create(&deny);
    case.fails(&case.client, target);
    for asked in ["svc/web".to_owned(), format!("{}", target.ip())] {
        let line = format!("marline explain {asked} --from pod/client");
        eventually(true, || {
            case.cluster
                .on(1, &line)
                .finished()
                .stdout
                .contains("denied-by-policy")
        });
    }

    // The kernel goes on enforcing what the API no longer has.
    case.cluster.kill(1);
    case.cluster.api.delete("NetworkPolicy", "deny");
    case.fails(&case.client, target);
    assert_has(
        &case
            .cluster
            .sh(1, "marline explain svc/web:8080 --from pod/client"),
        &["agent-stopped", "n2 may enforce NetworkPolicies"],
    );
}

fn each_of_the_services_at_one_address_is_traced(world: &World) {
    let case = Case::new(world, 1, "");
    let _pod = case.run(0, "", "8080");
    for (name, port) in [("a", 80), ("b", 443)] {
        let ports = json!([{"port": port, "targetPort": POD_PORT}]);
        let spec =
            json!({"selector": {"app": "web"}, "externalIPs": ["198.51.100.10"], "ports": ports});
        case.cluster.api.create(&service(name, spec));
        let target = SocketAddr::from(([198, 51, 100, 10], port));
        case.works(&case.client, target, &format!("{target} --from pod/client"));
        assert_eq!(
            case.explain(&target.to_string()).1["owner"],
            format!("default/{name}")
        );
    }
}

fn egress_to_another_nodes_port_is_judged_untranslated(world: &World) {
    let case = Case::new(world, 2, "");
    let (_pod, web) = (
        case.run(1, "", "8080"),
        case.web(json!({"type": "NodePort"})),
    );
    let to_web = json!([{"to": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]);
    let spec = json!({
        "podSelector": {"matchLabels": {"app": "client"}},
        "policyTypes": ["Egress"],
        "egress": to_web,
    });
    case.cluster
        .api
        .create(&object("NetworkPolicy", "out", spec));
    let [own, other] = [0, 1].map(|node| node_port(&web, case.cluster.nodes[node].private));
    case.works(&case.client, own, &format!("{own} --from pod/client"));
    let arguments = format!("{other} --from pod/client");
    case.mend(
        &case.client,
        other,
        &arguments,
        "denied-by-policy",
        &["10.68.48.12/32"],
    );
}

fn the_second_family_is_traced_too(world: &World) {
    let case = Case::new(world, 1, DUAL_STACK);
    let _pod = case.run(0, "", "0.0.0.0:8080");
    let web = case.web(json!({"ipFamilyPolicy": "RequireDualStack"}));
    eventually("web", || {
        marline_testbed::traffic::ask(&case.client, cluster_port(&web)).name()
    });
    case.fails(
        &case.client,
        (address(&web["spec"]["clusterIPs"][1]), 80).into(),
    );
    case.diagnose(FROM_POD, "target-port-not-listening", &["0.0.0.0:8080"]);
    let six = address(&case.cluster.api.get("Pod", "web")["status"]["podIPs"][1]["ip"]);
    case.diagnose(
        &format!("{six} --from pod/client"),
        "target-port-not-listening",
        &[],
    );
}

fn dns_is_traced_to_whoever_answers(world: &World) {
    let mut case = Case::new(world, 2, "");
    let ports = json!([{"port": 53, "protocol": "UDP"}]);
    let spec =
        json!({"clusterIP": "10.96.0.10", "selector": {"k8s-app": "kube-dns"}, "ports": ports});
    case.cluster
        .api
        .create(&service("kube-system/kube-dns", spec));
    let (exit, explanation) = case.explain("10.96.0.10:53/udp --from pod/client");
    assert_eq!(exit, 0, "{explanation:#}");
    assert_has(&explanation["path"].to_string(), &["own node answers it"]);

    case.web(json!({}));
    eventually(true, || {
        case.cluster.on(1, "marline explain web").finished().code == 0
    });
    assert_has(
        &case.cluster.sh(1, "marline explain web --from pod/client"),
        &["not inspected: the answers that pods get on n1"],
    );

    // With the agent away, another server answers, and wrongly.
    let server = case
        .cluster
        .pod(0, "kube-system/coredns", "k8s-app=kube-dns");
    crate::dns_forwarding::upstream(&server, [192, 0, 2, 53]);
    crate::convergence::await_sync(&case.cluster, 1);
    case.cluster.kill(1);
    eventually(true, || {
        let said = case.cluster.on(1, "marline explain web").finished().stdout;
        said.contains("dns-differs") && said.contains("192.0.2.53")
    });
}
