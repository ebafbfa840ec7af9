//! One node's agent under 1,000 policies and 10,000 pods, of which 100 are its own.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{self, object};
use marline_testbed::{Daemon, World};
use serde_json::json;

use crate::parallel::in_parallel;
use crate::probe;
use crate::report::{heading, median, milliseconds, row};

const PORT: u16 = 9000;

fn create_policy(cluster: &Cluster, name: &str, subject: &str, peer: &str) {
    let spec = json!({
        "podSelector": {"matchLabels": {"app": subject}},
        "ingress": [{
            "from": [{"podSelector": {"matchLabels": {"app": peer}}}],
            "ports": [{"port": PORT}],
        }],
    });
    cluster.api.create(&object("NetworkPolicy", name, spec));
}

fn create_remote_pods(cluster: &Cluster) {
    in_parallel(0..9900, |number| {
        let mut pod = objects::pod(
            &format!("p{number}"),
            "elsewhere",
            &format!("app=a{}", number % 999),
        );
        pod["status"] =
            objects::running(&[Ipv4Addr::from_bits(0xac10_0000 + number as u32).into()])["status"]
                .take();
        cluster.api.create(&pod);
    });
}

/// Returns the CPU time that the agent takes for them.
fn load_policies(cluster: &Cluster, agent: &Daemon) -> Duration {
    let await_idle = || {
        marline_testbed::eventually(true, || {
            let before = agent.cpu();
            std::thread::sleep(Duration::from_millis(200));
            agent.cpu() - before < Duration::from_millis(5)
        });
        agent.cpu()
    };
    let before = await_idle();
    in_parallel(0..999, |number| {
        create_policy(
            cluster,
            &format!("a{number}"),
            &format!("a{number}"),
            &format!("a{}", (number + 1) % 999),
        )
    });
    await_idle() - before
}

pub fn run(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let (server, client) = (
        cluster.pod(1, "server", "app=server"),
        cluster.pod(0, "client", "app=friend"),
    );
    probe::serve(&server, PORT);
    create_policy(&cluster, "server", "server", "friend");
    client.namespace.enter().unwrap();
    let target = SocketAddr::new(server.ip(), PORT);
    let reached = || probe::first_packet(target, &[server.ip()], Duration::from_secs(30)).unwrap();
    // The machine's speed drifts, so each connection has one beside it that meets no policy.
    probe::serve(&client, PORT);
    let connect_time = || {
        reached();
        let ways = [target, (Ipv4Addr::LOCALHOST, PORT).into()];
        let pairs = (0..9000).map(|_| ways.map(probe::connect_microseconds));
        median(pairs.map(|[guarded, loopback]| guarded / loopback))
    };
    let alone = connect_time();

    let _local: Vec<_> = (0..99)
        .map(|number| cluster.pod(1, &format!("local{number}"), &format!("app=a{number}")))
        .collect();
    create_remote_pods(&cluster);
    let agent = cluster.nodes[1].daemon.as_ref().unwrap();
    let loading = load_policies(&cluster, agent);
    let relabel = |app: &str| {
        let patch = json!({"metadata": {"labels": {"app": app}}});
        cluster.api.patch("Pod", "client", patch);
    };
    let delays = (0..21).map(|_| {
        relabel("stranger");
        marline_testbed::eventually(None, || {
            probe::first_packet(target, &[server.ip()], Duration::from_millis(100))
        });
        let asked = Instant::now();
        relabel("friend");
        milliseconds(reached() - asked)
    });
    heading(&[
        "Label change to first packet, p50, ms",
        "Connect with 1 policy, times loopback's",
        "With 1,000",
        "CPU to load the policies, s",
        "Agent's peak, MiB",
    ]);
    row(
        "marline",
        &[
            median(delays),
            alone,
            connect_time(),
            loading.as_secs_f64(),
            agent.peak_mebibytes(),
        ],
    );
}
