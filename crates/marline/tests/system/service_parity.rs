//! What kube-proxy does for Services, apart from its rules, and what Services' owners are told.

use std::io::Read;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use marline_testbed::cluster::{Cluster, Node};
use marline_testbed::objects::{address, cluster_port, node_port, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask, ask_udp};
use marline_testbed::{Host, PRIVATE, PUBLIC, World, eventually};
use serde_json::json;

use crate::services::DUAL_STACK;

tests! {
    "conntrack" => [a_half_closed_connection_is_tracked_for_an_hour],
    "kubectl" => [describe_shows_that_a_service_has_lost_its_address],
    "" => [
        a_pod_reaches_another_nodes_port_under_the_local_policy,
        every_bad_service_gets_its_event_at_a_start,
        the_conntrack_flags_count_but_never_reach_out_of_a_namespace,
    ],
}

const SLOW_PORT: u16 = 9000;

/// Returns both ends, once the server has seen the client's FIN.
fn half_close(from: &Host, target: SocketAddr, listener: &TcpListener) -> [TcpStream; 2] {
    let mut client = None;
    eventually(true, || {
        let dial = || TcpStream::connect_timeout(&target, Duration::from_secs(5));
        client = from.namespace.run(dial).unwrap().ok();
        client.is_some()
    });
    let (client, (mut server, _)) = (client.unwrap(), listener.accept().unwrap());
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    [client, server]
}

fn a_half_closed_connection_is_tracked_for_an_hour(world: &World) {
    // The first node runs `up`, and the second `agent`.
    let cluster = Cluster::start(world, 2, "");
    let (server, outside) = (cluster.pod(0, "web", "app=web"), world.outside());
    let client = cluster.pod(1, "client", "");
    let listen = |host: &Host| {
        let bind = || TcpListener::bind(("0.0.0.0", SLOW_PORT)).unwrap();
        host.namespace.run(bind).unwrap()
    };
    let (in_pod, beyond) = (listen(&server), listen(&outside));
    let ports = json!([{"port": 80, "targetPort": SLOW_PORT}]);
    let spec = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": ports});
    let stored = cluster.api.create(&service("web", spec));
    for (node, from, target, listener) in [
        (1, &client.host, cluster_port(&stored), &in_pod),
        (0, &outside, node_port(&stored, PUBLIC.v4(11)), &in_pod),
        (1, &client.host, (PUBLIC.v4(250), SLOW_PORT).into(), &beyond),
    ] {
        let _ends = half_close(from, target, listener);
        let list = format!("conntrack -L -p tcp --state CLOSE_WAIT -d {}", target.ip());
        let mut seconds = None;
        eventually(true, || {
            let entry = cluster.sh(node, &list);
            seconds = entry.split_whitespace().nth(2).map(str::parse::<u32>);
            seconds.is_some()
        });
        let seconds = seconds.unwrap().unwrap();
        assert!(seconds > 3500, "{target} is forgotten in {seconds} s");
    }
}

fn the_conntrack_flags_count_but_never_reach_out_of_a_namespace(world: &World) {
    let flags = "--conntrack-min 4000000 --conntrack-tcp-timeout-close-wait 0 \
                 --conntrack-udp-timeout 45s";
    let cluster = Cluster::start(world, 1, flags);
    let read = "sysctl -n net.netfilter.nf_conntrack_{tcp_timeout_{established,close_wait},\
                udp_timeout} | xargs";
    assert_eq!(cluster.sh(0, read), "86400 60 45");
    // A user namespace may not set these, so an attempt would show as a warning.
    let log = cluster.nodes[0].log();
    assert!(
        !log.contains("conntrack_max") && !log.contains("buckets"),
        "{log}"
    );
}

fn a_pod_reaches_another_nodes_port_under_the_local_policy(world: &World) {
    let flags = format!("{DUAL_STACK} --encapsulation vxlan");
    let cluster = Cluster::start(world, 3, &flags);
    let (client, own) = (cluster.pod(0, "client", ""), cluster.pod(1, "own", ""));
    for node in 0..3 {
        let name = format!("web{node}");
        let _server = cluster.pod(node, &name, &format!("app={name}"));
        let spec = json!({
            "type": "NodePort",
            "selector": {"app": name},
            "externalTrafficPolicy": "Local",
            "ipFamilyPolicy": "RequireDualStack",
        });
        let stored = cluster.api.create(&service(&name, spec));
        for (family, n2) in [PRIVATE.v4(12), PRIVATE.v6(12)].into_iter().enumerate() {
            let target = node_port(&stored, n2);
            // The source is kept wherever the reply passes n2 by itself.
            eventually(Reply::From(name.clone(), own.addresses[family]), || {
                ask(&own, target)
            });
            let source = if node == 1 {
                client.addresses[family]
            } else {
                n2
            };
            for ask in [ask, ask_udp] {
                eventually(Reply::From(name.clone(), source), || ask(&client, target));
            }
        }
        let target = node_port(&stored, PRIVATE.v4(12));
        let path = cluster.sh(0, &format!("marline explain {target} --from pod/client"));
        assert_eq!(path.contains("the source is kept"), node == 1, "{path}");
    }
}

fn describe_shows_that_a_service_has_lost_its_address(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let claim = |name| {
        let spec = json!({"externalIPs": ["198.51.100.1"]});
        address(&cluster.api.create(&service(name, spec))["spec"]["clusterIP"])
    };
    claim("first");
    // An Event is about one incarnation of a name.
    for _ in 0..2 {
        claim("second");
        let describe = || cluster.sh(0, "kubectl describe service second");
        eventually(true, || describe().contains("AddressInUse"));
        assert_has(&describe(), &["belongs to Service default/first"]);
        cluster.api.delete("Service", "second");
    }
}

fn every_bad_service_gets_its_event_at_a_start(world: &World) {
    const SERVICES: usize = 30;
    // Only the second node watches Services.
    let nodes = [(0, "--without services,dns"), (1, "")];
    let nodes = nodes.map(|(index, flags)| Node::new(world, index, flags));
    let mut cluster = Cluster::of(world, nodes.into());
    cluster.kill(1);
    let uids: Vec<_> = (0..SERVICES)
        .map(|number| {
            let spec = json!({"externalIPs": ["2001:db8::1"]});
            let stored = cluster.api.create(&service(&format!("s{number}"), spec));
            stored["metadata"]["uid"].clone()
        })
        .collect();
    cluster.restart(1);
    eventually(SERVICES, || {
        let events = cluster.api.list("Event", "default");
        let has_event =
            |uid: &&serde_json::Value| events.iter().any(|it| it["involvedObject"]["uid"] == **uid);
        uids.iter().filter(has_event).count()
    });
}
