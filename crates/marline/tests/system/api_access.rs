//! The agent as a client of an API that is busy, or whose tokens expire.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use marline_testbed::api::JSON;
use marline_testbed::kubernetes::ControlPlane;
use marline_testbed::objects::object;
use marline_testbed::{Host, PRIVATE, Run, World, eventually, within};
use serde_json::json;

tests! {
    "kubectl kube-apiserver etcd" => [a_rotated_service_account_token_is_picked_up],
    "" => [a_busy_api_is_asked_ever_less_often],
}

fn a_rotated_service_account_token_is_picked_up(world: &World) {
    let control = ControlPlane::start(world, &world.host("cp", 10), PRIVATE.v4(10), false, "");
    let sh = |line: &str| control.shell(world, line).ok();
    sh(
        "marline install | kubectl apply -f - && kubectl wait --for condition=Established crd \
         --all",
    );
    control.api.create(&object("Node", "n1", json!({})));
    // A token holds for as long as the Secret that it is bound to.
    let folder = "/var/run/secrets/kubernetes.io/serviceaccount";
    let issue = |secret: &str| {
        sh(&format!(
            "mkdir -p {folder}; cp cp-control/ca.crt {folder}; echo kube-system > \
             {folder}/namespace
             kubectl -n kube-system create secret generic {secret} >&2
             kubectl -n kube-system create token marline --bound-object-kind Secret \
             --bound-object-name {secret} > {folder}/next
             mv {folder}/next {folder}/token; cat {folder}/token"
        ))
    };
    let mut with_first = marline_testbed::api::Api::new(&control.host, &control.api.kubeconfig);
    with_first.token = issue("first");
    let line = "KUBERNETES_SERVICE_HOST=10.68.48.10 KUBERNETES_SERVICE_PORT=6443 exec marline \
                agent --cni-bin-dir cni --cni-conf-dir cni";
    let _agent = world.start("agent", world.shell(&world.host("n1", 11), line));
    let is_published = || {
        control.api.get("Node", "n1")["metadata"]["annotations"]["marline.dev/addresses"]
            .is_string()
    };
    eventually(true, is_published);

    issue("second");
    sh("kubectl -n kube-system delete secret first");
    eventually(401, || {
        with_first
            .try_send("GET", "/api/v1/nodes", JSON, b"")
            .unwrap()
            .0
    });
    sh("kubectl annotate node n1 marline.dev/addresses-");
    // The file is read again once a minute.
    within(120, true, is_published);
}

/// Answers every request with 429 and `headers`. Returns when it was asked for Services.
fn refuse_all(host: &Host, headers: &'static str) -> Arc<Mutex<Vec<Instant>>> {
    let listener = host.namespace.run(|| TcpListener::bind("127.0.0.1:8001"));
    let (listener, asked) = (listener.unwrap().unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let notes = asked.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            if head.starts_with("GET /api/v1/services") {
                notes.lock().unwrap().push(Instant::now());
            }
            let _ = write!(
                stream,
                "HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\n{headers}\r\n"
            );
        }
    });
    asked
}

fn a_busy_api_is_asked_ever_less_often(world: &World) {
    world.write(
        "busy",
        "current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\n\
         clusters: [{name: c, cluster: {server: 'http://127.0.0.1:8001'}}]",
    );
    // A busy machine can only make a pause longer, so these are its least lengths.
    for (last, headers, least) in [
        (11, "", &[20, 40, 80, 160, 320, 640][..]),
        (12, "Retry-After: 1\r\n", &[1000, 1000]),
    ] {
        let host = world.host(&format!("n{last}"), last);
        let asked = refuse_all(&host, headers);
        let proxy = world.start(
            &host.name,
            world.shell(
                &host,
                "exec marline proxy --kubeconfig busy --conntrack-max-per-core 0 --oom-score-adj 0",
            ),
        );
        eventually(true, || asked.lock().unwrap().len() > least.len());
        for (pair, least) in asked.lock().unwrap().windows(2).zip(least) {
            assert!(pair[1] - pair[0] >= Duration::from_millis(*least));
        }
        assert!(proxy.log().contains("429"));
        assert_eq!(world.shell(&host, "nft list ruleset").ok(), "");
    }
}
