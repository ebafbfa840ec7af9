//! Keeps this node's Node object true: its annotations and, where asked, its addresses.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use ipnet::IpNet;
use marline_client::kinds::{Node, Whole};
use marline_client::{ApiError, Backoff, Kind};
use marline_model::finding::{Code, Finding};
use marline_model::node::host::HostAddress;
use marline_model::objects::Name;
use marline_model::objects::well_known::{
    ADDRESSES_ANNOTATION, ENCAPSULATION_ANNOTATION, UNINITIALIZED_TAINT,
};
use marline_model::text::join;
use serde_json::{Value, json};

use crate::{Agent, State};
use marline_model::config::PodsConfig;

enum Step {
    Register,
    Patch(Value),
    DeclareNetworkUp,
    LiftTaint,
}

fn external_addresses(pods: &PodsConfig, state: &State, internal: &[IpAddr]) -> Vec<IpAddr> {
    let choice = state.own.outside(&state.host);
    let found: Vec<_> = choice.map_or(internal.to_vec(), |choice| {
        choice.addresses().map(HostAddress::address).collect()
    });
    if found == internal && state.own.public.is_none() && !pods.register_node {
        Vec::new()
    } else {
        found
    }
}

/// Two nodes that have swapped addresses would each wait for the other to give up its old one.
fn has_lost_address(state: &State, published: &[IpNet]) -> bool {
    let is_gone = |net: &IpNet| state.host.find(net.addr()).is_none();
    state.own.contested && published.iter().any(is_gone)
}

fn withdrawal() -> Step {
    Step::Patch(json!({"metadata": {"annotations": {ADDRESSES_ANNOTATION: null}}}))
}

/// For an agent that cannot start.
pub async fn withdraw_lost_address(agent: &Agent) {
    let is_due = agent.with(|state| {
        let node = state.nodes.get(agent.name());
        node.is_some_and(|node| has_lost_address(state, &node.published))
    });
    if is_due && let Err(error) = take(agent, withdrawal()).await {
        tracing::warn!(
            "cannot withdraw the old address of Node {}: {error}",
            agent.name()
        );
    }
}

fn next_step(agent: &Agent, pods: &PodsConfig, state: &State) -> Option<Step> {
    let Some(node) = state.nodes.get(agent.name()) else {
        return pods.register_node.then_some(Step::Register);
    };
    let published = Some(state.own.published()).filter(|published| !published.is_empty())?;
    if has_lost_address(state, &published) {
        return (!node.published.is_empty()).then(withdrawal);
    }
    let mut patch = json!({});
    if node.published != published || node.encapsulation != pods.encapsulation {
        patch["metadata"]["annotations"] = json!({
            ADDRESSES_ANNOTATION: join(&published, ","),
            ENCAPSULATION_ANNOTATION: pods.encapsulation,
        });
    }
    let sets_addresses = pods.set_node_addresses || pods.register_node;
    if sets_addresses {
        let internal: Vec<_> = published.iter().map(|net| net.addr()).collect();
        let external = external_addresses(pods, state, &internal);
        if node.internal_ips != internal || node.external_ips != external {
            let typed = [("InternalIP", internal), ("ExternalIP", external)]
                .into_iter()
                .flat_map(|(kind, all)| {
                    all.into_iter()
                        .map(move |address| json!({"type": kind, "address": address}))
                });
            patch["status"]["addresses"] = typed
                .chain([json!({"type": "Hostname", "address": agent.name()})])
                .collect();
        }
    }
    if patch != json!({}) {
        Some(Step::Patch(patch))
    } else if node.network_unavailable {
        Some(Step::DeclareNetworkUp)
    } else {
        (sets_addresses && node.uninitialized).then_some(Step::LiftTaint)
    }
}

/// Kubernetes always sends every one of these, and its Python client insists on them.
fn node_info() -> Value {
    let system = rustix::system::uname();
    json!({
        "kubeletVersion": concat!("marline-", env!("CARGO_PKG_VERSION")),
        "operatingSystem": "linux",
        "kernelVersion": system.release().to_string_lossy(),
        "architecture": system.machine().to_string_lossy(),
        "bootID": "",
        "containerRuntimeVersion": "",
        "kubeProxyVersion": "",
        "machineID": "",
        "osImage": "",
        "systemUUID": "",
    })
}

async fn take(agent: &Agent, step: Step) -> Result<(), ApiError> {
    let (client, name) = (&agent.client, Name::global(agent.name()));
    match step {
        Step::Register => {
            let ready = json!({
                "type": "Ready",
                "status": "True",
                "reason": "AgentStarted",
                "message": "marline registered this node",
            });
            let status = json!({"conditions": [ready], "nodeInfo": node_info()});
            client
                .create::<Node>(json!({
                    "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
                    "status": status,
                }))
                .await?
        }
        // Through the status, annotations need no right to change the node's labels or taints.
        Step::Patch(patch) => {
            client
                .merge(&format!("{}/status", Node::path(&name)), &patch)
                .await?
        }
        // Calico sets the condition when it stops, and no pod is scheduled to a node that has it.
        Step::DeclareNetworkUp => {
            let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
            let condition = json!({
                "type": "NetworkUnavailable",
                "status": "False",
                "reason": "MarlineIsUp",
                "message": "marline is this node's pod network",
                "lastTransitionTime": now,
                "lastHeartbeatTime": now,
            });
            let patch = json!({"status": {"conditions": [condition]}});
            client
                .merge_lists(&format!("{}/status", Node::path(&name)), &patch)
                .await?
        }
        Step::LiftTaint => {
            let node = client
                .get::<Whole<Node>>(&name)
                .await?
                .and_then(|node| node.slim)
                .unwrap_or_default();
            let taints: Vec<_> = node["spec"]["taints"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|taint| taint["key"] != UNINITIALIZED_TAINT)
                .collect();
            client
                .merge(
                    &Node::path(&name),
                    &json!({
                        "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
                        "spec": {"taints": taints},
                    }),
                )
                .await?
        }
    };
    Ok(())
}

pub async fn keep_published(agent: Rc<Agent>) {
    let Some(pods) = agent.pods() else { return };
    let mut backoff = Backoff::default();
    loop {
        let changed = agent.node_planned.notified();
        let Some(step) = next_step(&agent, pods, &agent.state()) else {
            backoff = Backoff::default();
            changed.await;
            continue;
        };
        let failure = take(&agent, step)
            .await
            .err()
            .filter(|error| error.code() != Some(409));
        let finding = |error| {
            Finding::error(
                Code::NodeNotPublished,
                format!("cannot update Node {}: {error}", agent.name()),
                "Check the agent's rights; `marline install` prints those that it needs.",
            )
        };
        agent
            .status
            .set_findings("publish", failure.as_ref().map(finding));
        // The pause grows if someone else keeps undoing the write.
        tokio::time::sleep(backoff.next_pause()).await;
        if failure.is_none() {
            let _ = tokio::time::timeout(Duration::from_secs(2), changed).await;
        }
    }
}
