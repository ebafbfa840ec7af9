//! What one pod asks of DNS must not cost another its answers.

use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{endpoint, service, slice};
use marline_testbed::traffic::udp_socket;
use marline_testbed::{Host, World, eventually};
use serde_json::json;

use crate::dns::{dig, question, short};
use crate::dns_upstreams::{Asked, behind, framed, read_framed, scripted};

tests! {
    "dig" => [
        a_flood_of_unanswered_names_fails_no_other_pods_look_up,
        a_flood_of_costly_questions_fails_no_other_pods_look_up,
        held_connections_keep_no_other_pod_from_tcp,
        an_unanswered_name_does_not_move_the_first_upstream_back,
    ],
    "dig ss" => [a_client_that_never_reads_holds_little_and_is_closed],
    "" => [a_pipelined_query_does_not_wait_for_the_one_before],
}

const API_NAME: &str = "kubernetes.default.svc.cluster.local";

fn server() -> SocketAddr {
    ([10, 96, 0, 10], 53).into()
}

fn all_but_dead_names(asked: &Asked) -> Option<Vec<u8>> {
    (!asked.has("dead")).then(|| asked.addresses(1, 1))
}

/// Runs `check` while `greedy` sends some 2,000 queries a second, for a minute at most.
fn during_flood(
    greedy: &Host,
    query: impl Fn(usize) -> Vec<u8> + Send + 'static,
    check: impl Fn(),
) {
    let socket = udp_socket(greedy, server());
    let (sent, done) = (
        Arc::new(AtomicUsize::new(0)),
        Arc::new(AtomicBool::new(false)),
    );
    let (count, stop) = (sent.clone(), done.clone());
    std::thread::spawn(move || {
        while !stop.load(Ordering::Relaxed) && count.load(Ordering::Relaxed) < 120_000 {
            for _ in 0..10 {
                let _ = socket.send(&query(count.fetch_add(1, Ordering::Relaxed)));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    eventually(true, || sent.load(Ordering::Relaxed) > 1500);
    check();
    done.store(true, Ordering::Relaxed);
}

fn a_flood_of_unanswered_names_fails_no_other_pods_look_up(world: &World) {
    let (cluster, client) = behind(world, all_but_dead_names);
    let greedy = cluster.pod(0, "greedy", "");
    let dead = |number| question(&format!("n{number}.dead.example"), 1);
    during_flood(&greedy, dead, || {
        let names: String = (0..100).map(|it| format!(" n{it}.example")).collect();
        assert_eq!(short(world, &client, &names), ["192.0.2.1"; 100]);
    });
}

fn a_flood_of_costly_questions_fails_no_other_pods_look_up(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let [client, greedy] = ["client", "greedy"].map(|name| cluster.pod(0, name, ""));
    let endpoints: Vec<_> = (0..1000u32)
        .map(|it| endpoint((0xc0a8_1000 + it).to_be_bytes().into(), "n9"))
        .collect();
    let headless = service("big", json!({"clusterIP": "None"}));
    cluster.api.create(&headless);
    cluster.api.create(&slice("big", &endpoints));
    let big = "big.default.svc.cluster.local";
    eventually(1000, || short(world, &client, big).len());
    let costly = move |_| question(&format!("_tcp._tcp.{big}"), 33);
    during_flood(&greedy, costly, || {
        // Each query of dig's has a new cookie, so none is answered from the response cache.
        for _ in 0..20 {
            assert_eq!(short(world, &client, API_NAME), ["10.96.0.1"]);
        }
    });
}

fn held_connections_keep_no_other_pod_from_tcp(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let client = cluster.pod(0, "client", "");
    let over_tcp = || short(world, &client, &format!("+tcp {API_NAME}"));
    eventually(["10.96.0.1"], over_tcp);
    // Together they ask for more than the server has.
    let mut held = Vec::new();
    for number in 0..5 {
        let greedy = cluster.pod(0, &format!("greedy{number}"), "");
        let connect = || [(); 140].map(|()| TcpStream::connect(server()).unwrap());
        held.push((greedy.namespace.run(connect).unwrap(), greedy));
        for mut stream in held.iter().flat_map(|(streams, _)| streams) {
            let _ = stream.write_all(&framed(&question(API_NAME, 1)));
        }
        assert_eq!(over_tcp(), ["10.96.0.1"]);
    }
}

fn a_client_that_never_reads_holds_little_and_is_closed(world: &World) {
    let (cluster, client) = behind(world, |asked| Some(asked.addresses(1, 250)));
    let connect = || TcpStream::connect(server()).unwrap();
    let mut stream = client.namespace.run(connect).unwrap();
    // The replies would take 4 MB.
    let queries = framed(&question("a.example", 1)).repeat(1000);
    stream.write_all(&queries).unwrap();
    let mut most = 0;
    eventually(true, || {
        let line = cluster.sh(0, "ss -Htn state established sport = :53");
        let unsent = line.split_whitespace().nth(1);
        most = most.max(unsent.map_or(0, |bytes| bytes.parse().unwrap()));
        most > 0 && unsent.is_none()
    });
    assert!(most < 200_000, "the kernel held {most} bytes");
    assert_eq!(
        short(world, &client, &format!("+tcp {API_NAME}")),
        ["10.96.0.1"]
    );
}

fn an_unanswered_name_does_not_move_the_first_upstream_back(world: &World) {
    scripted(&world.host("first", 30), all_but_dead_names);
    scripted(&world.outside(), |asked| Some(asked.addresses(2, 2)));
    let cluster = Cluster::start(world, 1, "--dns-upstream 203.0.113.30,203.0.113.250");
    let client = cluster.pod(0, "client", "");
    assert!(dig(world, &client, "+time=9 dead.example").contains("192.0.2.2"));
    assert_eq!(short(world, &client, "site.example"), ["192.0.2.1"]);
    assert!(!cluster.status(0).to_string().contains("does not answer"));
}

fn a_pipelined_query_does_not_wait_for_the_one_before(world: &World) {
    let (_cluster, client) = behind(world, all_but_dead_names);
    let mut stream = (client.namespace.run(|| TcpStream::connect(server())))
        .unwrap()
        .unwrap();
    for (id, name) in [(1, "dead.example"), (2, "a.example"), (3, API_NAME)] {
        let mut query = question(name, 1);
        query[1] = id;
        stream.write_all(&framed(&query)).unwrap();
    }
    stream.shutdown(Shutdown::Write).unwrap();
    let ids = [(); 3].map(|()| read_framed(&mut stream).unwrap()[1]);
    assert!(matches!(ids, [2, 3, 1] | [3, 2, 1]), "{ids:?}");
}
