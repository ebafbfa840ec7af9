//! A pod that takes all that it can get of its node's agent.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::traffic::udp_socket;
use marline_testbed::{Run, eventually};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::episodes::start_pod;
use super::lookups::{
    CLUSTER_NAME, SERVER, UNANSWERED, query, resolves_over_tcp, resolves_over_udp,
};

const HEALTH_PORT: u16 = 10256;
/// For each port. With both, they stay under the usual limit of 1,024 descriptors.
const IDLE_CONNECTIONS: usize = 180;
/// Some 400 queries a second.
const QUERY_INTERVAL: Duration = Duration::from_micros(2500);
/// A minute's worth, which ends the flood even if the test has failed.
const MAX_QUERIES: u32 = 24_000;

/// Its neighbour's look-ups and the kubelet's probes must all succeed meanwhile.
pub fn flood_dns_and_the_health_port(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    let node = random.usize(0..3);
    let [greedy, modest] = ["greedy", "modest"].map(|name| start_pod(cluster, node, name));
    eventually(true, || resolves_over_udp(&modest, CLUSTER_NAME));
    let health = SocketAddr::new(cluster.nodes[node].private, HEALTH_PORT);
    let (sent, stop) = (AtomicU32::new(0), AtomicBool::new(false));
    // The names differ from those of earlier episodes, which may be cached.
    let zone = format!("z{}.example", random.u32(..));
    let failures = std::thread::scope(|scope| {
        scope.spawn(|| {
            let socket = udp_socket(&greedy, SERVER);
            for number in (0..MAX_QUERIES).take_while(|_| !stop.load(Relaxed)) {
                let _ = socket.send(&query(&format!("n{number}.{UNANSWERED}.{zone}")));
                sent.fetch_add(1, Relaxed);
                std::thread::sleep(QUERY_INTERVAL);
            }
        });
        eventually(true, || sent.load(Relaxed) >= 400);
        let _idle = [SERVER, health].map(|target| dial_and_idle(&greedy, target));
        let mut rounds = (0..10).map(|round| {
            let name = format!("n{round}.{zone}");
            failures_of_a_round(cluster, node, &modest, &name)
        });
        let failures = rounds.find(|failures| !failures.is_empty());
        stop.store(true, Relaxed);
        failures
    });
    assert_eq!(failures, None, "beside a greedy pod on n{}", node + 1);
    for pod in [greedy, modest] {
        cluster.remove(node, pod);
    }
}

/// Waits for no handshake, since the server may turn the connections away.
fn dial_and_idle(from: &Pod, target: SocketAddr) -> Vec<TcpStream> {
    let dial = |_| {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None);
        let socket = socket.unwrap();
        let _ = rustix::net::connect(&socket, &target);
        TcpStream::from(socket)
    };
    let dial_all = || (0..IDLE_CONNECTIONS).map(dial).collect();
    from.namespace.run(dial_all).unwrap()
}

fn failures_of_a_round(cluster: &Cluster, node: usize, pod: &Pod, name: &str) -> Vec<&'static str> {
    let probe = format!("curl -fsS --max-time 3 127.0.0.1:{HEALTH_PORT}/livez");
    let outcomes = [
        ("an outside name", resolves_over_udp(pod, name)),
        ("a cluster name", resolves_over_udp(pod, CLUSTER_NAME)),
        ("a probe", cluster.on(node, &probe).finished().code == 0),
        ("a name over TCP", resolves_over_tcp(pod, CLUSTER_NAME)),
    ];
    let failed = outcomes.into_iter().filter(|(_, succeeded)| !succeeded);
    failed.map(|(what, _)| what).collect()
}
