//! Pods work whatever the host's settings, other installers and chained plugins do.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use marline_testbed::cluster::{Cluster, Node, Pod};
use marline_testbed::cni::{addresses, call, sandbox};
use marline_testbed::objects::{self, POD_PORT};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask, ask_udp, count, serve, serve_at};
use marline_testbed::{Host, PUBLIC, Run, World, eventually};
use serde_json::{Value, json};

use crate::cni::with;
use crate::services::DUAL_STACK;

tests! {
    "" => [
        forwarding_that_is_off_for_links_is_turned_on_where_pods_need_it,
        pods_work_on_a_hardened_host,
        copying_over_the_loopback_plugin_is_harmless,
        a_plugin_that_joined_the_conflist_stays,
        a_host_port_on_loopback_answers_only_the_node,
    ],
    "/usr/lib/cni/tuning" => [a_pod_whose_mac_is_changed_finds_its_gateway],
    "/usr/lib/cni/sbr iptables" => [the_usual_plugins_chain_after_marline],
}

const INSTALL: &str = "--cni-bin-dir cni/bin --cni-conf-dir cni/conf";

/// Runs ADD of marline on the first node, and then of each of the reference `plugins`. Returns the
/// last result too.
fn chain(cluster: &Cluster, host: Host, plugins: &[Value]) -> (Pod, Value) {
    let (world, node) = (cluster.world, &cluster.nodes[0]);
    let config = with(cluster, json!({"cniVersion": "1.0.0"}));
    let mut added = call(&world.marline, node, "ADD", &host, &config, &[]);
    for plugin in plugins {
        let mut config = with(cluster, plugin.clone());
        config["cniVersion"] = "1.0.0".into();
        config["dataDir"] = json!(world.path("data"));
        config["prevResult"] = added.json();
        let program = Path::new("/usr/lib/cni").join(plugin["type"].as_str().unwrap());
        added = call(&program, node, "ADD", &host, &config, &[]);
        assert_eq!(added.code, 0, "{plugin}: {added:?}");
    }
    let pod = Pod {
        addresses: addresses(&added),
        server: Some(serve(&host, POD_PORT)),
        host,
    };
    (pod, added.json())
}

#[track_caller]
fn assert_reaches(from: &Host, to: &Pod) {
    for address in &to.addresses {
        eventually(to.name.as_str(), || {
            ask(from, (*address, POD_PORT).into()).name()
        });
    }
}

fn check(cluster: &Cluster, pod: &Pod, result: &Value) -> String {
    let config = with(
        cluster,
        json!({"cniVersion": "1.0.0", "prevResult": result}),
    );
    call(
        &cluster.world.marline,
        &cluster.nodes[0],
        "CHECK",
        pod,
        &config,
        &[],
    )
    .stdout
}

fn a_pod_whose_mac_is_changed_finds_its_gateway(world: &World) {
    let mut cluster = Cluster::start(world, 1, DUAL_STACK);
    // Neither of these may be what the answer to the pod's ARP request depends on.
    cluster.sh(
        0,
        "ip route del default; sysctl -q net.ipv4.conf.all.arp_ignore=2",
    );
    let other = cluster.pod(0, "other", "");
    let tuning = json!({"type": "tuning", "mac": "02:00:00:00:00:07"});
    let (pod, result) = chain(&cluster, sandbox("tuned"), &[tuning]);
    assert_reaches(&pod, &other);
    assert_reaches(&other, &pod);
    assert_eq!(check(&cluster, &pod, &result), "");

    // By now the node knows the pod's MAC.
    cluster.kill(0);
    world
        .shell(&pod, "ip link set eth0 address 02:00:00:00:00:08")
        .ok();
    assert_has(&cluster.sh(0, "ip -4 neigh"), &["02:00:00:00:00:08"]);
    assert_reaches(&other, &pod);
}

