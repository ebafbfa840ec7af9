//! `marline run`.

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::{self, cluster_port, service};
use marline_testbed::traffic::{Reply, ask};
use marline_testbed::{Run, World, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

tests! {
    "" => [
        a_command_gets_its_address_name_and_exit_status,
        a_pod_is_ready_once_its_ports_accept,
        a_killed_run_leaves_nothing_behind,
        deleting_the_pod_ends_the_command,
        a_pod_written_through_the_api_is_left_alone,
        a_hang_up_ends_a_pod_except_under_nohup,
    ],
}

fn a_command_gets_its_address_name_and_exit_status(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let script = "read word; echo $word $(hostname) $HOST_IP; \
                  ip -o addr | grep -c \"eth0.* $POD_IP/32\"; \
                  grep nameserver /etc/resolv.conf; exit 42";
    let finished = cluster
        .on(0, &format!("marline run web -- sh -c '{script}'"))
        .fed(b"hello\n");
    assert_eq!(
        (finished.code, finished.stdout.as_str()),
        (42, "hello web 10.68.48.11\n1\nnameserver 10.96.0.10\n"),
        "{finished:?}"
    );
    assert_eq!(
        cluster
            .on(0, "marline run a -- no-such-program")
            .finished()
            .code,
        127
    );
    cluster
        .on(0, "marline run Bad_Name -- true")
        .fails_with(&["metadata.name"]);
    cluster
        .on(0, "marline run a -n nowhere -- true")
        .fails_with(&["\"nowhere\" not found"]);
    cluster
        .on(0, "marline run a --port 0 -- true")
        .fails_with(&["1 to 65535"]);
    assert_eq!(
        (
            cluster.api.list("Pod", "default").len(),
            cluster.sh(0, "ip -o link | grep -c mln || :")
        ),
        (0, "0".to_owned())
    );
}

fn a_pod_is_ready_once_its_ports_accept(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let target = cluster_port(&cluster.api.create(&service(
        "web",
        json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": "http"}]}),
    )));
    let _pod = world.start(
        "pod",
        cluster.on(
            0,
            &format!(
                "mkfifo go; exec marline run web -l app=web --port http=9000 -- sh -c 'cat go; \
                 exec {}'",
                crate::pod_server::server(9000)
            ),
        ),
    );
    eventually(false, || {
        cluster.api.get("Endpoints", "web")["subsets"][0]["notReadyAddresses"].is_null()
    });
    eventually(Reply::Refused, || ask(&cluster.nodes[0], target));
    cluster.sh(0, "echo > go");
    eventually("web", || ask(&cluster.nodes[0], target).name());
    cluster
        .on(0, "marline run web -- true")
        .fails_with(&["already exists"]);
    assert_eq!(ask(&cluster.nodes[0], target).name(), "web");
}

fn a_killed_run_leaves_nothing_behind(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let leftovers = "ip -o link | grep -c mln; grep -c run- n1/leases.json; grep -la \
                     'sleep.32[1]' /proc/[0-9]*/cmdline 2>/dev/null | wc -l";
    for while_down in [false, true] {
        let pod = world.start(
            "pod",
            cluster.on(
                0,
                "exec marline run web -- sh -c 'setsid sleep 321 & touch started; sleep 321'",
            ),
        );
        eventually(true, || std::fs::remove_file(world.path("started")).is_ok());
        if while_down {
            cluster.kill(0);
        }
        pod.signal(Signal::KILL);
        if while_down {
            cluster.restart(0);
        }
        eventually(Value::Null, || cluster.api.get("Pod", "web"));
        eventually("0\n0\n0\n", || {
            cluster
                .on(0, &format!("set +e; {leftovers}"))
                .finished()
                .stdout
        });
    }
}

fn deleting_the_pod_ends_the_command(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    for (trap, grace, code) in [("exit 5", 20, 5), ("", 1, 137)] {
        let mut pod = world.start(
            "pod",
            cluster.on(
                0,
                &format!(
                    "exec marline run web --grace-period {grace}s -- sh -c 'trap \"{trap}\" TERM; \
                     touch started; sleep 300 & wait'"
                ),
            ),
        );
        eventually(true, || std::fs::remove_file(world.path("started")).is_ok());
        cluster.api.delete("Pod", "web");
        assert_eq!(
            (pod.exit_code(), cluster.api.get("Pod", "web")),
            (code, Value::Null)
        );
    }
}

fn a_pod_written_through_the_api_is_left_alone(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let mut pod = objects::pod("record", "n1", "");
    pod["spec"]["containers"][0]["command"] = json!(["touch", world.path("ran")]);
    let stored = cluster.api.create(&pod);
    cluster.restart(0);
    cluster.sh(0, "marline run other -- true");
    assert_eq!(
        (cluster.api.get("Pod", "record"), world.path("ran").exists()),
        (stored, false)
    );
}

fn a_hang_up_ends_a_pod_except_under_nohup(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let mut pods =
        [("kept", "nohup"), ("ended", "env --default-signal=HUP")].map(|(name, wrapper)| {
            let line = format!(
                "exec {wrapper} marline run {name} -- sh -c 'touch {name}; exec sleep 300'"
            );
            let pod = world.start(name, cluster.on(0, &line));
            eventually(true, || world.path(name).exists());
            pod
        });
    for pod in pods.iter() {
        pod.signal(Signal::HUP);
    }
    assert_eq!(pods[1].exit_code(), 143);
    cluster.sh(0, "marline run later -- true");
    let kept = cluster.api.get("Pod", "kept")["metadata"].take();
    assert!(kept.is_object() && kept["deletionTimestamp"].is_null());
    assert!(!pods[0].has_ended());
}
