//! The connection to the API, when the network, the server or the credentials change under it.

pub mod credentials;
pub mod dialing;
mod middleboxes;
pub mod outages;

use marline_testbed::api::Api;
use marline_testbed::cluster::{Cluster, Node};
use marline_testbed::kubernetes::ControlPlane;
use marline_testbed::objects::object;
use marline_testbed::{PRIVATE, Run, World, eventually};
use serde_json::{Value, json};

/// A kube-apiserver on the host `cp`, with marline's kinds and rights.
pub fn control_plane(world: &World, flags: &str) -> ControlPlane {
    let control = ControlPlane::start(world, &world.host("cp", 10), PRIVATE.v4(10), false, flags);
    let install = "marline install | kubectl apply -f - &&
        kubectl wait --for condition=Established crd --all &&
        kubectl create serviceaccount default";
    control.shell(world, install).ok();
    control
}

/// Writes the kubeconfig `name`, from the fields of its cluster and its user.
pub fn write_kubeconfig(world: &World, name: &str, cluster: Value, user: Value) {
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    });
    world.write(name, kubeconfig.to_string());
}

/// The cluster of `api`'s kubeconfig, as reached at another `server`.
fn reached_at(api: &Api, server: &str) -> Value {
    let text = std::fs::read_to_string(&api.kubeconfig).unwrap();
    let kubeconfig: Value = serde_saphyr::from_str(&text).unwrap();
    let mut cluster = kubeconfig["clusters"][0]["cluster"].clone();
    let own = cluster["server"].as_str().unwrap().replace("https://", "");
    cluster["tls-server-name"] = own.split(':').next().into();
    cluster["server"] = server.into();
    cluster
}

/// Starts the agent of a node that has no kubelet, without waiting for it.
fn launch(world: &World, node: &mut Node) {
    node.daemon = None;
    let line = format!(
        "exec marline agent --cni-bin-dir cni --cni-conf-dir cni {}",
        node.flags
    );
    node.daemon = Some(world.start(&node.name, world.shell(node, &line)));
}

fn starts(node: &Node) -> usize {
    node.log().matches(" is ready").count()
}

/// Adds a node whose agent gets `flags`, and waits until it takes pods.
pub fn join(cluster: &mut Cluster, flags: &str) {
    let mut node = Node::new(cluster.world, cluster.nodes.len(), flags);
    cluster.api.create(&object("Node", &node.name, json!({})));
    launch(cluster.world, &mut node);
    eventually(1, || starts(&node));
    cluster.nodes.push(node);
}

/// A cluster on that kube-apiserver, with no node yet.
pub fn cluster_on<'a>(world: &'a World, control: &ControlPlane) -> Cluster<'a> {
    Cluster {
        world,
        nodes: Vec::new(),
        api: Api::new(&control.host, &control.api.kubeconfig),
    }
}

pub fn deny_all() -> Value {
    let spec = json!({"podSelector": {}, "policyTypes": ["Ingress"]});
    object("NetworkPolicy", "deny-all", spec)
}
