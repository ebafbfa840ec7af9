//! Creating Services, beside kube-apiserver with etcd. Both write to the same disk before they
//! answer.

use std::ops::Range;
use std::time::{Duration, Instant};

use marline_testbed::api::Api;
use marline_testbed::kubernetes::ControlPlane;
use marline_testbed::objects::service;
use marline_testbed::{Daemon, PRIVATE, World, eventually};
use serde_json::json;

use crate::parallel::in_parallel;
use crate::report::{heading, row};

const SERVICES: usize = 10_000;

fn rate(api: &Api, numbers: Range<usize>) -> f64 {
    let started = Instant::now();
    in_parallel(numbers.clone(), |number| {
        drop(api.create(&service(
            &format!("s{number}"),
            json!({"ports": [{"port": 80}]}),
        )))
    });
    let rate = numbers.len() as f64 / started.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_secs(5));
    rate
}

fn start_own(world: &World) -> (Daemon, Api) {
    let host = world.host("own", 11);
    let daemon = world.start("marline", world.shell(&host, "exec marline up --api-only"));
    eventually(true, || world.path("own/kubeconfig").exists());
    (daemon, Api::new(&host, &world.path("own/kubeconfig")))
}

/// Takes every address of the default Service range.
pub fn fill(world: &World) {
    /// A /12, less its first and last address and that of the `kubernetes` Service.
    const ROOM: usize = (1 << 20) - 3;
    let (daemon, api) = start_own(world);
    heading(&["Services a second", "MiB afterwards"]);
    for (label, numbers) in [
        ("The first 10,000", 0..SERVICES),
        ("Those between", SERVICES..ROOM - SERVICES),
        ("The last 10,000", ROOM - SERVICES..ROOM),
    ] {
        row(label, &[rate(&api, numbers), daemon.mebibytes()]);
    }
    assert_eq!(api.try_create(&service("more", json!({}))).0, 500);
}

pub fn run(world: &World) {
    heading(&["Services a second", "MiB at 10,000"]);
    let (daemon, api) = start_own(world);
    row("marline", &[rate(&api, 0..SERVICES), daemon.mebibytes()]);
    let control = ControlPlane::start(world, &world.host("stock", 12), PRIVATE.v4(12), true, "");
    row(
        "kube-apiserver and etcd",
        &[
            rate(&control.api, 0..SERVICES),
            control.server.mebibytes() + control.etcd.mebibytes(),
        ],
    );
}
