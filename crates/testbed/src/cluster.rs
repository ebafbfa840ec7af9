//! A cluster on the embedded API: `marline up` on the first node, and agents on the others.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::process::Command;

use marline_lab::{Host, PRIVATE, PUBLIC};
use serde_json::{Value, json};

use crate::api::Api;
use crate::objects::{self, POD_PORT};
use crate::process::Finished;
use crate::traffic::{Server, serve};
use crate::{Daemon, Run, World, cni, eventually};

pub struct Node {
    pub host: Host,
    pub private: IpAddr,
    pub public: IpAddr,
    pub daemon: Option<Daemon>,
    /// What its daemon is started with.
    pub flags: String,
}

pub struct Cluster<'a> {
    pub world: &'a World,
    pub nodes: Vec<Node>,
    pub api: Api,
}

/// A sandbox with a server in it, attached through the CNI plugin.
pub struct Pod {
    pub host: Host,
    pub addresses: Vec<IpAddr>,
    pub server: Option<Server>,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Pod {
    pub fn ip(&self) -> IpAddr {
        self.addresses[0]
    }

    pub fn port(&self) -> SocketAddr {
        SocketAddr::new(self.ip(), POD_PORT)
    }
}

impl Node {
    pub fn new(world: &World, index: usize, flags: &str) -> Node {
        let last = 11 + index as u8;
        Node {
            host: world.host(&format!("n{}", index + 1), last),
            private: PRIVATE.v4(last),
            public: PUBLIC.v4(last),
            daemon: None,
            flags: flags.to_owned(),
        }
    }

    fn start(&mut self, world: &World) {
        let role = if self.name == "n1" {
            "up --cluster-network priv0"
        } else {
            "agent --register-node --dns --kubeconfig n1/kubeconfig-peers"
        };
        let daemon = self.daemon.insert(world.start(
            &self.host.name,
            world.shell(&self.host, &format!("exec marline {role} {}", self.flags)),
        ));
        let socket = world.path(&self.host.name).join("agent.sock");
        eventually(true, || {
            assert!(!daemon.has_ended(), "{}", daemon.log());
            std::os::unix::net::UnixStream::connect(&socket).is_ok()
                && world.path("n1/kubeconfig").exists()
        });
    }

