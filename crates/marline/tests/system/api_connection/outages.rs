//! An API that goes silent, lags, starts, or comes back from a backup.

use std::net::SocketAddr;
use std::sync::Arc;

use marline_testbed::api::{Api, JSON};
use marline_testbed::cluster::{Cluster, Node, Pod};
use marline_testbed::objects::{self, POD_PORT, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask, serve};
use marline_testbed::{Daemon, PRIVATE, Run, World, cni, eventually, within};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::middleboxes::{Front, Relay, no_greeting};
use super::{
    cluster_on, control_plane, deny_all, join, launch, reached_at, starts, write_kubeconfig,
};

tests! {
    "kubectl kube-apiserver etcd" => [
        silence_behind_a_load_balancer_is_noticed_and_no_pod_starts_unguarded,
        an_api_restored_from_a_backup_is_listed_again,
    ],
    "ss curl" => [dropped_connections_are_noticed_and_no_pod_starts_unguarded],
    "curl" => [a_lost_api_makes_the_agent_unready_and_leaves_it_alive],
    "dig" => [a_starting_api_takes_nothing_away],
    "" => [a_pod_waits_for_a_watch_that_lags],
}

fn probe(cluster: &Cluster, node: usize, path: &str) -> String {
    let line = format!("curl -s -o /dev/null -w '%{{http_code}}' 127.0.0.1:10256{path}");
    cluster.sh(node, &line)
}

/// The severities of the node's findings about the API.
fn api_findings(cluster: &Cluster, node: usize) -> Vec<Value> {
    let status = cluster.status(node);
    let findings = status["findings"].as_array().unwrap().iter();
    let findings = findings.filter(|finding| finding["code"] == "api-unreachable");
    findings.map(|it| it["severity"].clone()).collect()
}

/// As a kubelet does, this tries again after a failure.
fn start_pod(cluster: &Cluster, node: usize, name: &str) -> Pod {
    let attempt = |number| {
        let pod = objects::pod(&format!("{name}-{number}"), &cluster.nodes[node].name, "");
        let (host, added) = cluster.add(node, &pod, Value::Null);
        (added.code == 0).then(|| Pod {
            addresses: cni::addresses(&added),
            server: Some(serve(&host, POD_PORT)),
            host,
        })
    };
    (0..4).find_map(attempt).unwrap()
}

/// The node's connections have just gone silent.
fn assert_silence_is_survived(cluster: &Cluster, node: usize, client: &Pod) {
    cluster.api.create(&deny_all());
    std::thread::scope(|scope| {
        let is_logged = || cluster.nodes[node].log().contains("cannot reach the API");
        scope.spawn(move || within(20, true, is_logged));
        let pod = start_pod(cluster, node, "guarded");
        assert_eq!(ask(client, pod.port()), Reply::Silence);
        cluster.api.delete("NetworkPolicy", "deny-all");
        eventually(pod.name.clone(), || ask(client, pod.port()).name());
    });
}

fn dropped_connections_are_noticed_and_no_pod_starts_unguarded(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let client = cluster.pod(1, "client", "");
    let ports =
        "ss -Htn state established dport 6443 | awk '{print $3}' | cut -d: -f2 | paste -sd,";
    let ports = cluster.sh(1, ports);
    let rules = format!(
        "nft 'table ip gone {{
            chain in {{ type filter hook input priority 0; tcp sport {{ {ports} }} drop; }}
            chain out {{ type filter hook output priority 0; tcp dport {{ {ports} }} drop; }}
        }}'"
    );
    cluster.sh(0, &rules);
    assert_silence_is_survived(&cluster, 1, &client);
    assert!(world.metric(&cluster.nodes[1], "marline_api_watch_failures_total") > 0.0);
    eventually(0, || api_findings(&cluster, 1).len());
}