fn the_usual_plugins_chain_after_marline(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let other = cluster.pod(0, "other", "");
    let mappings = json!([{"hostPort": 8000, "containerPort": POD_PORT, "protocol": "tcp"}]);
    let plugins = [
        json!({"type": "tuning", "promisc": true, "sysctl": {"net.core.somaxconn": "500"}}),
        json!({"type": "bandwidth", "ingressRate": 80_000_000, "ingressBurst": 8_000_000}),
        json!({"type": "portmap", "runtimeConfig": {"portMappings": mappings}}),
        json!({"type": "firewall", "backend": "iptables"}),
        json!({"type": "sbr"}),
    ];
    let (pod, result) = chain(&cluster, sandbox("chained"), &plugins);
    assert_reaches(&other, &pod);
    assert_eq!(check(&cluster, &pod, &result), "");
    let public = SocketAddr::new(cluster.nodes[0].public, 8000);
    assert_eq!(ask(&world.outside(), public).name(), "chained");
}

fn forwarding_that_is_off_for_links_is_turned_on_where_pods_need_it(world: &World) {
    let nodes = [0, 1].map(|index| Node::new(world, index, "--encapsulation vxlan"));
    for node in &nodes {
        let settings = "sysctl -q net.ipv4.ip_forward=1 \
                        net.ipv4.conf.{default,priv0,pub0}.forwarding=0; \
                        ip link add name admin0 type veth";
        world.shell(node, settings).ok();
    }
    let cluster = Cluster::of(world, nodes.into());
    let _server = serve(&world.outside(), 80);
    let [a, b] = [cluster.pod(0, "a", ""), cluster.pod(1, "b", "")];
    let assert_connected = || {
        assert_reaches(&a, &b);
        eventually("outside", || ask(&a, (PUBLIC.v4(250), 80).into()).name());
    };
    assert_connected();
    for link in ["mln*", "marline-vxlan", "pub0"] {
        cluster.sh(
            0,
            &format!("echo 0 | tee /proc/sys/net/ipv4/conf/{link}/forwarding"),
        );
        assert_connected();
    }
    assert_eq!(
        cluster.sh(0, "sysctl -n net.ipv4.conf.admin0.forwarding"),
        "0"
    );
}

const HARDENED: &str = "sysctl -q net.ipv4.conf.{all,default}.{rp_filter=1,arp_ignore=2,\
    arp_announce=2,arp_filter=1,drop_gratuitous_arp=1,accept_local=0,route_localnet=0,\
    shared_media=0,accept_redirects=0,secure_redirects=0,send_redirects=0,accept_source_route=0} \
    net.ipv6.conf.{all,default}.{accept_ra=0,autoconf=0,accept_redirects=0,max_addresses=1,\
    router_solicitations=0} net.ipv6.conf.default.disable_ipv6=1";

fn pods_work_on_a_hardened_host(world: &World) {
    let flags = format!("{DUAL_STACK} --encapsulation vxlan");
    let nodes = [0, 1].map(|index| Node::new(world, index, &flags));
    for node in &nodes {
        world.shell(node, HARDENED).ok();
    }
    let cluster = Cluster::of(world, nodes.into());
    // A namespace inherits from the machine's first one, which a test must not change.
    let inheriting = sandbox("near");
    world.shell(&inheriting, HARDENED).ok();
    world
        .shell(&inheriting, "sysctl -q net.ipv6.conf.all.disable_ipv6=1")
        .ok();
    let (near, far) = (
        chain(&cluster, inheriting, &[]).0,
        cluster.pod(1, "far", ""),
    );
    assert_reaches(&cluster.nodes[0], &near);
    assert_reaches(&far, &near);
    assert_reaches(&near, &far);
    assert_eq!(cluster.errors(0), [""; 0]);
}

fn copying_over_the_loopback_plugin_is_harmless(world: &World) {
    // This is what the first release left.
    world.write("cni/bin/marline", "an older marline");
    std::os::unix::fs::symlink("marline", world.path("cni/bin/loopback")).unwrap();
    let mut cluster = Cluster::start(world, 1, INSTALL);
    let await_files = || eventually(true, || world.path("n1/installed-files").exists());
    await_files();
    world.write("loopback", "another loopback");
    cluster.sh(
        0,
        "cp loopback cni/bin/; cmp bin/marline cni/bin/marline; rm n1/installed-files",
    );
    cluster.restart(0);
    await_files();
    cluster.sh(0, "cmp loopback cni/bin/loopback");

    // A copy of an older marline is brought up to date, and goes with the rest.
    cluster.kill(0);
    cluster.sh(0, "cp loopback cni/bin/marline; rm n1/installed-files");
    cluster.restart(0);
    await_files();
    cluster.kill(0);
    cluster.sh(0, "cmp bin/marline cni/bin/loopback; marline reset -y");
    assert_eq!(cluster.sh(0, "ls -A cni/bin"), "");
}

