//! Credentials that are renewed, and that must stay secret.

use std::net::SocketAddr;

use marline_testbed::cluster::{Cluster, Node};
use marline_testbed::process::assert_has;
use marline_testbed::{PRIVATE, Run, World, eventually};
use serde_json::json;

use super::middleboxes::{Relay, no_greeting};
use super::{cluster_on, control_plane, join, launch, reached_at, starts, write_kubeconfig};

tests! {
    "kubectl kube-apiserver etcd openssl curl" => [renewed_certificates_are_followed],
    "" => [a_rejected_token_is_fetched_again, a_broken_kubeconfig_is_not_quoted],
    "mkfifo" => [a_kubeconfig_from_a_pipe_is_read_once],
}

/// Writes NAME.crt and NAME.key. The certificate is its own authority.
fn issue(world: &World, name: &str, subject: &str) {
    let line = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
         -subj {subject} -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:10.68.48.10 \
         -keyout {name}.key -out {name}.crt"
    );
    world.shell(&world.switch, &line).ok();
}

fn renewed_certificates_are_followed(world: &World) {
    let sh = |line: &str| world.shell(&world.switch, line).ok();
    issue(world, "client", "/O=system:masters/CN=first");
    sh("cp client.crt clients.crt");
    let control = control_plane(world, "--client-ca-file ../clients.crt");
    let server = SocketAddr::new(PRIVATE.v4(10), 6443);
    let balancer = Relay::start(&control.host, 8443, server, no_greeting);
    sh("cp cp-control/ca.crt ca.crt");
    write_kubeconfig(
        world,
        "agent",
        json!({"server": "https://10.68.48.10:8443", "certificate-authority": "ca.crt"}),
        json!({"client-certificate": "client.crt", "client-key": "client.key"}),
    );
    let mut cluster = cluster_on(world, &control);
    join(&mut cluster, "--kubeconfig agent");
    // The agent has to see the change, and to write.
    let assert_agent_works = || {
        let key = "marline.dev/addresses";
        let removal = json!({"metadata": {"annotations": {key: null}}});
        cluster.api.patch("Node", "n1", removal);
        eventually(true, || {
            cluster.api.get("Node", "n1")["metadata"]["annotations"][key].is_string()
        });
    };
    let request = "curl -sf --cacert ca.crt --cert client.crt --key client.key \
                   https://10.68.48.10:6443/api";
    let accepts_files = || control.shell(world, request).finished().code == 0;

    issue(world, "client", "/O=system:masters/CN=second");
    sh("cp client.crt clients.crt");
    eventually(true, accepts_files);
    assert_agent_works();

    issue(world, "cp-control/server", "/CN=api");
    sh("cp cp-control/server.crt ca.crt");
    eventually(true, accepts_files);
    balancer.close_all();
    assert_agent_works();
}

fn a_rejected_token_is_fetched_again(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let server = reached_at(&cluster.api, "https://10.68.48.11:6443");
    let script = r#"echo "{\"status\": {\"token\": \"$(cat token)\"}}""#;
    let plugin = json!({"exec": {"command": "sh", "args": ["-c", script]}});
    let users = [
        plugin,
        json!({"tokenFile": "token"}),
        json!({"token": "old"}),
    ];
    for (index, user) in users.into_iter().enumerate() {
        world.write("token", "old\n");
        write_kubeconfig(world, "agent", server.clone(), user.clone());
        let mut node = Node::new(world, index + 1, "--register-node --kubeconfig agent");
        launch(world, &mut node);
        eventually(true, || node.log().contains("Unauthorized"));
        world.write("token", format!("{}\n", cluster.api.token));
        if user["token"].is_string() {
            let renewed = json!({"token": cluster.api.token});
            write_kubeconfig(world, "agent", server.clone(), renewed);
        }
        eventually(1, || starts(&node));
    }
}

fn a_kubeconfig_from_a_pipe_is_read_once(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    cluster.sh(0, "mkfifo pipe");
    let _writer = world.start("writer", cluster.on(0, "cat n1/kubeconfig-peers > pipe"));
    join(&mut cluster, "--kubeconfig pipe");
    // Files would be read again for a request that comes a second after the start.
    let started = std::time::Instant::now();
    let mut names = (0..).map(|number| format!("p{number}"));
    eventually(true, || {
        let is_late = started.elapsed().as_secs() > 1;
        cluster.remove(1, cluster.pod(1, &names.next().unwrap(), ""));
        is_late
    });
}

fn a_broken_kubeconfig_is_not_quoted(world: &World) {
    world.write(
        "broken",
        "users:\n- name: u\n  user:\n    token: s3cret\n\tas: someone\n",
    );
    for command in [
        "agent --kubeconfig broken",
        "proxy --kubeconfig broken --conntrack-max-per-core 0 --oom-score-adj 0",
        "status --kubeconfig broken",
        "explain svc/web --kubeconfig broken",
        "install --kubeconfig broken",
        "tenant --name t --tenant-kubeconfig broken --super-kubeconfig broken",
    ] {
        let line = format!("marline {command}");
        let finished = world.shell(&world.switch, &line).finished();
        let said = finished.stdout + &finished.stderr;
        assert!(!said.contains("s3cret"), "{said}");
        assert_has(&said, &["kubeconfig broken", "line 4"]);
    }
}
