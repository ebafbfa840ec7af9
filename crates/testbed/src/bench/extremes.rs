//! The CPU time of `marline proxy` for Services that are very large in one way or another.

use std::net::{IpAddr, Ipv4Addr};
use std::thread::sleep;
use std::time::Duration;

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{service, wide_service};
use marline_testbed::{Daemon, Host, World, within};
use serde_json::{Value, json};

use crate::report::{heading, median, milliseconds, row};

const PATIENCE: u64 = 600;

fn start(cluster: &Cluster, host: &Host, name: &str) -> Daemon {
    let line = "exec marline proxy --kubeconfig n1/kubeconfig-peers --hostname-override n1 \
                --conntrack-max-per-core 0";
    let proxy = cluster.world.start(name, cluster.world.shell(host, line));
    within(PATIENCE, true, || proxy.log().contains("is ready"));
    proxy
}

/// The proxy's CPU time so far in milliseconds, once it has come to rest.
fn settled_cpu(proxy: &Daemon) -> f64 {
    within(PATIENCE, true, || {
        let before = proxy.cpu();
        sleep(Duration::from_secs(1));
        proxy.cpu() - before < Duration::from_millis(2)
    });
    milliseconds(proxy.cpu())
}

fn cost(proxy: &Daemon, change: impl FnOnce()) -> f64 {
    let before = settled_cpu(proxy);
    change();
    settled_cpu(proxy) - before
}

fn remote_address(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0xac10_0001 + number).into()
}

fn source_ranges(cluster: &Cluster, proxy: &Daemon) {
    let range = |number: u32| format!("{}/24", Ipv4Addr::from_bits(0x6440_0000 + (number << 9)));
    let port = |port| json!({"name": format!("p{port}"), "port": port});
    let spec = json!({
        "type": "LoadBalancer",
        "ports": (1..=4).map(port).collect::<Value>(),
        "loadBalancerSourceRanges": (0..500).map(range).collect::<Value>(),
    });
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "198.51.100.1"}]}}});
    let made = cost(proxy, || {
        cluster.api.create(&service("balancer", spec));
        cluster.api.patch("Service", "balancer", status);
    });
    let deleted = cost(proxy, || cluster.api.delete("Service", "balancer"));
    row(
        "Make a LoadBalancer with 4 ports and 500 source ranges",
        &[made],
    );
    row("Delete it", &[deleted]);
}

/// At each step the lowest address gives way to the next higher one.
fn ports(cluster: &Cluster, proxy: &Daemon, count: u16, endpoints: usize) {
    let objects = |step| {
        let addresses: Vec<_> = (step..).take(endpoints).map(remote_address).collect();
        wide_service("wide", count, &addresses)
    };
    for object in objects(0) {
        cluster.api.create(&object);
    }
    let change = |step| cost(proxy, || drop(cluster.api.put(&objects(step)[1])));
    let label = format!("Replace one endpoint of {endpoints}, in a Service with {count} ports");
    row(&label, &[median((1..=3).map(change))]);
    cluster.api.delete("EndpointSlice", "wide-4");
    cluster.api.delete("Service", "wide");
}

/// Each Service has five ports and 1,000 endpoints.
fn restarts(cluster: &Cluster, host: &Host) {
    for (from, to) in [(0, 25), (25, 50), (50, 100)] {
        for number in from..to {
            let endpoints: Vec<_> = (number * 1000..).take(1000).map(remote_address).collect();
            for object in wide_service(&format!("s{number}"), 5, &endpoints) {
                cluster.api.create(&object);
            }
        }
        drop(start(cluster, host, &format!("first-{to}")));
        let again = start(cluster, host, &format!("again-{to}"));
        let label = format!(
            "Restart with {} endpoints, counted for each port",
            to * 5000
        );
        row(&label, &[settled_cpu(&again)]);
    }
}

pub fn run(world: &World) {
    let cluster = Cluster::start(world, 1, "--without services,dns");
    heading(&["CPU, ms"]);
    let host = world.host("proxy", 20);
    let proxy = start(&cluster, &host, "proxy");
    source_ranges(&cluster, &proxy);
    for (count, endpoints) in [(1000, 1), (4000, 1), (4000, 5), (4000, 30)] {
        ports(&cluster, &proxy, count, endpoints);
    }
    drop(proxy);
    restarts(&cluster, &host);
}