fn silence_behind_a_load_balancer_is_noticed_and_no_pod_starts_unguarded(world: &World) {
    let control = control_plane(world, "");
    let server = SocketAddr::new(PRIVATE.v4(10), 6443);
    let balancer = Relay::start(&control.host, 8443, server, no_greeting);
    let mut cluster = cluster_on(world, &control);
    let admin = control.kubeconfig("admin");
    let flags = format!("--kubeconfig {admin} --api-server https://10.68.48.10:8443");
    join(&mut cluster, &flags);
    let client = cluster.pod(0, "client", "");
    balancer.freeze();
    assert_silence_is_survived(&cluster, 0, &client);
    // All watches and requests share a connection.
    assert_eq!(balancer.greetings.lock().unwrap().len(), 2);
}

/// The embedded API on n1, and on n2 an agent that reaches it through a front.
fn behind_a_front(world: &World) -> (Cluster<'_>, Arc<Front>) {
    let mut cluster = Cluster::start(world, 1, "");
    let api = Api::new(&cluster.nodes[0], &cluster.api.kubeconfig);
    let front = Front::start(&cluster.nodes[0], 8001, api);
    let server = json!({"server": "http://10.68.48.11:8001"});
    write_kubeconfig(world, "front", server, json!({}));
    join(&mut cluster, "--dns --kubeconfig front");
    (cluster, front)
}

fn a_pod_waits_for_a_watch_that_lags(world: &World) {
    let (cluster, front) = behind_a_front(world);
    let client = cluster.pod(1, "client", "");
    let readings = || front.count("/namespaces/default/networkpolicies");
    let mut policy = deny_all();
    policy["spec"]["podSelector"] = json!({"matchLabels": {"app": "db"}});
    // First the policy is late, and then the label by which it selects a Pod that is known.
    for (name, lagging) in [("a", "/networkpolicies"), ("b", "/pods")] {
        let labels = if name == "a" { "app=db" } else { "" };
        let uid = cluster.api.create(&objects::pod(name, "n2", labels))["metadata"]["uid"].take();
        crate::convergence::await_sync(&cluster, 1);
        *front.held.lock().unwrap() = Some(lagging);
        cluster.api.put(&policy);
        let label = json!({"metadata": {"labels": {"app": "db"}}});
        cluster.api.patch("Pod", name, label);
        let (sandbox, before) = (cni::sandbox(name), readings());
        let _server = serve(&sandbox, POD_PORT);
        let uid = uid.as_str().unwrap();
        let pod = format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID={uid}");
        let (node, config) = (&cluster.nodes[1], cluster.cni_config(1));
        let variables = [("CNI_ARGS", pod.as_str())];
        let add = || cni::call(&world.marline, node, "ADD", &sandbox, &config, &variables);
        std::thread::scope(|scope| {
            let adding = scope.spawn(add);
            eventually(true, || adding.is_finished() || readings() > before + 1);
            assert!(!adding.is_finished(), "it started while {lagging} lagged");
            *front.held.lock().unwrap() = None;
            let address = cni::addresses(&adding.join().unwrap())[0];
            assert_eq!(ask(&client, (address, POD_PORT).into()), Reply::Silence);
        });
    }
    // With nothing late, one reading is enough.
    let before = readings();
    cluster.pod(1, "c", "app=db");
    assert!(readings() <= before + 2);
}

