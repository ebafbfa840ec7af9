//! The CNI plugin.

use std::collections::HashSet;
use std::net::SocketAddr;

use marline_testbed::cluster::Cluster;
use marline_testbed::cni::{addresses, call, netns_path, sandbox};
use marline_testbed::objects::{self, POD_PORT};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Load, Reply, ask, ask_udp};
use marline_testbed::{PUBLIC, Run, World, eventually};
use serde_json::{Value, json};

use crate::services::DUAL_STACK;

tests! {
    "" => [
        each_version_gets_its_form_of_result,
        bad_input_gets_the_specifications_codes,
        check_notices_damage,
        del_needs_no_namespace,
        a_second_add_fails_and_harms_nothing,
        without_the_agent_del_succeeds_and_add_asks_to_wait,
        gc_removes_only_what_is_not_listed,
        a_host_port_answers_on_the_public_network,
        a_burst_of_pods_gets_distinct_addresses,
        the_files_are_installed_and_loopback_works,
    ],
    "/usr/lib/cni/tuning" => [a_reference_plugin_chains_after_marline],
}

pub fn leased(cluster: &Cluster, node: usize) -> usize {
    let file = std::fs::read(
        cluster
            .world
            .path(&cluster.nodes[node].name)
            .join("leases.json"),
    )
    .unwrap();
    serde_json::from_slice::<Value>(&file).unwrap()["leases"]
        .as_object()
        .unwrap()
        .len()
}

pub fn with(cluster: &Cluster, extra: Value) -> Value {
    let mut config = cluster.cni_config(0);
    config
        .as_object_mut()
        .unwrap()
        .extend(extra.as_object().unwrap().clone());
    config
}

fn each_version_gets_its_form_of_result(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    assert_eq!(
        cluster.cni(0, "VERSION", &sandbox("a")).json()["supportedVersions"],
        json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"])
    );
    for (version, family, mtu) in [
        ("0.3.1", json!("4"), Value::Null),
        ("0.4.0", json!("4"), Value::Null),
        ("1.0.0", Value::Null, Value::Null),
        ("1.1.0", Value::Null, json!(1450)),
    ] {
        let (pod, config) = (
            sandbox(version),
            with(
                &cluster,
                json!({"cniVersion": version, "prevResult": {"interfaces": [{"name": "earlier"}]}}),
            ),
        );
        let result = call(&world.marline, &cluster.nodes[0], "ADD", &pod, &config, &[]).json();
        let inner = &result["interfaces"][result["ips"][0]["interface"].as_u64().unwrap() as usize];
        assert_eq!(
            [
                &result["cniVersion"],
                &result["ips"][0]["version"],
                &inner["mtu"],
                &inner["sandbox"]
            ],
            [&json!(version), &family, &mtu, &json!(netns_path(&pod))]
        );
        assert_eq!(result["interfaces"][0]["name"], "earlier");
        assert_has(
            &world.shell(&pod, "ip addr show eth0").ok(),
            &[
                result["ips"][0]["address"].as_str().unwrap(),
                inner["mac"].as_str().unwrap(),
            ],
        );
    }
}

/// A command, its configuration, its variables, and the error code that it must get.
type BadCall = (
    &'static str,
    Value,
    &'static [(&'static str, &'static str)],
    u64,
);

