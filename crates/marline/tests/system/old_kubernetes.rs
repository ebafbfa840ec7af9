//! The earlier releases of Kubernetes that kube-apiserver can emulate.

use marline_testbed::api::JSON;
use marline_testbed::kubernetes::ControlPlane;
use marline_testbed::objects::{cluster_port, endpoint, node_port, object, service, slice};
use marline_testbed::traffic::{Reply, ask};
use marline_testbed::{PRIVATE, Run, World, eventually};
use serde_json::{Value, json};

use crate::api_connection::{cluster_on, control_plane, deny_all, join, write_kubeconfig};

tests! {
    "kubectl kube-apiserver etcd dig" => [services_pods_and_policy_work_on_the_oldest_release],
    "kubectl kube-apiserver etcd" => [a_tenant_is_refused_before_anything_is_changed],
}

/// The start of the range that docs/kubernetes.md states.
const OLDEST: &str = "1.31";

fn services_pods_and_policy_work_on_the_oldest_release(world: &World) {
    let help = world.shell(&world.switch, "kube-apiserver --help").ok();
    assert!(help.contains(&format!("kube={OLDEST}..")));
    let control = control_plane(world, &format!("--emulated-version {OLDEST}"));
    let kubectl = |line: &str| control.shell(world, &format!("kubectl {line}")).ok();
    let token = kubectl("-n kube-system create token marline");
    let server = json!({"server": control.url, "certificate-authority": "cp-control/ca.crt"});
    write_kubeconfig(world, "agent", server, json!({"token": token}));
    let mut cluster = cluster_on(world, &control);
    for _ in 0..2 {
        let flags = "--kubeconfig agent --dns --service-cidr 10.96.0.0/12";
        join(&mut cluster, flags);
    }
    let (client, web) = (
        cluster.pod(0, "client", "app=client"),
        cluster.pod(1, "web", ""),
    );
    let (api, stranger) = (&cluster.api, cluster.pod(0, "stranger", ""));
    let stored = api.create(&service("web", json!({"type": "NodePort"})));
    api.create(&slice("web", &[endpoint(web.ip(), "n2")]));
    let (inside, outside) = (cluster_port(&stored), world.outside());
    eventually("web", || ask(&stranger, inside).name());
    let public = node_port(&stored, cluster.nodes[0].public);
    eventually("web", || ask(&outside, public).name());
    let dig = "dig +short @10.96.0.10 web.default.svc.cluster.local";
    assert_eq!(world.shell(&client, dig).ok(), inside.ip().to_string());

    let mut policy = deny_all();
    let peers = json!([{"podSelector": {"matchLabels": {"app": "client"}}}]);
    policy["spec"]["ingress"] = json!([{"from": peers}]);
    api.create(&policy);
    let late = cluster.pod(1, "late", "");
    for target in [late.port(), inside] {
        assert_eq!(ask(&stranger, target), Reply::Silence);
        eventually(true, || matches!(ask(&client, target), Reply::From(..)));
    }
    for node in &cluster.nodes {
        let status = world.shell(node, "marline status --kubeconfig agent").ok();
        assert!(!status.contains("api-unreachable"), "{status}");
    }
}

fn a_tenant_is_refused_before_anything_is_changed(world: &World) {
    let host = world.host("old", 10);
    let old = ControlPlane::start(
        world,
        &host,
        PRIVATE.v4(10),
        false,
        "--emulated-version 1.32",
    );
    let (_daemon, new) = crate::api::start(world, "new", 11, "--cluster-ip-assignment external");
    let (old_file, new_file) = (old.kubeconfig("admin"), "new/kubeconfig-peers".to_owned());
    for (role, tenant, upper) in [
        ("the tenant", &old_file, &new_file),
        ("the super cluster", &new_file, &old_file),
    ] {
        let line = format!(
            "marline tenant --name red --tenant-kubeconfig {tenant} --super-kubeconfig {upper} \
             --listen 10.68.48.10:9443"
        );
        let finished = world.shell(&host, &line).finished();
        let webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
        let webhooks = old.api.ok("GET", webhooks, JSON, &Value::Null);
        assert_eq!(webhooks["items"], json!([]));
        for api in [&old.api, &new] {
            assert_eq!(api.get("Namespace", "tenant-red"), Value::Null);
        }
        assert_eq!(finished.code, 1);
        marline_testbed::process::assert_has(&finished.stderr, &[role, "Kubernetes 1.33"]);
    }
    let spec = json!({"ports": [{"port": 80}]});
    old.api.create(&object("Service", "web", spec));
}
