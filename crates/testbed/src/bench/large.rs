//! On the embedded API with 10,000 Services: how long repairs, `explain` and `map` take.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{self, cluster_port, service};
use marline_testbed::{Run, World};
use serde_json::json;

use crate::parallel::in_parallel;
use crate::probe;
use crate::report::{heading, median, row};

const SERVICES: usize = 10_000;
const PORT: u16 = 9000;

/// Each Service has five ready pods of its own, on a node that does not exist.
fn populate(cluster: &Cluster) {
    in_parallel(0..SERVICES, |number| {
        let name = format!("s{number}");
        for replica in 0..5 {
            let mut pod = objects::pod(
                &format!("{name}-{replica}"),
                "elsewhere",
                &format!("app={name}"),
            );
            let address = Ipv4Addr::from_bits(0xac10_0001 + (number * 5 + replica) as u32);
            pod["status"] = objects::running(&[address.into()])["status"].take();
            cluster.api.create(&pod);
        }
        cluster.api.create(&service(
            &name,
            json!({"selector": {"app": name}, "ports": [{"port": 80}]}),
        ));
    });
}

pub fn run(world: &World) {
    let cluster = Cluster::start(world, 2, "--encapsulation vxlan");
    let (client, server) = (
        cluster.pod(1, "client", ""),
        cluster.pod(0, "web", "app=web"),
    );
    probe::serve(&server, PORT);
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": PORT}]});
    let target = cluster_port(&cluster.api.create(&service("web", spec)));
    populate(&cluster);
    client.namespace.enter().unwrap();

    // The clock starts before the command does, so its own time counts too.
    let time = |line: &str, then: &dyn Fn()| {
        median((0..5).map(|_| {
            std::thread::sleep(Duration::from_secs(1));
            let started = Instant::now();
            cluster.on(1, line).ok();
            then();
            started.elapsed().as_secs_f64()
        }))
    };
    let answered =
        || _ = probe::first_packet(target, &[server.ip()], Duration::from_secs(30)).unwrap();
    heading(&["Seconds"]);
    for damage in [
        "nft flush ruleset",
        &format!(
            "nft delete element ip marline services '{{ {} . tcp . 80 }}'",
            target.ip()
        ),
        "ip route flush proto 109",
        "ip link del marline-vxlan",
        "sysctl -q net.ipv4.ip_forward=0",
    ] {
        row(
            &format!("`{damage}` to first packet"),
            &[time(damage, &answered)],
        );
    }
    for command in [
        "marline explain",
        "marline explain svc/web --from pod/client",
        "marline map -o map.html",
    ] {
        row(&format!("`{command}`"), &[time(command, &|| {})]);
    }
    let open =
        "chromium --headless --no-sandbox --disable-gpu --screenshot file://$PWD/map.html#s9999";
    row(
        "Chromium starts, opens the map and searches it",
        &[time(open, &|| {})],
    );
}