fn bad_calls(cluster: &Cluster) -> [BadCall; 11] {
    let plain = cluster.cni_config(0);
    [
        ("ADD", with(cluster, json!({"cniVersion": "0.2.0"})), &[], 1),
        ("GC", with(cluster, json!({"cniVersion": "1.0.0"})), &[], 1),
        ("ADD", plain.clone(), &[("CNI_CONTAINERID", "")], 4),
        ("ADD", plain.clone(), &[("CNI_IFNAME", "a/b")], 4),
        ("ADD", plain.clone(), &[("CNI_NETNS", "/nowhere")], 4),
        ("JUMP", plain.clone(), &[], 4),
        ("ADD", json!("text"), &[], 6),
        (
            "ADD",
            with(
                cluster,
                json!({
                    "runtimeConfig": {
                        "portMappings": [{
                            "hostPort": 1,
                            "containerPort": 1,
                            "hostIP": "localhost",
                        }],
                    },
                }),
            ),
            &[],
            7,
        ),
        (
            "ADD",
            with(
                cluster,
                json!({"runtimeConfig": {"portMappings": [{"hostPort": 70000}]}}),
            ),
            &[],
            7,
        ),
        (
            "ADD",
            with(cluster, json!({"pad": "x".repeat(2 << 20)})),
            &[],
            7,
        ),
        ("ADD", plain, &[("CNI_NETNS", "/proc/self/ns/net")], 100),
    ]
}

fn bad_input_gets_the_specifications_codes(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = sandbox("a");
    for (command, config, variables, code) in bad_calls(&cluster) {
        let finished = call(
            &world.marline,
            &cluster.nodes[0],
            command,
            &pod,
            &config,
            variables,
        );
        assert!(
            finished.code == 1 && finished.json()["code"] == code,
            "{command} {variables:?}: {finished:?}"
        );
    }
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..200 {
        let mut config = with(
            &cluster,
            json!({
                "prevResult": {"ips": [{"address": "10.0.0.1/32"}], "interfaces": []},
                "cni.dev/valid-attachments": [{"containerID": "a", "ifname": "eth0"}],
                "runtimeConfig": {"portMappings": [{"hostPort": 1, "containerPort": 1}]},
            }),
        );
        crate::limits::mangle(&mut random, &mut config);
        if config["stateDir"].is_null() {
            continue;
        }
        let finished = call(
            &world.marline,
            &cluster.nodes[0],
            random.choice(["ADD", "DEL", "CHECK", "GC"]).unwrap(),
            &pod,
            &config,
            &[],
        );
        assert!(
            finished.code == 0 || finished.json()["code"].is_u64(),
            "{config}: {finished:?}"
        );
    }
}

fn check_notices_damage(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = sandbox("a");
    let config = with(
        &cluster,
        json!({"prevResult": cluster.cni(0, "ADD", &pod).json()}),
    );
    let check = |pod| {
        call(
            &world.marline,
            &cluster.nodes[0],
            "CHECK",
            pod,
            &config,
            &[],
        )
    };
    assert_eq!(
        (check(&pod).code, cluster.cni(0, "STATUS", &pod).code),
        (0, 0)
    );
    world.shell(&pod, "ip route del default").ok();
    assert_has(&check(&pod).stdout, &["no default route"]);
    let mut unlisted = config.clone();
    unlisted["prevResult"]["routes"] = json!([]);
    assert_eq!(
        call(
            &world.marline,
            &cluster.nodes[0],
            "CHECK",
            &pod,
            &unlisted,
            &[]
        )
        .code,
        0
    );
    assert_eq!(
        call(
            &world.marline,
            &cluster.nodes[0],
            "CHECK",
            &sandbox("b"),
            &config,
            &[]
        )
        .json()["code"],
        3
    );
}

fn del_needs_no_namespace(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let address = addresses(&cluster.cni(0, "ADD", &sandbox("a")))[0];
    for variables in [
        &[("CNI_NETNS", "")][..],
        &[("CNI_NETNS", "/run/netns/dead")],
        &[("CNI_CONTAINERID", "never")],
    ] {
        assert_eq!(
            call(
                &world.marline,
                &cluster.nodes[0],
                "DEL",
                &sandbox("a"),
                &cluster.cni_config(0),
                variables
            )
            .code,
            0
        );
        assert_eq!(
            cluster.sh(
                0,
                &format!("(ip link; ip route) | grep -c 'mln\\|^{address} ' || :")
            ),
            "0"
        );
    }
    eventually(0, || leased(&cluster, 0));
}

