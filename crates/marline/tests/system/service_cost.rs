//! Services that are large in one way or another. `scripts/bench extremes` has their times.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{POD_PORT, cluster_port, service, wide_service};
use marline_testbed::traffic::{Load, Reply, ask};
use marline_testbed::{PUBLIC, Run, World, eventually};
use serde_json::{Value, json};

use crate::services::DUAL_STACK;

tests! {
    "" => [
        source_ranges_are_held_once_whatever_the_ports_and_addresses,
        source_ranges_may_touch_and_reach_either_end_of_the_address_space,
        a_large_map_that_cannot_be_replaced_is_put_right_slot_by_slot,
        one_endpoint_of_a_wide_service_is_written_once_for_each_port,
    ],
    // In a user namespace it depends on `net.core.wmem_max` whether one transaction holds the map.
    "root" => [a_restart_does_not_read_a_large_map_back],
}

const BALANCER: [u8; 4] = [198, 51, 100, 1];

/// The outside host reaches the load balancers' addresses through the first node.
fn route_balancers(world: &World) {
    let routes = "ip route add 198.51.100.0/24 via 203.0.113.11; \
                  ip route add 2001:db8:9::/64 via 2001:db8:113::b";
    world.shell(&world.outside(), routes).ok();
}

fn add_balancer(cluster: &Cluster, name: &str, ports: &[u16], ranges: &[String], ips: &[&str]) {
    let port = |port| json!({"name": format!("p{port}"), "port": port, "targetPort": POD_PORT});
    let spec = json!({
        "type": "LoadBalancer",
        "ipFamilyPolicy": "PreferDualStack",
        "selector": {"app": "web"},
        "ports": ports.iter().map(port).collect::<Value>(),
        "loadBalancerSourceRanges": ranges,
    });
    cluster.api.create(&service(name, spec));
    let ingress: Value = ips.iter().map(|ip| json!({"ip": ip})).collect();
    let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
    cluster.api.patch("Service", name, status);
}

fn source_ranges_are_held_once_whatever_the_ports_and_addresses(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let (_pod, outside) = (cluster.pod(0, "web", "app=web"), world.outside());
    route_balancers(world);
    let range = |number: u32| format!("{}/24", Ipv4Addr::from_bits(0x6440_0000 + (number << 9)));
    let others: Vec<_> = (0..499).map(range).collect();
    let all = [&others[..], &["203.0.113.250/32".to_owned()]].concat();
    let ips = ["198.51.100.1", "198.51.100.2"];
    add_balancer(&cluster, "open", &[80, 81, 82, 83], &all, &ips);
    add_balancer(&cluster, "twin", &[84], &all, &ips);
    let to_port = |port| ask(&outside, (BALANCER, port).into()).name();
    eventually(["web"; 2], || [83, 84].map(to_port));
    let copies = |cluster: &Cluster| {
        let ruleset = cluster.sh(0, "nft list table ip marline");
        ruleset.matches("100.64.2.0").count()
    };
    assert_eq!(copies(&cluster), 1);

    // Another Service on the same address has ranges of its own.
    add_balancer(&cluster, "closed", &[85], &others, &ips);
    eventually(2, || copies(&cluster));
    cluster.api.delete("Service", "open");
    let before = cluster.api.create(&service("mark", json!({})));
    eventually(Reply::Refused, || {
        ask(&cluster.nodes[0], cluster_port(&before))
    });
    assert_eq!([84, 85].map(to_port), ["web", "Silence"]);

    let state = cluster.kernel_state(0);
    cluster.kill(0);
    cluster.sh(
        0,
        "nft list ruleset > saved; nft flush ruleset; nft -f saved",
    );
    assert_eq!([84, 85].map(to_port), ["web", "Silence"]);
    let damage = "for set in $(nft list sets ip | grep -o 'sources-[0-9a-f]*'); do \
                  nft delete element ip marline $set '{ 100.64.2.0/24 }'; \
                  nft add element ip marline $set '{ 100.64.1.7, 204.0.0.0/8 }'; done";
    cluster.sh(0, damage);
    cluster.restart(0);
    eventually(true, || cluster.kernel_state(0) == state);

    for name in ["twin", "closed"] {
        cluster.api.delete("Service", name);
    }
    eventually(0, || copies(&cluster));
    assert!(!cluster.nodes[0].log().contains("cannot"));
}

fn source_ranges_may_touch_and_reach_either_end_of_the_address_space(world: &World) {
    let cluster = Cluster::start(world, 1, DUAL_STACK);
    let (_pod, outside) = (cluster.pod(0, "web", "app=web"), world.outside());
    route_balancers(world);
    assert_eq!(PUBLIC.v6(250).to_string(), "2001:db8:113::fa");
    let ips = ["198.51.100.1", "2001:db8:9::1"];
    add_balancer(&cluster, "web", &[80], &[], &ips);
    let targets = ips.map(|ip| SocketAddr::new(ip.parse().unwrap(), 80));
    for (ranges, outcomes) in [
        ("0.0.0.0/0 ::/0", ["web", "web"]),
        (
            "203.0.113.249/32 203.0.113.251/32 2001:db8:113::fa/127",
            ["Silence", "web"],
        ),
        (
            "203.0.113.249/32 203.0.113.250/32 ::/3 8000::/1",
            ["web", "Silence"],
        ),
        ("0.0.0.0/1 ::/1", ["Silence", "web"]),
        ("128.0.0.0/1", ["web", "Silence"]),
    ] {
        let ranges: Vec<_> = ranges.split(' ').collect();
        let patch = json!({"spec": {"loadBalancerSourceRanges": ranges}});
        cluster.api.patch("Service", "web", patch);
        eventually(outcomes, || targets.map(|it| ask(&outside, it).name()));
    }
}