fn a_starting_api_takes_nothing_away(world: &World) {
    let (mut cluster, front) = behind_a_front(world);
    let dig = "dig +short +time=1 +tries=1 @10.96.0.10 kubernetes.default.svc.cluster.local";
    let resolve = |cluster: &Cluster| cluster.on(1, dig).finished().stdout;
    eventually("10.96.0.1\n", || resolve(&cluster));
    let has_range = |cluster: &Cluster| cluster.sh(1, "nft list ruleset").contains("10.96.0.0/12");
    let await_requests = |text: &str, more: usize| {
        let before = front.count(text);
        eventually(true, || front.count(text) >= before + more);
    };
    // The agent starts together with the API, which comes to Services and their ranges last.
    for (status, earlier_starts) in [(403, 1), (404, 2)] {
        cluster.kill(1);
        front.refuse("/", status);
        launch(world, &mut cluster.nodes[1]);
        await_requests("/nodes", 2);
        front.refuse("/service", status);
        await_requests("/services?", 2);
        front.accept();
        eventually(earlier_starts + 1, || starts(&cluster.nodes[1]));
        assert!(has_range(&cluster), "after {status}");
        eventually("10.96.0.1\n", || resolve(&cluster));
    }
    // The API starts again under the agent.
    for status in [503, 403, 404] {
        front.refuse("/", status);
        await_requests("/servicecidrs", 1);
        assert!(has_range(&cluster) && !api_findings(&cluster, 1).is_empty());
    }
    front.accept();
    eventually(0, || api_findings(&cluster, 1).len());
    eventually("10.96.0.1\n", || resolve(&cluster));
}

fn a_lost_api_makes_the_agent_unready_and_leaves_it_alive(world: &World) {
    let (cluster, front) = behind_a_front(world);
    let client = cluster.pod(1, "client", "");
    front.refuse("/", 401);
    let (_, added) = cluster.add(1, &objects::pod("late", "n2", ""), Value::Null);
    eventually("503", || probe(&cluster, 1, "/readyz"));
    assert_has(&added.stdout, &["\"code\":11", "which NetworkPolicies"]);
    assert_eq!(api_findings(&cluster, 1)[0], "error");
    for path in ["/livez", "/healthz"] {
        assert_eq!(probe(&cluster, 1, path), "200");
    }
    assert_eq!(ask(&cluster.nodes[1], client.port()).name(), "client");
    front.accept();
    eventually(0, || api_findings(&cluster, 1).len());
    assert_eq!(probe(&cluster, 1, "/readyz"), "200");
}

/// The line of shell that starts a daemon again.
fn command_line(daemon: &Daemon) -> String {
    let words = std::fs::read_to_string(format!("/proc/{}/cmdline", daemon.id())).unwrap();
    format!("cd cp-control; exec {}", words.replace('\0', " "))
}

fn an_api_restored_from_a_backup_is_listed_again(world: &World) {
    let mut control = control_plane(world, "");
    let mut node = Node::new(world, 0, "--kubeconfig agent");
    let user = json!({"token": control.api.token});
    write_kubeconfig(world, "agent", reached_at(&control.api, &control.url), user);
    control
        .api
        .create(&objects::object("Node", "n1", json!({})));
    launch(world, &mut node);
    let create = |name: &str, address| {
        let spec = json!({"clusterIP": address});
        control.api.create(&service(name, spec));
    };
    let programmed = || {
        let rules = world.shell(&node, "nft list ruleset").ok();
        ["10.96.0.51 ", "10.96.0.52 "].map(|address| rules.contains(address))
    };
    create("kept", "10.96.0.51");
    eventually([true, false], programmed);
    control.etcd.signal(Signal::STOP);
    control
        .shell(world, "cp -a /run/cp-control /run/backup")
        .ok();
    control.etcd.signal(Signal::CONT);
    // These put the agent further ahead than the API gets by starting.
    for number in 0..60 {
        let label = json!({"metadata": {"labels": {"round": number.to_string()}}});
        control.api.patch("Service", "kept", label);
    }
    control.api.delete("Service", "kept");
    create("lost", "10.96.0.52");
    eventually([false, true], programmed);

    let lines = [&control.etcd, &control.server].map(command_line);
    for daemon in [&mut control.server, &mut control.etcd] {
        daemon.signal(Signal::KILL);
        daemon.exit_code();
    }
    let restore = "rm -r /run/cp-control; mv /run/backup /run/cp-control";
    control.shell(world, restore).ok();
    let _restored = lines.map(|line| world.start("restored", control.shell(world, &line)));
    within(120, Some(200), || {
        let answer = control.api.try_send("GET", "/readyz", JSON, b"");
        answer.ok().map(|(code, _)| code)
    });
    eventually([true, false], programmed);
}
