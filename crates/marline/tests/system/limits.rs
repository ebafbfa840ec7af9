//! Input that is too large, too much, or nonsense.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use marline_testbed::api::{JSON, collection};
use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{self, object, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::udp_socket;
use marline_testbed::{Run, World, eventually};
use serde_json::{Value, json};

use crate::api::start;
use crate::dns::{dig, question, short};

tests! {
    "" => [
        oversized_requests_are_refused_under_a_memory_cap,
        mangled_requests_never_stop_the_server,
        strangers_cannot_use_up_the_apis_connections,
    ],
    "dig" => [dns_turns_away_what_it_has_no_room_for],
    "root" => [the_agents_socket_takes_only_roots_short_messages],
}

fn oversized_requests_are_refused_under_a_memory_cap(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let path = collection("Service", "default");
    let laughs: String = (1..30)
        .map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1))
        .collect();
    for (content_type, body, code, words) in [
        (JSON, " ".repeat((3 << 20) + 1), 413, "limit is 3145728"),
        (JSON, "[".repeat(1 << 20), 400, "deep"),
        (JSON, format!("[{}0]", "0,".repeat(1 << 20)), 400, "values"),
        ("application/yaml", format!("a0: &a0 x\n{laughs}"), 400, ""),
        ("application/yaml", "- ".repeat(100_000), 400, ""),
    ] {
        let (found, status) = api
            .try_send("POST", &path, content_type, body.as_bytes())
            .unwrap();
        assert!(
            found == code && status["message"].as_str().unwrap().contains(words),
            "{status}"
        );
    }
    let watch = |query: &str| api.stream(&format!("{path}?watch=1&{query}"));
    let single: Vec<_> = (0..201)
        .map(|_| watch("fieldSelector=metadata.name%3Da"))
        .collect();
    let whole: Vec<_> = (0..101).map(|_| watch("")).collect();
    assert_eq!(
        [single[199].0, single[200].0, whole[99].0, whole[100].0],
        [200, 429, 200, 429]
    );
    api.create(&service("a", json!({})));
}