/// The kernel's time for a dump grows with the square of the map, so the map is made anew.
fn a_restart_does_not_read_a_large_map_back(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let (_server, client) = (
        cluster.pod(0, "web", "app=web"),
        cluster.pod(0, "client", ""),
    );
    let address = |number: u32| Ipv4Addr::from_bits(0xac10_0001 + number).into();
    let endpoints: Vec<_> = (0..1000).map(address).collect();
    for object in wide_service("wide", 34, &endpoints) {
        cluster.api.create(&object);
    }
    let spec = json!({"selector": {"app": "web"}, "sessionAffinity": "ClientIP"});
    let target = cluster_port(&cluster.api.create(&service("sticky", spec)));
    eventually("web", || ask(&client, target).name());
    let spec = json!({"selector": {"app": "web"}});
    let target = cluster_port(&cluster.api.create(&service("web", spec)));
    eventually("web", || ask(&client, target).name());

    cluster.kill(0);
    let stray = "ip marline endpoints '{ 10.96.9.9 . tcp . 80 . 0 : 172.16.0.1 . 80 }'";
    cluster.sh(
        0,
        &format!("nft add element {stray}; nft add chain ip marline stray"),
    );
    let handle = |cluster: &Cluster, map: &str| {
        let listing = cluster.sh(0, "nft -a -t list table ip marline");
        assert!(listing.contains("goto pick-1"));
        let line = listing.lines().find(|line| line.contains(map));
        line.map(str::to_owned)
    };
    let names = ["map endpoints ", "map affinity ", "chain stray "];
    let before = names.map(|name| handle(&cluster, name));
    let load = Load::start(&client, target, 100);
    cluster.restart(0);
    load.go_on(10);
    load.assert_none_lost();
    let after = names.map(|name| handle(&cluster, name));
    assert_ne!(after[0], before[0], "the same map is there, so it was read");
    assert_eq!((&after[1], &after[2]), (&before[1], &None));
    let map = cluster.sh(0, "nft list map ip marline endpoints");
    assert_eq!(map.matches(": 172.16.").count(), 34_000);
}

/// The agent beside it listens for changes to the ruleset, so the proxy does not replace the map.
fn a_large_map_that_cannot_be_replaced_is_put_right_slot_by_slot(world: &World) {
    let cluster = Cluster::start(world, 1, "--without services");
    let start = |name| {
        let line = "exec marline proxy --kubeconfig n1/kubeconfig --hostname-override n1";
        let proxy = world.start(name, cluster.on(0, line));
        eventually(true, || proxy.log().contains("is ready"));
        proxy
    };
    let addresses = |numbers: std::ops::Range<u32>| -> Vec<_> {
        let address = |number: u32| Ipv4Addr::from_bits(0xac10_0001 + number).into();
        numbers.map(address).collect()
    };
    for (name, ports, endpoints) in [("wide", 34, 0..1000), ("gone", 2, 0..3), ("grown", 1, 0..2)] {
        for object in wide_service(name, ports, &addresses(endpoints)) {
            cluster.api.create(&object);
        }
    }
    drop(start("first"));
    cluster.api.delete("Service", "gone");
    for (name, ports, endpoints) in [("wide", 34, 0..990), ("grown", 1, 2000..2005)] {
        cluster
            .api
            .put(&wide_service(name, ports, &addresses(endpoints))[1]);
    }
    let handle = "nft -a -t list table ip marline | grep 'map endpoints '";
    let before = cluster.sh(0, handle);
    let _proxy = start("second");
    assert_eq!(cluster.sh(0, handle), before);
    let map = cluster.sh(0, "nft list map ip marline endpoints");
    let counts = [": 172.16.", ": 172.16.7."].map(|text| map.matches(text).count());
    assert_eq!(counts, [34 * 990 + 5, 5]);
}

/// The lowest address gives way to the highest, which would move every endpoint of a sorted list.
fn one_endpoint_of_a_wide_service_is_written_once_for_each_port(world: &World) {
    const PORTS: u16 = 4000;
    let cluster = Cluster::start(world, 1, "");
    let elements_with = |endpoints: [u8; 3]| {
        let endpoints = endpoints.map(|last| IpAddr::from([172, 16, 0, last]));
        let [wide, slice] = wide_service("wide", PORTS, &endpoints);
        if cluster.api.get("Service", "wide").is_null() {
            cluster.api.create(&wide);
        }
        cluster.api.put(&slice);
        let mut elements = HashSet::new();
        eventually(([usize::from(PORTS); 3], 3 * usize::from(PORTS)), || {
            let map = cluster.sh(0, "nft list map ip marline endpoints");
            let lines = map.lines().filter(|line| line.contains(": 172.16."));
            let element = |line: &str| {
                let line = line.trim().trim_start_matches("elements = { ");
                line.trim_end_matches([',', ' ', '}']).to_owned()
            };
            elements = lines.map(element).collect();
            let counts = endpoints.map(|it| map.matches(&format!(": {it} ")).count());
            (counts, elements.len())
        });
        elements
    };
    let (before, after) = (elements_with([1, 2, 3]), elements_with([2, 3, 4]));
    assert_eq!(after.difference(&before).count(), usize::from(PORTS));
}
