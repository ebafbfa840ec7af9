//! Running pods keep their addresses, policies and host ports when the lease file is lost.

use std::net::SocketAddr;

use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::cni::call;
use marline_testbed::objects::{self, POD_PORT, object};
use marline_testbed::traffic::{Reply, ask};
use marline_testbed::{Run, World, eventually};
use serde_json::json;

use crate::cni::{leased, with};
use crate::services::DUAL_STACK;

tests! {
    "" => [
        leases_are_recovered_when_their_file_is_deleted,
        leases_are_recovered_from_links_without_an_alias,
        a_stale_or_damaged_lease_file_costs_no_pod,
    ],
}

fn leases_are_recovered_when_their_file_is_deleted(world: &World) {
    // The alias says whose the link is, so the Pod's status need not.
    let no_status = json!({"status": {"podIP": null, "podIPs": null}});
    recovers_after(world, |cluster| {
        _ = cluster.api.patch("Pod", "guarded", no_status)
    });
}

/// The first release set no alias.
fn leases_are_recovered_from_links_without_an_alias(world: &World) {
    recovers_after(world, |cluster| {
        let links = "ip -o link | grep -o 'mln[0-9a-f]*'";
        cluster.sh(
            0,
            &format!("for link in $({links}); do ip link set $link alias ''; done"),
        );
    });
}

fn recovers_after(world: &World, prepare: impl FnOnce(&Cluster)) {
    let mut cluster = Cluster::start(world, 1, DUAL_STACK);
    let ports = json!({"portMappings": [{"hostPort": 8000, "containerPort": POD_PORT}]});
    let web = cluster.pod_from(0, &objects::pod("web", "n1", ""), ports);
    let guarded = cluster.pod(0, "guarded", "app=db");
    let deny = json!({"podSelector": {"matchLabels": {"app": "db"}}});
    cluster.api.create(&object("NetworkPolicy", "deny", deny));
    let _own = world.start("own", cluster.on(0, "exec marline run own -- sleep 300"));
    eventually(true, || {
        cluster.api.get("Pod", "own")["status"]["podIPs"].is_array()
    });
    prepare(&cluster);
    cluster.kill(0);
    cluster.sh(0, "rm n1/leases.json");
    cluster.restart(0);

    let new = cluster.pod(0, "new", "");
    for old in [&web, &guarded] {
        assert!(!old.addresses.iter().any(|it| new.addresses.contains(it)));
    }
    assert_eq!(leased(&cluster, 0), 4);
    // The second start reads what the first has written.
    for _ in 0..2 {
        for address in &web.addresses {
            assert_eq!(ask(&new, (*address, POD_PORT).into()).name(), "web");
        }
        let host_port = SocketAddr::new(cluster.nodes[0].public, 8000);
        assert_eq!(ask(&world.outside(), host_port).name(), "web");
        assert_eq!(ask(&new, guarded.port()), Reply::Silence);
        assert_eq!(ask(&cluster.nodes[0], guarded.port()).name(), "guarded");
        cluster.restart(0);
    }
    assert!(cluster.api.get("Pod", "own").is_object());
    assert_passes_check(&cluster, &web);
    cluster.remove(0, web);
    eventually(3, || leased(&cluster, 0));
}

fn assert_passes_check(cluster: &Cluster, pod: &Pod) {
    let ranges = pod.addresses.iter().copied().map(ipnet::IpNet::from);
    let ips: Vec<_> = ranges
        .map(|it| json!({"address": it.to_string()}))
        .collect();
    let config = with(cluster, json!({"prevResult": {"ips": ips}}));
    let checked = call(
        &cluster.world.marline,
        &cluster.nodes[0],
        "CHECK",
        pod,
        &config,
        &[],
    );
    assert_eq!(checked.stdout, "");
}

fn a_stale_or_damaged_lease_file_costs_no_pod(world: &World) {
    let mut cluster = Cluster::start(world, 1, "--pod-cidr 10.244.0.0/29");
    let mut pods: Vec<_> = (0..3)
        .map(|it| cluster.pod(0, &format!("old{it}"), ""))
        .collect();
    cluster.sh(0, "cp n1/leases.json backup");
    cluster.remove(0, pods.remove(0));
    // The last of these has the address that the backup gives to the pod that went.
    pods.extend((0..4).map(|it| cluster.pod(0, &format!("new{it}"), "")));
    let restart_and_check = |cluster: &mut Cluster| {
        cluster.restart(0);
        for pod in &pods {
            assert_eq!(ask(&cluster.nodes[0], pod.port()).name(), pod.name);
        }
        assert_eq!(leased(cluster, 0), 6);
    };
    cluster.kill(0);
    cluster.sh(0, "cp backup n1/leases.json");
    restart_and_check(&mut cluster);

    cluster.kill(0);
    cluster.sh(0, "truncate -s 50 n1/leases.json");
    let mut refused = cluster.on(0, "timeout 20 marline up --cluster-network priv0");
    refused.fails_with(&["damaged", "delete it, and the agent recovers"]);
    cluster.sh(0, "rm n1/leases.json");
    restart_and_check(&mut cluster);
}
