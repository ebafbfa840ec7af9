//! The size of the conntrack table, which all namespaces of a machine share.

use std::sync::Arc;

use marline_lab::Host;
use marline_netlink::namespace::NetNamespace;
use marline_testbed::cluster::Cluster;
use marline_testbed::guest::INITIAL_NAMESPACE;
use marline_testbed::{Run, World, eventually};

tests! {
    "guest root" => [the_conntrack_table_grows_only_from_the_initial_namespace],
}

const FLAGS: &str = "--conntrack-min 2000000";

fn the_conntrack_table_grows_only_from_the_initial_namespace(world: &World) {
    let machine = Host {
        name: "machine".to_owned(),
        namespace: Arc::new(NetNamespace::open(INITIAL_NAMESPACE).unwrap()),
    };
    let read = "sysctl -n net.netfilter.nf_conntrack_{max,buckets} | xargs";
    let size = || world.shell(&machine, read).ok();
    // The sysctls exist only once the module is loaded.
    world.shell(&machine, "conntrack -C").ok();
    let before = size();

    let cluster = Cluster::start(world, 1, FLAGS);
    let log = cluster.nodes[0].log();
    assert!(log.contains("set nf_conntrack_tcp_timeout"), "{log}");
    assert_eq!(size(), before);

    let up = format!(
        "ip link set lo up; ip link add priv0 up type dummy; ip addr add 10.68.48.20/22 dev priv0
         exec marline up --cluster-network priv0 {FLAGS}"
    );
    let _agent = world.start("machine", world.shell(&machine, &up));
    // The kernel rounds the buckets up to whole pages.
    eventually("2000000 500224", size);
}
