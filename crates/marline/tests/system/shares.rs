//! One client gets only its share of each listener.

use std::io::{BufRead, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use marline_testbed::api::{Api, Stream, collection, next_chunk};
use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{object, service};
use marline_testbed::process::assert_has;
use marline_testbed::{Daemon, Host, PRIVATE, Run, World, eventually};
use rustix::net::RecvFlags;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::api::start;

tests! {
    "curl" => [
        idle_connections_do_not_hold_up_probes,
        connections_and_ports_leave_the_agent_descriptors,
    ],
    "" => [
        idle_connections_do_not_lock_clients_out_of_the_api,
        a_client_with_all_watches_gives_one_up,
        stalled_uploads_do_not_hold_up_writes,
    ],
}

fn hold(from: &Host, target: SocketAddr, count: usize) -> Vec<TcpStream> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let connect = |_| TcpStream::connect(target).unwrap();
    let all = || (0..count).map(connect).collect();
    from.namespace.run(all).unwrap()
}

/// Whether the server has neither answered nor closed.
fn is_waiting(socket: impl AsFd) -> bool {
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    rustix::net::recv(socket, &mut [0], flags) == Err(rustix::io::Errno::AGAIN)
}

/// Whether anything answers HTTP there.
fn answers(world: &World, from: &Host, target: SocketAddr) -> bool {
    let mut probe = world.shell(from, &format!("curl -s -m 20 {target}/healthz"));
    probe.finished().code == 0
}

fn health_check_port(api: &Api, name: &str) -> u16 {
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"});
    let created = api.create(&service(name, spec));
    created["spec"]["healthCheckNodePort"].as_u64().unwrap() as u16
}

/// The API as another host sees it.
fn api_from(world: &World, host: &Host) -> Api {
    Api::new(host, &world.path("n1/kubeconfig-peers"))
}

fn idle_connections_do_not_hold_up_probes(world: &World) {
    let cluster = Cluster::start(world, 1, "--metrics-bind-address 0.0.0.0:10249");
    let (node, greedy) = (&cluster.nodes[0], world.host("greedy", 20));
    for port in [10256, 10249, health_check_port(&cluster.api, "web")] {
        let target = SocketAddr::new(node.private, port);
        eventually(true, || answers(world, node, target));
        // The probes must not have had to wait until the first of these timed out.
        let idle = hold(&greedy, target, 70);
        assert!(answers(world, node, target) && answers(world, &greedy, target));
        assert!(is_waiting(&idle[0]), "the probe waited on port {port}");
    }
}

fn start_with_few_descriptors(world: &World, node: &Host) -> (Daemon, Api) {
    let line = "ulimit -n 256; exec marline up --cluster-network priv0";
    let daemon = world.start("n1", world.shell(node, line));
    eventually(true, || world.path("n1/kubeconfig").exists());
    (daemon, Api::new(node, &world.path("n1/kubeconfig")))
}

fn connections_and_ports_leave_the_agent_descriptors(world: &World) {
    let (node, greedy) = (world.host("n1", 11), world.host("greedy", 20));
    let (daemon, api) = start_with_few_descriptors(world, &node);
    let at = |port| SocketAddr::new(PRIVATE.v4(11), port);
    let checks = [0, 1, 2].map(|number| health_check_port(&api, &format!("web{number}")));
    eventually(true, || answers(world, &node, at(checks[2])));

    let ports = [&[6443, 10256], &checks[..]].concat();
    let idle: Vec<_> = ports
        .iter()
        .map(|port| hold(&greedy, at(*port), 100))
        .collect();
    let socket = |_| UnixStream::connect(world.path("n1/agent.sock")).unwrap();
    let silent: Vec<_> = (0..100).map(socket).collect();
    assert!(daemon.descriptors() < 160, "{}", daemon.descriptors());
    for port in [10256, checks[0]] {
        assert!(answers(world, &node, at(port)));
    }
    world.shell(&node, "marline status").ok();
    assert!(!daemon.log().contains("Too many open files"));
    drop((idle, silent));

    for number in 3..129 {
        health_check_port(&api, &format!("web{number}"));
    }
    eventually(true, || daemon.log().contains("hard limit on open files"));
    assert!(answers(world, &node, at(10256)));
    assert!(!daemon.log().contains("Too many open files"));
}