fn a_plugin_that_joined_the_conflist_stays(world: &World) {
    const LIST: &str = "cni/conf/05-marline.conflist";
    let mut cluster = Cluster::start(world, 1, "--cni-conf-dir cni/conf");
    let await_files = || eventually(true, || world.path("n1/installed-files").exists());
    let read = || std::fs::read_to_string(world.path(LIST)).unwrap();
    await_files();
    let mut list: Value = serde_json::from_str(&read()).unwrap();
    let istio = json!({"type": "istio-cni", "name": "istio-cni", "ambient_enabled": true});
    list["plugins"].as_array_mut().unwrap().push(istio);
    let mut outdated = list.clone();
    outdated["plugins"][0]["stateDir"] = "/elsewhere".into();
    // A list that is right keeps even its spacing.
    for (before, after) in [
        (&list, list.to_string()),
        (&outdated, format!("{list:#}\n")),
    ] {
        world.write(LIST, before.to_string());
        cluster.sh(0, "rm n1/installed-files");
        cluster.restart(0);
        await_files();
        assert_eq!(read(), after);
    }
}

fn a_host_port_on_loopback_answers_only_the_node(world: &World) {
    let cluster = Cluster::start(world, 1, DUAL_STACK);
    let (node, target) = (
        &cluster.nodes[0],
        SocketAddr::from((Ipv4Addr::LOCALHOST, 8000)),
    );
    cluster.sh(0, "sysctl -q net.ipv4.conf.all.rp_filter=1");
    let mappings =
        [("127.0.0.1", "tcp"), ("127.0.0.1", "udp"), ("::1", "tcp")].map(|(address, protocol)| {
            json!({
                "hostPort": 8000,
                "containerPort": POD_PORT,
                "protocol": protocol,
                "hostIP": address,
            })
        });
    let object = objects::pod("web", "n1", "");
    let pod = cluster.pod_from(0, &object, json!({"portMappings": mappings}));
    assert_eq!(
        [ask(node, target).name(), ask_udp(node, target).name()],
        ["web"; 2]
    );
    assert_eq!(ask(node, (node.private, 8000).into()), Reply::Refused);
    let explained = cluster.sh(0, "marline explain 127.0.0.1:8000");
    assert_has(&explained, &["host port"]);
    let mut from_pod = cluster.on(0, "marline explain 127.0.0.1:8000 --from pod/web");
    assert_has(&from_pod.finished().stdout, &["do not answer on loopback"]);

    // The pod and a neighbour each send packets for 127.0.0.1 to the node.
    let _private = serve_at(node, (Ipv4Addr::LOCALHOST, 9000).into());
    let arrived = count(
        world,
        node,
        "prerouting",
        "iifname != lo ip daddr 127.0.0.1",
    );
    let passed = ["input", "forward"].map(|hook| {
        count(
            world,
            node,
            hook,
            "iifname != lo udp dport { 8000, 8080, 9000 }",
        )
    });
    for (sender, way) in [
        (&*pod, "169.254.1.1 dev eth0"),
        (&world.outside(), "203.0.113.11"),
    ] {
        let line = format!(
            "sysctl -q net.ipv4.conf.all.route_localnet=1; ip addr del 127.0.0.1/8 dev lo; ip \
             route add 127.0.0.1 via {way}; for port in 8000 9000; do echo > \
             /dev/udp/127.0.0.1/$port; done"
        );
        world.shell(sender, &line).ok();
    }
    eventually(4, arrived);
    assert_eq!(passed.each_ref().map(|count| count()), [0, 0]);
    cluster.remove(0, pod);
    assert_eq!(ask(node, target), Reply::Refused);
}
