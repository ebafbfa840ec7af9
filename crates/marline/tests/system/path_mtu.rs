//! What a node's kernel learns when a packet is too large for the tunnel.

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{cluster_port, service};
use marline_testbed::traffic::{ask, udp_socket};
use marline_testbed::{World, eventually};
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};
use serde_json::json;

tests! { "" => [a_learned_path_mtu_is_no_network_of_the_host] }

fn a_learned_path_mtu_is_no_network_of_the_host(world: &World) {
    let mut cluster = Cluster::start(world, 2, "--encapsulation vxlan");
    let _server = cluster.pod(1, "web", "app=web");
    let spec = json!({"selector": {"app": "web"}});
    let target = cluster_port(&cluster.api.create(&service("web", spec)));
    eventually("web", || ask(&cluster.nodes[0], target).name());

    // It fits the route to the ClusterIP, but not the tunnel that DNAT then sends it to.
    let socket = udp_socket(&cluster.nodes[0], target);
    set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO).unwrap();
    eventually(true, || {
        let _ = socket.send(&[0; 1460]);
        let learned = cluster.sh(0, "ip route show cache");
        learned.contains(&target.ip().to_string())
    });

    cluster.restart(0);
    assert_eq!(ask(&cluster.nodes[0], target).name(), "web");
    assert_eq!(cluster.errors(0), [""; 0]);
}