fn idle_connections_do_not_lock_clients_out_of_the_api(world: &World) {
    let (_daemon, local) = start(world, "n1", 11, "");
    let (node, greedy) = (Host::open("n1").unwrap(), world.host("greedy", 20));
    let path = collection("Service", "default");
    let (_, mut watch) = local.stream(&format!("{path}?watch=1&fieldSelector=metadata.name%3Da"));

    // Any user of the machine can dial the loopback address, which the agent of `up` uses too.
    let _idle = hold(&node, ([127, 0, 0, 1], 6443).into(), 450);
    local.create(&service("a", json!({})));
    assert_has(&event(&mut watch).to_string(), &["ADDED"]);

    let _idle = hold(&greedy, SocketAddr::new(PRIVATE.v4(11), 6443), 450);
    let peer = world.host("n2", 12);
    api_from(world, &peer).create(&service("b", json!({})));

    let greedy = api_from(world, &greedy);
    let _authenticated: Vec<_> = (0..450).map(|_| greedy.stream("/healthz")).collect();
    api_from(world, &peer).create(&service("c", json!({})));
}

fn event(watch: &mut Stream) -> Value {
    serde_json::from_slice(&next_chunk(watch).unwrap()).unwrap()
}

fn a_client_with_all_watches_gives_one_up(world: &World) {
    let (_daemon, greedy) = start(world, "n1", 11, "");
    let path = collection("NetworkPolicy", "default") + "?watch=1";
    let mut all: Vec<_> = (0..300).map(|_| greedy.stream(&path).1).collect();
    assert_eq!(greedy.stream(&path).0, 429);

    let (code, mut watch) = api_from(world, &world.host("n2", 12)).stream(&path);
    assert_eq!(code, 200);
    assert_eq!(event(&mut all[0])["object"]["code"], 429);
    assert_eq!(greedy.stream(&path).0, 429);
    greedy.create(&object("NetworkPolicy", "a", json!({"podSelector": {}})));
    for watch in [&mut watch, &mut all[1]] {
        assert_eq!(event(watch)["type"], "ADDED");
    }
}

/// Announces the largest body, and sends none of it.
fn stall(api: &Api) -> Stream {
    let (_, mut stream) = api.stream("/healthz");
    stream.read_exact(&mut [0; "ok".len()]).unwrap();
    let head = format!(
        "POST {} HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer {}\r\nExpect: 100-continue\r\n\
         Content-Length: {}\r\n\r\n",
        collection("Service", "default"),
        api.token,
        3 << 20
    );
    stream.get_mut().write_all(head.as_bytes()).unwrap();
    stream
}

/// Returns once the server waits for the body.
fn stall_while_read(api: &Api) -> Stream {
    let mut stream = stall(api);
    let lines: Vec<_> = (&mut stream).lines().take(2).map(Result::unwrap).collect();
    assert_eq!(lines, ["HTTP/1.1 100 Continue", ""]);
    stream
}

fn stalled_uploads_do_not_hold_up_writes(world: &World) {
    let (_daemon, greedy) = start(world, "n1", 11, "");
    let first = [(); 2].map(|()| stall_while_read(&greedy));
    let _more = [(); 8].map(|()| stall(&greedy));
    greedy.create(&service("small", json!({})));
    assert!(is_waiting(&first[0].get_ref().sock), "the write waited");

    let mut large = service("large", json!({}));
    large["metadata"]["annotations"] = json!({"note": "x".repeat(200_000)});
    api_from(world, &world.host("n2", 12)).create(&large);
    assert!(is_waiting(&first[1].get_ref().sock), "the write waited");
}
