//! Connections lost while a real Deployment rolls, with no preStop sleep.

use marline_testbed::machine::{Stock, deployment, server_spec};
use marline_testbed::objects::{cluster_port, service};
use marline_testbed::traffic::{Load, ask};
use marline_testbed::{Run, World, eventually};
use serde_json::json;

use crate::report::heading;

const ROLLOUTS: usize = 5;

pub fn run(world: &World) {
    let stock = Stock::start(world, "");
    stock.install("--without services");
    stock
        .control
        .api
        .create(&deployment("web", 1, server_spec()));
    let target = cluster_port(
        &stock
            .control
            .api
            .create(&service("web", json!({"selector": {"app": "web"}}))),
    );
    let (client, _) = stock.run_pod(0, "client", server_spec());
    heading(&[
        "Connections",
        &format!("Lost in {ROLLOUTS} rollouts"),
        "Lost of 500 afterwards",
    ]);
    for program in ["marline proxy", "kube-proxy"] {
        let flags = format!(
            "--kubeconfig {} --cluster-cidr 192.168.0.0/16 --conntrack-max-per-core 0 \
             --oom-score-adj 0",
            stock.control.kubeconfig("proxy")
        );
        let _proxies = stock.machines.each_ref().map(|machine| {
            machine.shell("marline proxy --cleanup; conntrack -F").ok();
            world.start(
                &format!("{}-proxy", machine.host.name),
                machine.shell(&format!("exec {program} {flags}")),
            )
        });
        eventually(true, || ask(&client, target).name().starts_with("web-"));
        let during = Load::start(&client, target, 100);
        for _ in 0..ROLLOUTS {
            stock.sh(
                "kubectl rollout restart deployment/web && kubectl rollout status deployment/web \
                 --timeout 120s",
            );
            eventually(2, || stock.control.api.list("Pod", "default").len());
            during.go_on(150);
        }
        let ((count, lost), after) = (during.finish(), Load::start(&client, target, 100));
        after.go_on(500);
        println!(
            "| {program} | {count} | {} | {} |",
            lost.len(),
            after.finish().1.len()
        );
    }
}
