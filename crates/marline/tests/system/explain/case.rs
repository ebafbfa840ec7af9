//! A cluster with a client pod, and the steps that the tests of `explain` share.

use std::net::SocketAddr;

use marline_testbed::cluster::Cluster;
use marline_testbed::objects::service;
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{Reply, ask};
use marline_testbed::{Daemon, Host, Run, World, eventually};
use serde_json::{Value, json};

pub const FROM_POD: &str = "svc/web --from pod/client";

/// The command that a finding's fix sets in backticks.
pub fn command_in(finding: &Value) -> &str {
    finding["fix"].as_str().unwrap().split('`').nth(1).unwrap()
}

pub struct Case<'a> {
    pub cluster: Cluster<'a>,
    pub client: marline_testbed::cluster::Pod,
}

impl<'a> Case<'a> {
    pub fn new(world: &'a World, nodes: usize, flags: &str) -> Self {
        let cluster = Cluster::start(world, nodes, flags);
        Case {
            client: cluster.pod(0, "client", "app=client"),
            cluster,
        }
    }

    pub fn run(&self, node: usize, flags: &str, listen: &str) -> Daemon {
        let pod = self.cluster.world.start(
            "pod",
            self.cluster.on(
                node,
                &format!(
                    "exec marline run web -l app=web {flags} -- {}",
                    crate::pod_server::server(listen)
                ),
            ),
        );
        eventually(true, || {
            self.cluster
                .on(node, "marline inspect")
                .finished()
                .stdout
                .contains(&format!("{}\"", listen.rsplit(':').next().unwrap()))
                && !self.cluster.api.get("Pod", "web").is_null()
        });
        pod
    }

    pub fn explain(&self, arguments: &str) -> (u8, Value) {
        let finished = self
            .cluster
            .on(0, &format!("marline explain {arguments} -o json"))
            .finished();
        (finished.code, finished.json())
    }

    /// Returns the first finding, which must be an error with this code.
    #[track_caller]
    pub fn diagnose(&self, arguments: &str, code: &str, words: &[&str]) -> Value {
        eventually((1, json!(code)), || {
            Some(self.explain(arguments))
                .map(|(exit, explanation)| (exit, explanation["findings"][0]["code"].clone()))
                .unwrap()
        });
        let finding = self.explain(arguments).1["findings"][0].take();
        assert_has(&format!("{} {}", finding["message"], finding["fix"]), words);
        finding
    }

    #[track_caller]
    pub fn fails(&self, from: &Host, target: SocketAddr) {
        eventually(false, || matches!(ask(from, target), Reply::From(..)));
    }

    #[track_caller]
    pub fn works(&self, from: &Host, target: SocketAddr, arguments: &str) {
        eventually("web", || ask(from, target).name());
        eventually(0, || self.explain(arguments).0);
    }

    #[track_caller]
    pub fn mend(
        &self,
        from: &Host,
        target: SocketAddr,
        arguments: &str,
        code: &str,
        words: &[&str],
    ) {
        self.fails(from, target);
        self.cluster
            .sh(0, command_in(&self.diagnose(arguments, code, words)));
        self.works(from, target, arguments);
    }

    pub fn web(&self, mut spec: Value) -> Value {
        spec["selector"] = json!({"app": "web"});
        spec["ports"] = json!([{"port": 80, "targetPort": 8080}]);
        self.cluster.api.put(&service("web", spec))
    }
}