fn a_second_add_fails_and_harms_nothing(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = cluster.pod(0, "a", "");
    assert_has(
        &cluster.cni(0, "ADD", &pod).stdout,
        &["already has interface eth0"],
    );
    let second = call(
        &world.marline,
        &cluster.nodes[0],
        "ADD",
        &pod,
        &cluster.cni_config(0),
        &[("CNI_IFNAME", "net1")],
    );
    assert_has(&second.stdout, &["has a default route already"]);
    assert_eq!(
        (
            ask(&cluster.nodes[0], pod.port()).name(),
            leased(&cluster, 0)
        ),
        ("a".to_owned(), 1)
    );
    // An ADD that is killed at any moment, and tried again.
    let other = sandbox("b");
    world.write("config", cluster.cni_config(0).to_string());
    for micros in (1..30).map(|step| step * 700) {
        cluster.sh(
            0,
            &format!(
                "CNI_COMMAND=ADD CNI_CONTAINERID=b CNI_IFNAME=eth0 CNI_NETNS={} timeout -s KILL \
                 0.{micros:06} marline < config || :",
                netns_path(&other)
            ),
        );
        cluster.cni(0, "ADD", &other);
        assert!(leased(&cluster, 0) <= 2);
        assert_eq!(cluster.cni(0, "DEL", &other).code, 0);
    }
    cluster.remove(0, pod);
    eventually(0, || leased(&cluster, 0));
}

fn without_the_agent_del_succeeds_and_add_asks_to_wait(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let ([a, b], c) = (
        ["a", "b"].map(|name| cluster.pod(0, name, "")),
        sandbox("c"),
    );
    let load = Load::start(&cluster.nodes[0], b.port(), 100);
    cluster.kill(0);
    world.write("config", cluster.cni_config(0).to_string());
    cluster.sh(
        0,
        "CNI_COMMAND=DEL CNI_CONTAINERID=a CNI_IFNAME=eth0 timeout 5 marline < config",
    );
    assert_eq!(world.shell(&a, "ip link show eth0").finished().code, 1);
    assert_eq!(
        ["ADD", "STATUS"].map(|command| cluster.cni(0, command, &c).json()["code"].take()),
        [11, 50]
    );
    assert_eq!(cluster.sh(0, "ip -o link | grep -c mln"), "1");
    cluster.restart(0);
    assert_eq!(leased(&cluster, 0), 1);
    load.go_on(20);
    load.assert_none_lost();
}

fn gc_removes_only_what_is_not_listed(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let [kept, stale] = ["kept", "stale"].map(|name| cluster.pod(0, name, ""));
    let _own = world.start("pod", cluster.on(0, "exec marline run own -- sleep 300"));
    let second = sandbox("second");
    addresses(&call(
        &world.marline,
        &cluster.nodes[0],
        "ADD",
        &second,
        &with(&cluster, json!({"name": "another-network"})),
        &[],
    ));
    eventually(4, || leased(&cluster, 0));
    assert_eq!(cluster.cni(0, "GC", &kept).json()["code"], 7);
    let config = with(
        &cluster,
        json!({"cni.dev/valid-attachments": [{"containerID": "kept", "ifname": "eth0"}]}),
    );
    assert_eq!(
        call(&world.marline, &cluster.nodes[0], "GC", &kept, &config, &[]).code,
        0
    );
    eventually(3, || leased(&cluster, 0));
    assert_eq!(
        (
            ask(&cluster.nodes[0], kept.port()).name(),
            world.shell(&stale, "ip link show eth0").finished().code
        ),
        ("kept".to_owned(), 1)
    );
}

