//! What another firewall's large set may cost the agent.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use marline_cni::protocol::{Connection, Request};
use marline_testbed::cluster::Cluster;
use marline_testbed::objects::service;
use marline_testbed::{World, eventually};
use serde_json::json;

tests! {
    // In a user namespace, nft cannot send so large a batch.
    "root" => [
        the_main_loop_goes_on_while_a_large_foreign_set_is_read,
        foreign_elements_do_not_flood_the_monitor_or_hide_damage,
        a_foreign_set_is_held_once_however_many_rules_name_it,
    ],
}

/// A line of `/proc/net/netlink`, for a netfilter socket.
struct Socket {
    listens_to_nftables: bool,
    is_dumping: bool,
    drops: u64,
    inode: u64,
}

fn sockets(cluster: &Cluster) -> Vec<Socket> {
    let agent = cluster.nodes[0].daemon.as_ref().unwrap().id();
    let table = std::fs::read_to_string(format!("/proc/{agent}/net/netlink")).unwrap();
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields[1].parse() == Ok(libc::NETLINK_NETFILTER)).then(|| Socket {
            listens_to_nftables: fields[3] == "00000040",
            is_dumping: fields[6] == "1",
            drops: fields[8].parse().unwrap(),
            inode: fields[9].parse().unwrap(),
        })
    };
    table.lines().filter_map(parse).collect()
}

fn dumping(cluster: &Cluster) -> Vec<u64> {
    let all = sockets(cluster).into_iter();
    all.filter(|it| it.is_dumping).map(|it| it.inode).collect()
}

/// The command that adds `count` addresses to the set of `build_wall`.
fn add_addresses(first: [u8; 4], count: u32) -> String {
    let address = |number| Ipv4Addr::from(u32::from_be_bytes(first) + number).to_string();
    let all: Vec<_> = (0..count).map(address).collect();
    format!("add element inet wall blocked {{ {} }}\n", all.join(","))
}

fn nft(cluster: &Cluster, script: &str) {
    let file = cluster.world.write("script.nft", script);
    cluster.sh(0, &format!("nft -f {file}"));
}

fn build_wall(cluster: &Cluster, rules: usize) {
    let rules = "ip saddr @blocked drop\n".repeat(rules);
    let script = format!(
        "table inet wall {{\nset blocked {{ type ipv4_addr; }}\n\
         chain pass {{\ntype filter hook forward priority 10;\n{rules}}}\n}}\n"
    );
    nft(cluster, &script);
}

fn set_policy(cluster: &Cluster, policy: &str) {
    nft(
        cluster,
        &format!("add chain inet wall pass {{ policy {policy}; }}\n"),
    );
}

/// Returns once the main loop has made a round.
fn pass_through_main_loop(world: &World) {
    let agent = Connection::open(&world.path("n1")).unwrap();
    let request = Request::AwaitWithdrawal(Vec::new());
    agent.ask::<()>(&request, Duration::from_secs(60)).unwrap();
}

fn the_main_loop_goes_on_while_a_large_foreign_set_is_read(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    build_wall(&cluster, 1);
    nft(&cluster, &add_addresses([100, 64, 0, 0], 100_000));
    pass_through_main_loop(world);
    // On a busy machine a read may end before the round does, and then another change is made.
    let overtakes_the_read = |policy: &str| {
        set_policy(&cluster, policy);
        let started = Instant::now();
        let mut before = Vec::new();
        eventually(true, || {
            before = dumping(&cluster);
            !before.is_empty() || started.elapsed() > Duration::from_secs(5)
        });
        pass_through_main_loop(world);
        dumping(&cluster).iter().any(|inode| before.contains(inode))
    };
    let mut policies = ["drop", "accept"].into_iter().cycle().take(8);
    assert!(
        policies.any(overtakes_the_read),
        "every round waited for the read"
    );
}

fn foreign_elements_do_not_flood_the_monitor_or_hide_damage(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    build_wall(&cluster, 1);
    cluster.api.create(&service("web", json!({})));
    nft(&cluster, &add_addresses([100, 64, 0, 0], 200_000));
    nft(&cluster, "flush set inet wall blocked\n");
    // After a lost notification, the main loop reads all of marline's own tables back.
    let monitors = sockets(&cluster)
        .into_iter()
        .filter(|it| it.listens_to_nftables);
    assert_eq!(monitors.map(|it| it.drops).collect::<Vec<_>>(), [0]);

    // The kernel sends the notifications of one transaction together.
    for (round, before) in [1, 40, 100].into_iter().enumerate() {
        let around = |half| add_addresses([100, 70, round as u8, half], before);
        let stray = "ip marline services { 192.0.2.1 . tcp . 1 : drop }";
        nft(
            &cluster,
            &format!("{}add element {stray}\n{}", around(0), around(128)),
        );
        eventually(false, || {
            cluster
                .sh(0, "nft list table ip marline")
                .contains("192.0.2.1 ")
        });
    }
    let close = "add rule inet wall pass drop\n";
    nft(&cluster, &(add_addresses([100, 80, 0, 0], 10) + close));
    eventually(vec!["foreign-firewall-drop"], || cluster.errors(0));
}

fn a_foreign_set_is_held_once_however_many_rules_name_it(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let peak = || cluster.nodes[0].daemon.as_ref().unwrap().peak_mebibytes();
    let before = peak();
    build_wall(&cluster, 200);
    nft(&cluster, &add_addresses([100, 64, 0, 0], 5000));
    set_policy(&cluster, "drop");
    eventually(vec!["foreign-firewall-drop"], || cluster.errors(0));
    assert!(peak() < before + 30.0, "{before} MiB, then {}", peak());
}