/// Replaces one part of `value`, somewhere, with something of another shape.
pub fn mangle(random: &mut fastrand::Rng, value: &mut Value) {
    let parts: Vec<_> = match value {
        Value::Object(map) => map.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(parts) {
        Some(part) if random.u8(0..5) > 0 => mangle(random, part),
        _ => {
            let odd = [
                json!(null),
                json!(""),
                json!("é/é"),
                json!(-1),
                json!(1u64 << 63),
                json!(1.5),
                json!(true),
                json!([]),
                json!([null, 1]),
                json!({}),
                json!({"": {"": 1}}),
                json!({"$patch": "delete"}),
                json!([{"$patch": "replace"}]),
                json!({"$setElementOrder/ports": 1}),
            ];
            *value = random.choice(odd).unwrap();
        }
    }
}

/// One valid object of each kind.
fn samples() -> [Value; 7] {
    let mut pod = objects::pod("a", "n1", "app=a");
    pod["status"] = objects::running(&[[10, 1, 0, 1].into()])["status"].take();
    let mut endpoints = object("Endpoints", "b", Value::Null);
    endpoints["subsets"] = json!([{"addresses": [{"ip": "10.1.0.1"}], "ports": [{"port": 1}]}]);
    let policy = json!({
        "podSelector": {"matchExpressions": [{"key": "a", "operator": "In", "values": ["b"]}]},
        "ingress": [{
            "from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}}],
            "ports": [{"port": 1, "endPort": 2}],
        }],
    });
    [
        service(
            "a",
            json!({
                "type": "LoadBalancer",
                "selector": {"app": "a"},
                "sessionAffinity": "ClientIP",
                "externalTrafficPolicy": "Local",
                "ipFamilies": ["IPv4"],
            }),
        ),
        objects::slice("a", &[objects::endpoint([10, 1, 0, 1].into(), "n1")]),
        object("NetworkPolicy", "a", policy),
        object(
            "AddressPool",
            "a",
            json!({"cidr": "10.1.0.0/16", "blockSize": 26}),
        ),
        object("Node", "a", json!({"podCIDR": "10.1.0.0/24"})),
        pod,
        endpoints,
    ]
}

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const PROTOBUF_SERVICE: &[u8] = b"k8s\0\x0a\x0d\x0a\x02v1\x12\x07Service\
    \x12\x12\x0a\x03\x0a\x01p\x12\x0b\x0a\x09\x18\x50\x22\x05\x08\x01\x1a\x01x";

fn random_selector(random: &mut fastrand::Rng) -> String {
    let pieces = [
        "a", "!", "%3D", "(", ")", ",", "+in+", "%C3%A9", "%5C", "%", "%3E", "1",
    ];
    (0..random.u8(0..9))
        .map(|_| random.choice(pieces).unwrap())
        .collect()
}

/// Returns a method, a path and a content type. For protobuf it replaces `bytes`.
fn random_request(
    random: &mut fastrand::Rng,
    kind: &str,
    path: String,
    bytes: &mut Vec<u8>,
) -> (&'static str, String, &'static str) {
    match random.u8(0..9) {
        0 => ("POST", collection(kind, "default"), JSON),
        1 => ("PUT", path, JSON),
        2 => ("PATCH", path, "application/strategic-merge-patch+json"),
        3 => ("PATCH", path + "/status", "application/merge-patch+json"),
        4 | 5 => (
            "PATCH",
            format!("{path}?fieldManager=m{}&force=true", random.u8(0..2)),
            "application/apply-patch+yaml",
        ),
        6 => ("DELETE", path, JSON),
        7 => {
            let selector = random_selector(random);
            (
                "GET",
                format!(
                    "{}?{}Selector={selector}",
                    collection(kind, "default"),
                    random.choice(["label", "field"]).unwrap()
                ),
                JSON,
            )
        }
        _ => {
            *bytes = PROTOBUF_SERVICE.to_vec();
            for byte in bytes {
                if random.u8(0..16) == 0 {
                    *byte = random.u8(..);
                }
            }
            ("POST", collection(kind, "default"), PROTOBUF)
        }
    }
}

fn mangled_requests_never_stop_the_server(world: &World) {
    let (daemon, api) = start(world, "n1", 11, "");
    let samples = samples();
    let created = api.try_send(
        "POST",
        &collection("Service", "default"),
        PROTOBUF,
        PROTOBUF_SERVICE,
    );
    assert_eq!(created.unwrap().0, 201);
    let mut random = fastrand::Rng::with_seed(8);
    for round in 0..6000 {
        let sample = random.choice(&samples).unwrap();
        let (kind, mut body) = (sample["kind"].as_str().unwrap(), sample.clone());
        let path = marline_testbed::api::path(kind, sample["metadata"]["name"].as_str().unwrap());
        if round % 3 == 0 {
            body = Some(api.get(kind, sample["metadata"]["name"].as_str().unwrap()))
                .filter(|stored| !stored.is_null())
                .unwrap_or(body);
        }
        for _ in 0..random.u8(0..3) {
            mangle(&mut random, &mut body);
        }
        let mut bytes = body.to_string().into_bytes();
        let (method, path, content_type) = random_request(&mut random, kind, path, &mut bytes);
        let answer = api.try_send(
            method,
            &path,
            content_type,
            if method == "GET" { b"" } else { &bytes },
        );
        assert!(
            answer.is_ok() && !daemon.log().contains("panicked"),
            "{method} {path} {content_type} {}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

fn strangers_cannot_use_up_the_apis_connections(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let connect = |_| TcpStream::connect("10.68.48.11:6443").unwrap();
    let mut open: Vec<_> = (0..401).map(connect).collect();
    open[0]
        .set_read_timeout(Some(Duration::from_secs(5)))
        .unwrap();
    assert_eq!(open[0].read(&mut [0]).unwrap(), 0);
    open[1].set_nonblocking(true).unwrap();
    assert_eq!(
        open[1].read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    api.create(&service("a", json!({})));
}

fn dns_turns_away_what_it_has_no_room_for(world: &World) {
    let outside = world.outside();
    let _silent = outside
        .namespace
        .run(|| std::net::UdpSocket::bind("0.0.0.0:53").unwrap());
    let cluster = Cluster::start(world, 1, "--dns-upstream 203.0.113.250");
    let (client, server) = (cluster.pod(0, "client", ""), ([10, 96, 0, 10], 53).into());
    let descriptors = || cluster.nodes[0].daemon.as_ref().unwrap().descriptors();
    let before = descriptors();
    let socket = udp_socket(&client, server);
    for number in 0..1000 {
        socket
            .send(&question(&format!("n{number}.example"), 1))
            .unwrap();
    }
    let connect = || {
        (0..300)
            .map(|_| TcpStream::connect(server).unwrap())
            .collect::<Vec<_>>()
    };
    let mut open = client.namespace.run(connect).unwrap();
    assert_eq!(
        short(world, &client, "kubernetes.default.svc.cluster.local"),
        ["10.96.0.1"]
    );
    assert!(
        descriptors() <= before + 256 + 128 + 8,
        "{before}, then {}",
        descriptors()
    );

    open[0].write_all(&5000u16.to_be_bytes()).unwrap();
    assert_eq!(open[0].read(&mut [0]).unwrap_or(0), 0);
    drop(open);
    assert_has(
        &dig(world, &client, "+tcp +time=9 a.example"),
        &["SERVFAIL"],
    );
    eventually(true, || descriptors() <= before + 8);
}

fn the_agents_socket_takes_only_roots_short_messages(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let mut stream = UnixStream::connect(world.path("n1/agent.sock")).unwrap();
    stream.write_all(&vec![b' '; 1 << 20]).unwrap();
    assert_has(
        &std::io::read_to_string(stream).unwrap(),
        &["may have 1048576 bytes"],
    );

    // Even where someone has opened the folder and the socket to all.
    world.write("config", cluster.cni_config(0).to_string());
    cluster.sh(
        0,
        "cp $(command -v marline) plugin; chmod a+rx . n1; chmod a+rw n1/agent.sock",
    );
    let status = |user: u32| {
        let line = format!("CNI_COMMAND=STATUS setpriv --reuid {user} ./plugin < config");
        cluster.on(0, &line).finished()
    };
    assert_eq!(status(0).code, 0);
    assert_has(&status(65534).stdout, &["the agent did not answer"]);
}
