//! How marline's cost grows with Services, endpoints and affinity.

use std::net::IpAddr;
use std::sync::atomic::AtomicU32;
use std::thread::sleep;
use std::time::Duration;

use marline_testbed::{Host, World};
use serde_json::json;

use crate::parallel::in_parallel;
use crate::report::{heading, row};
use crate::rig::{CHURN, Proxy, Rig};

/// The sum of one of the agent's histograms of update times, in milliseconds.
fn update_time(rig: &Rig, node: &Host, name: &str) -> f64 {
    rig.world
        .metric(node, &format!("marline_update_{name}_seconds_sum"))
        * 1e3
}

/// With `MARLINE_BENCH_PEER`, that other build has a row after each of this one's.
fn report(rig: &Rig, label: &str, change: impl Fn(usize)) {
    measure(rig, "marline", label, &change);
    if let Ok(peer) = std::env::var("MARLINE_BENCH_PEER") {
        measure(rig, &peer, &format!("The same with {peer}"), &change);
    }
}

fn measure(rig: &Rig, binary: &str, label: &str, change: impl Fn(usize)) {
    let Proxy {
        daemon,
        node,
        cold_start,
        ..
    } = rig.start("marline", &format!("{binary} proxy"), &AtomicU32::new(0));
    sleep(Duration::from_secs(2));
    let steady = daemon.mebibytes();
    let own_before = update_time(rig, &node, "own");
    let kernel_before = update_time(rig, &node, "kernel");
    let cpu = rig.churn(&daemon, change);
    let each =
        |name: &str, before: f64| (update_time(rig, &node, name) - before) / f64::from(CHURN + 1);
    row(
        label,
        &[
            cold_start.unwrap(),
            steady,
            daemon.peak_mebibytes(),
            each("own", own_before),
            each("kernel", kernel_before),
            cpu,
        ],
    );
}

/// Adds 50 slices of 100 endpoints to one Service, measures changes to them, and removes them.
fn report_large_service(rig: &Rig) {
    let large = |part: usize, addresses: &[IpAddr]| {
        let mut slice = Rig::slice(1, addresses);
        slice["metadata"]["name"] = format!("large-{part}").into();
        slice
    };
    let parts: Vec<_> = (0..50).map(|_| rig.addresses(100, false)).collect();
    for (part, addresses) in parts.iter().enumerate() {
        rig.control.api.create(&large(part, addresses));
    }
    report(
        rig,
        "The same, and changes to one of 5,000 endpoints",
        |step| {
            drop(rig.control.api.put(&large(
                step % 50,
                &[&parts[step % 50][1..], &rig.addresses(1, false)].concat(),
            )))
        },
    );
    report(rig, "The same, and their number changes", |step| {
        let part = step / 2 % 50;
        drop(
            rig.control
                .api
                .put(&large(part, &parts[part][1 - step % 2..])),
        )
    });
    for part in 0..50 {
        rig.control
            .api
            .delete("EndpointSlice", &format!("large-{part}"));
    }
}

pub fn run(world: &World) {
    let mut rig = Rig::build(world);
    heading(&[
        "Cold start, s",
        "Steady, MiB",
        "Peak, MiB",
        "Own time a change, ms",
        "Kernel time, ms",
        "CPU, ms",
    ]);
    rig.grow_to(1000);
    report(&rig, "1,000 Services", |step| rig.change_some_service(step));

    report(
        &rig,
        "The same, each to endpoints that the node has just dialled",
        |step| {
            Rig::delay(step % 10, &rig.repoint(step % 10));
        },
    );

    report_large_service(&rig);

    let set_affinity = |rig: &Rig, kind: &str| {
        in_parallel(1..5000, |number| {
            drop(rig.control.api.patch(
                "Service",
                &format!("s{number}"),
                json!({"spec": {"sessionAffinity": kind}}),
            ))
        })
    };
    rig.grow_to(5000);
    set_affinity(&rig, "ClientIP");
    report(&rig, "5,000 Services with affinity", |step| {
        rig.change_some_service(step)
    });
    set_affinity(&rig, "None");
    for (services, label) in [(10_000, "10,000 Services"), (30_000, "30,000 Services")] {
        rig.grow_to(services);
        report(&rig, label, |step| rig.change_some_service(step));
    }
}