    pub fn log(&self) -> String {
        self.daemon.as_ref().unwrap().log()
    }
}

impl<'a> Cluster<'a> {
    /// Every daemon gets `flags`.
    pub fn start(world: &'a World, nodes: usize, flags: &str) -> Cluster<'a> {
        Cluster::of(
            world,
            (0..nodes)
                .map(|index| Node::new(world, index, flags))
                .collect(),
        )
    }

    pub fn of(world: &'a World, mut nodes: Vec<Node>) -> Cluster<'a> {
        for node in nodes.iter_mut() {
            node.start(world);
        }
        let api = Api::new(&nodes[0], &world.path("n1/kubeconfig"));
        for node in &nodes {
            eventually(true, || {
                api.get("Node", &node.name)["metadata"]["annotations"]["marline.dev/addresses"]
                    .is_string()
            });
        }
        Cluster { world, nodes, api }
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node].daemon = None;
    }

    /// Kills the daemon with -9 if it runs, and starts it.
    pub fn restart(&mut self, node: usize) {
        self.kill(node);
        self.nodes[node].start(self.world);
    }

    /// A line of shell on a node, where `kubectl` and `marline` reach this cluster.
    pub fn on(&self, node: usize, line: &str) -> Command {
        let mut command = self.world.shell(&self.nodes[node], line);
        command.env(
            "KUBECONFIG",
            self.world.path(if node == 0 {
                "n1/kubeconfig"
            } else {
                "n1/kubeconfig-peers"
            }),
        );
        command
    }

    #[track_caller]
    pub fn sh(&self, node: usize, line: &str) -> String {
        self.on(node, line).ok()
    }

    pub fn status(&self, node: usize) -> Value {
        self.on(node, "marline status -o json").finished().json()
    }

    /// The codes of the errors that `marline status` shows.
    pub fn errors(&self, node: usize) -> Vec<String> {
        let status = self.status(node);
        let errors = status["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|finding| finding["severity"] == "error");
        errors
            .map(|finding| finding["code"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn cni_config(&self, node: usize) -> Value {
        json!({
            "cniVersion": "1.1.0",
            "name": "marline",
            "type": "marline",
            "stateDir": self.world.path(&self.nodes[node].name),
        })
    }

    pub fn cni(&self, node: usize, command: &str, sandbox: &Host) -> Finished {
        cni::call(
            &self.world.marline,
            &self.nodes[node],
            command,
            sandbox,
            &self.cni_config(node),
            &[],
        )
    }

    /// Creates `pod` and calls ADD for it, and no more.
    pub fn add(&self, node: usize, pod: &Value, runtime_config: Value) -> (Host, Finished) {
        let stored = self.api.create(pod);
        let field = |name: &str| stored["metadata"][name].as_str().unwrap();
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_UID={}",
            field("namespace"),
            field("name"),
            field("uid")
        );
        let (mut config, sandbox) = (self.cni_config(node), cni::sandbox(field("name")));
        config["runtimeConfig"] = runtime_config;
        let added = cni::call(
            &self.world.marline,
            &self.nodes[node],
            "ADD",
            &sandbox,
            &config,
            &[("CNI_ARGS", &arguments)],
        );
        (sandbox, added)
    }

    #[track_caller]
    pub fn pod_from(&self, node: usize, pod: &Value, runtime_config: Value) -> Pod {
        let (host, added) = self.add(node, pod, runtime_config);
        let pod_of = Pod {
            addresses: cni::addresses(&added),
            server: Some(serve(&host, POD_PORT)),
            host,
        };
        let name = format!(
            "{}/{}",
            pod["metadata"]["namespace"].as_str().unwrap_or("default"),
            pod_of.name
        );
        self.api
            .patch("Pod", &name, objects::running(&pod_of.addresses));
        pod_of
    }

    /// A ready pod. `name` may have a namespace; `labels` is `key=value,key=value`.
    #[track_caller]
    pub fn pod(&self, node: usize, name: &str, labels: &str) -> Pod {
        self.pod_from(
            node,
            &objects::pod(name, &self.nodes[node].name, labels),
            Value::Null,
        )
    }

    /// Ends a pod of the namespace `default`.
    pub fn remove(&self, node: usize, pod: Pod) {
        assert_eq!(self.cni(node, "DEL", &pod).code, 0);
        self.api.delete("Pod", &pod.name);
    }

    /// marline's rules and routes on a node, in a form that does not depend on their history.
    pub fn kernel_state(&self, node: usize) -> Vec<String> {
        let mut lines = Vec::new();
        let ruleset: Value =
            serde_json::from_str(&self.sh(node, "nft -j -s list ruleset")).unwrap();
        let mut position = std::collections::HashMap::<String, usize>::new();
        for (kind, mut item) in ruleset["nftables"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|entry| entry.as_object().unwrap().clone())
        {
            item.as_object_mut().unwrap().remove("handle");
            let elements = item
                .as_object_mut()
                .unwrap()
                .remove("elem")
                .filter(|_| !item["flags"].to_string().contains("timeout"));
            lines.extend(
                elements
                    .iter()
                    .flat_map(|all| all.as_array().unwrap())
                    .map(|element| {
                        format!(
                            "{} {} {} {element}",
                            item["family"], item["table"], item["name"]
                        )
                    }),
            );
            let place = position
                .entry(format!(
                    "{kind} {} {} {} {}",
                    item["family"], item["table"], item["chain"], item["name"]
                ))
                .or_default();
            *place += 1;
            lines.push(format!("{kind} {place} {item}"));
        }
        let routes = "for v in 4 6; do ip -$v route show table all proto 109; ip -$v rule; done; \
                      ip neigh show nud permanent; bridge fdb show | grep marline || :";
        lines.extend(self.sh(node, routes).lines().map(str::to_owned));
        lines.sort();
        lines
    }
}