fn a_host_port_answers_on_the_public_network(world: &World) {
    let cluster = Cluster::start(world, 2, &format!("--public-network pub0 {DUAL_STACK}"));
    let mappings = ["tcp", "udp"].map(|protocol| {
        json!({
            "HostPort": 8000,
            "ContainerPort": POD_PORT,
            "Protocol": protocol,
            "HostIP": "",
        })
    });
    let (pod, other, outside) = (
        cluster.pod_from(
            0,
            &objects::pod("web", "n1", ""),
            json!({"portMappings": mappings}),
        ),
        cluster.pod(1, "other", ""),
        world.outside(),
    );
    let [public, private] = [cluster.nodes[0].public, cluster.nodes[0].private]
        .map(|address| SocketAddr::new(address, 8000));
    assert_eq!(
        [ask(&outside, public), ask_udp(&outside, public)],
        [(); 2].map(|()| Reply::From("web".into(), PUBLIC.v4(250)))
    );
    assert_eq!(
        ask(&outside, (PUBLIC.v6(11), 8000).into()),
        Reply::From("web".into(), PUBLIC.v6(250))
    );
    for from in [
        &pod.host,
        &other.host,
        &cluster.nodes[0].host,
        &cluster.nodes[1].host,
    ] {
        for target in [public, private] {
            eventually("web", || ask(from, target).name());
        }
    }
    world
        .shell(&outside, "ip route add 10.68.48.11 via 203.0.113.11")
        .ok();
    assert_ne!(ask(&outside, private).name(), "web");
    cluster.remove(0, pod);
    assert_eq!(ask(&outside, public), Reply::Refused);
}

fn a_burst_of_pods_gets_distinct_addresses(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pods: Vec<_> = (0..110)
        .map(|number| sandbox(&format!("p{number}")))
        .collect();
    let given: HashSet<_> = std::thread::scope(|scope| {
        pods.iter()
            .map(|pod| scope.spawn(|| addresses(&cluster.cni(0, "ADD", pod))[0]))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|add| add.join().unwrap())
            .collect()
    });
    assert_eq!(
        (
            given.len(),
            leased(&cluster, 0),
            cluster.api.list("AddressBlock", "").len()
        ),
        (110, 110, 2)
    );
}

fn the_files_are_installed_and_loopback_works(world: &World) {
    let cluster = Cluster::start(world, 1, "--cni-bin-dir cni/bin --cni-conf-dir cni/conf");
    let list: Value = serde_json::from_str(&cluster.sh(0, "cat cni/conf/*.conflist")).unwrap();
    // From 1.1.0 on, the runtime would call the Node not ready whenever the agent is away.
    assert_eq!(list["cniVersions"], json!(["0.4.0", "1.0.0"]));
    let (pod, mut config) = (sandbox("a"), list["plugins"][0].clone());
    config["cniVersion"] = list["cniVersion"].clone();
    assert_eq!(
        addresses(&call(
            &world.path("cni/bin/loopback"),
            &cluster.nodes[0],
            "ADD",
            &pod,
            &json!({"cniVersion": "0.3.1", "type": "loopback"}),
            &[("CNI_IFNAME", "lo")]
        ))[0]
            .to_string(),
        "127.0.0.1"
    );
    assert_eq!(
        addresses(&call(
            &world.path("cni/bin/marline"),
            &cluster.nodes[0],
            "ADD",
            &pod,
            &config,
            &[]
        ))
        .len(),
        1
    );
}

fn a_reference_plugin_chains_after_marline(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = sandbox("a");
    let first = call(
        &world.marline,
        &cluster.nodes[0],
        "ADD",
        &pod,
        &with(&cluster, json!({"cniVersion": "1.0.0"})),
        &[],
    );
    let config = json!({
        "cniVersion": "1.0.0",
        "name": "marline",
        "type": "tuning",
        "mtu": 1300,
        "dataDir": world.path("tuning"),
        "prevResult": first.json(),
    });
    assert_eq!(
        addresses(&call(
            "/usr/lib/cni/tuning".as_ref(),
            &cluster.nodes[0],
            "ADD",
            &pod,
            &config,
            &[]
        )),
        addresses(&first)
    );
    assert_has(&world.shell(&pod, "ip link show eth0").ok(), &["mtu 1300"]);
}
