//! dnsperf from a pod, beside CoreDNS on the same node and the same API.

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::service;
use marline_testbed::{Daemon, Run, World, eventually};
use serde_json::json;

use crate::{heading, in_parallel, row};

const SERVICES: usize = 1000;

pub fn run(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    in_parallel(0..SERVICES, |number| {
        drop(
            cluster
                .api
                .create(&service(&format!("s{number}"), json!({}))),
        )
    });
    // As a resolver with a search path asks: both types, and one name in three missing.
    let questions = |number| {
        format!(
            "s{number}.default.svc.cluster.local A\ns{number}.default.svc.cluster.local \
             AAAA\ns{number}.svc.cluster.local A\n"
        )
    };
    world.write(
        "questions",
        (0..SERVICES).map(questions).collect::<String>(),
    );
    let (pod, node) = (cluster.pod(0, "client", ""), cluster.nodes[0].private);
    let measure = |label: &str, daemon: &Daemon, server: &str| {
        eventually(true, || {
            world
                .shell(
                    &pod,
                    &format!("dig +short +time=1 @{server} s999.default.svc.cluster.local"),
                )
                .finished()
                .stdout
                .starts_with("10.")
        });
        let before = daemon.cpu();
        let report = world
            .shell(
                &pod,
                &format!(
                    "dnsperf -s {} -d questions -l 8 -q 50",
                    server.replace(" -p", " -p ")
                ),
            )
            .ok();
        let figure = |name: &str| {
            report
                .lines()
                .find_map(|line| {
                    line.trim()
                        .strip_prefix(name)?
                        .split_whitespace()
                        .next()?
                        .parse::<f64>()
                        .ok()
                })
                .unwrap()
        };
        row(
            label,
            &[
                figure("Queries completed:") / (daemon.cpu() - before).as_secs_f64(),
                figure("Queries per second:"),
                figure("Queries lost:"),
            ],
        );
    };
    heading(&["Queries a CPU second", "Queries a second", "Lost"]);
    measure(
        "marline",
        cluster.nodes[0].daemon.as_ref().unwrap(),
        "10.96.0.10",
    );
    let version = cluster.sh(0, "coredns -version | sed -n 1p");
    for (label, cache) in [
        ("kubernetes plugin", ""),
        ("kubernetes and cache plugins", "cache 30"),
    ] {
        world.write(
            "Corefile",
            format!(
                ".:5353 {{\n kubernetes cluster.local {{\n kubeconfig n1/kubeconfig marline\n \
                 }}\n {cache}\n}}\n"
            ),
        );
        measure(
            &format!("{version}, {label}"),
            &world.start("coredns", cluster.on(0, "exec coredns")),
            &format!("{node} -p5353"),
        );
    }
}
