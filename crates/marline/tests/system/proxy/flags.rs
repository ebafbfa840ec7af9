//! `marline proxy` takes what the real kube-proxy takes.

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{cluster_port, node_port, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask};
use marline_testbed::{Daemon, Run, World, eventually};
use serde_json::json;

use super::rig::COMMON;

tests! {
    "kube-proxy" => [
        every_flag_in_kube_proxys_help_is_taken,
        the_file_that_kube_proxy_writes_is_taken,
    ],
    "" => [
        a_repeated_list_adds_up,
        a_boolean_may_be_a_digit,
        init_only_sets_the_sysctls_and_exits,
    ],
}

/// A flag of kube-proxy's help with a value that it takes, unless the flag ends the program.
fn with_value(line: &str) -> Option<String> {
    let line = line.trim_start().trim_start_matches("-v, ");
    let usage = line.strip_prefix("--")?.split("  ").next()?;
    let (name, kind) = usage.split_once(' ').unwrap_or((usage, ""));
    let value = match (name, kind) {
        ("version" | "write-config-to" | "config" | "kubeconfig", _) => return None,
        ("cleanup" | "init-only", _) => "False",
        ("detect-local-mode", _) => "ClusterCIDR",
        ("proxy-mode", _) => "nftables",
        ("logging-format", _) => "json",
        ("ipvs-scheduler", _) => "lc",
        ("feature-gates", _) => "AllAlpha=false",
        ("conntrack-max-per-core", _) | (_, "quantity") => "0",
        ("cluster-cidr", _) | (_, "strings") => "10.0.0.0/8",
        (_, "") => "T",
        (_, "duration") => "1m30.5s",
        (_, "int32" | "float32" | "Level") => "1",
        (_, "ip" | "ipport") => "127.0.0.1",
        _ => "",
    };
    Some(format!("--{name}={value}"))
}

fn every_flag_in_kube_proxys_help_is_taken(world: &World) {
    let host = world.host("n1", 11);
    let help = world.shell(&host, "kube-proxy --help").ok();
    let mut flags: Vec<_> = help.lines().filter_map(with_value).collect();
    assert!(flags.len() > 50, "{flags:?}");
    // The help leaves out the deprecated ones.
    flags.push("--healthz-port=1 --metrics-port=0 --proxy-port-range=1-2".to_owned());
    // Every setting is checked before the kubeconfig is opened.
    let line = format!("marline proxy {} --kubeconfig absent", flags.join(" "));
    world.shell(&host, &line).fails_with(&["absent"]);
    world.shell(&host, "marline proxy --version=raw").ok();
}

/// Starts the proxy beside the first node's agent, and waits until it is ready.
fn start(cluster: &Cluster, flags: &str) -> Daemon {
    let line = format!("exec marline proxy --kubeconfig n1/kubeconfig {COMMON} {flags}");
    let mut proxy = cluster.world.start("proxy", cluster.on(0, &line));
    eventually(true, || {
        assert!(!proxy.has_ended(), "{}", proxy.log());
        proxy.log().contains("is ready")
    });
    proxy
}

fn the_file_that_kube_proxy_writes_is_taken(world: &World) {
    let cluster = Cluster::start(world, 1, "--without services");
    cluster.sh(0, "kube-proxy --ipvs-scheduler lc --write-config-to config");
    let proxy = start(&cluster, "--config config");
    assert_has(&proxy.log(), &["localhostNodePorts", "ipvs-scheduler"]);
    let pod = cluster.pod(0, "web", "app=web");
    let spec = json!({"selector": {"app": "web"}});
    let target = cluster_port(&cluster.api.create(&service("web", spec)));
    eventually("web", || ask(&pod, target).name());
}

fn a_repeated_list_adds_up(world: &World) {
    let cluster = Cluster::start(world, 1, "--without services");
    let node = &cluster.nodes[0];
    let addresses = [node.public, node.private];
    let flags = addresses.map(|address| format!("--nodeport-addresses {address}/32"));
    let _proxy = start(&cluster, &flags.join(" "));
    let (_server, client) = (cluster.pod(0, "web", "app=web"), world.host("client", 20));
    let spec = json!({"type": "NodePort", "selector": {"app": "web"}});
    let stored = cluster.api.create(&service("web", spec));
    for address in addresses {
        eventually("web", || ask(&client, node_port(&stored, address)).name());
    }
}

fn a_boolean_may_be_a_digit(world: &World) {
    let cluster = Cluster::start(world, 1, "--without services");
    let _proxy = start(&cluster, "--masquerade-all=1");
    let (_server, client) = (
        cluster.pod(0, "web", "app=web"),
        cluster.pod(0, "client", ""),
    );
    let spec = json!({"selector": {"app": "web"}});
    let target = cluster_port(&cluster.api.create(&service("web", spec)));
    eventually(
        true,
        || matches!(ask(&client, target), Reply::From(_, source) if source != client.ip()),
    );
}

fn init_only_sets_the_sysctls_and_exits(world: &World) {
    let line = format!(
        "marline proxy --init-only {COMMON}; sysctl -n \
         net.netfilter.nf_conntrack_tcp_timeout_close_wait"
    );
    assert_eq!(world.shell(&world.host("n1", 11), &line).ok(), "3600");
}
