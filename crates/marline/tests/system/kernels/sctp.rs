//! Whole associations between the kernel's own SCTP sockets.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{POD_PORT, address, node_port, object, service};
use marline_testbed::traffic::echoes;
use marline_testbed::{Host, OUTSIDE, PRIVATE, PUBLIC, World, eventually};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketType, ipproto};
use serde_json::json;

use crate::services::DUAL_STACK;

tests! { "guest root" => [an_association_passes_a_service_the_tunnel_and_policy] }

/// Many packets, so that the kernel sends them in batches and leaves their checksums to the link.
const LONG_MESSAGE: usize = 60_000;

/// A one-to-one socket, which takes the same calls as one of TCP. It is bound to one address,
/// since an endpoint otherwise announces all that it has, and NAT does not translate that list.
fn bound_socket(host: &Host, local: SocketAddr) -> OwnedFd {
    let family = match local {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = rustix::net::SocketFlags::CLOEXEC;
    let open = || rustix::net::socket_with(family, SocketType::STREAM, flags, Some(ipproto::SCTP));
    let socket = host.namespace.run(open).unwrap().unwrap();
    rustix::net::bind(&socket, &local).unwrap();
    socket
}

/// Tells each client its address, and then echoes.
fn serve(host: &Host, address: IpAddr) {
    let socket = bound_socket(host, (address, POD_PORT).into());
    rustix::net::listen(&socket, 16).unwrap();
    let listener = TcpListener::from(socket);
    std::thread::spawn(move || {
        while let Ok((mut stream, client)) = listener.accept() {
            let _ = stream.write_all(format!("{}\n", client.ip()).as_bytes());
            std::thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

struct Association {
    stream: TcpStream,
    /// The client's address as the server saw it.
    seen_as: IpAddr,
}

fn associate(from: &Host, local: IpAddr, target: SocketAddr) -> Option<Association> {
    let socket = bound_socket(from, (local, 0).into());
    for (direction, seconds) in [(Timeout::Send, 1), (Timeout::Recv, 5)] {
        set_socket_timeout(&socket, direction, Some(Duration::from_secs(seconds))).unwrap();
    }
    rustix::net::connect(&socket, &target).ok()?;
    let (stream, mut line) = (TcpStream::from(socket), String::new());
    BufReader::new(&stream).read_line(&mut line).ok()?;
    let seen_as = line.trim().parse().ok()?;
    Some(Association { stream, seen_as })
}

#[track_caller]
fn await_association(from: &Host, local: IpAddr, target: SocketAddr) -> Association {
    let mut found = None;
    eventually((target, true), || {
        found = associate(from, local, target);
        (target, found.is_some())
    });
    let found = found.unwrap();
    assert!(echoes(&found.stream, LONG_MESSAGE), "{local} to {target}");
    found
}

fn an_association_passes_a_service_the_tunnel_and_policy(world: &World) {
    let mut cluster = Cluster::start(world, 2, &format!("{DUAL_STACK} --encapsulation vxlan"));
    let (client, server) = (
        cluster.pod(0, "client", ""),
        cluster.pod(1, "web", "app=web"),
    );
    let spec = json!({
        "type": "NodePort",
        "ipFamilyPolicy": "RequireDualStack",
        "selector": {"app": "web"},
        "ports": [{"protocol": "SCTP", "port": 80, "targetPort": POD_PORT}],
    });
    let stored = cluster.api.create(&service("web", spec));
    let inner = [0, 1].map(|family| (address(&stored["spec"]["clusterIPs"][family]), 80).into());
    let mut held = Vec::new();
    for (family, [private, public, outside]) in [
        [PRIVATE.v4(11), PUBLIC.v4(11), PUBLIC.v4(OUTSIDE)],
        [PRIVATE.v6(11), PUBLIC.v6(11), PUBLIC.v6(OUTSIDE)],
    ]
    .into_iter()
    .enumerate()
    {
        serve(&server, server.addresses[family]);
        let from_pod = await_association(&client, client.addresses[family], inner[family]);
        assert_eq!(from_pod.seen_as, client.addresses[family]);
        held.extend([
            from_pod,
            await_association(&server, server.addresses[family], inner[family]),
            await_association(&cluster.nodes[0], private, inner[family]),
            await_association(&world.outside(), outside, node_port(&stored, public)),
        ]);
    }
    cluster.restart(0);
    for association in &held {
        assert!(echoes(&association.stream, 100), "{:?}", association.stream);
    }
    for (protocol, admitted) in [("TCP", false), ("SCTP", true)] {
        let rule = json!({"ports": [{"protocol": protocol, "port": POD_PORT}]});
        let spec = json!({"podSelector": {}, "ingress": [rule]});
        cluster.api.put(&object("NetworkPolicy", "only", spec));
        eventually([admitted; 2], || {
            [0, 1]
                .map(|family| associate(&client, client.addresses[family], inner[family]).is_some())
        });
    }
}
