//! Fills a snapshot: first from the API and this host, then from the nodes that matter.

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures_util::future::join_all;
use marline_client::{ApiError, Client};
use marline_model::objects::{Name, Pod};

use super::host::inspect_host;
use super::inspection::Inspection;
use super::snapshot::Snapshot;
use super::{api, dns, peers};

/// Each node takes an exec, so a large cluster is not inspected whole.
const MAX_INSPECTED: usize = 16;

/// What a survey needs from the program that runs it.
pub struct Environment {
    pub state_dir: PathBuf,
    pub host_name: String,
    /// Shows a line in place of the last one. An empty line clears it.
    pub progress: fn(&str),
    /// The output of `marline inspect` on a node that has no agent pod, if it can be run there.
    pub inspect_directly: fn(&str) -> anyhow::Result<Option<Vec<u8>>>,
}

pub struct Survey {
    pub snapshot: Snapshot,
    client: Client,
    environment: Environment,
}

impl Survey {
    pub async fn start(client: Client, environment: Environment) -> Result<Survey, ApiError> {
        let mut snapshot = api::read(&client, environment.progress).await?;
        if let Ok(own) = inspect_host(&environment.state_dir, &environment.host_name)
            && let Some(name) = own_node(&snapshot, &own, &environment.host_name)
        {
            snapshot.add_inspection(&name, own);
            snapshot.here = Some(name);
        }
        Ok(Survey {
            snapshot,
            client,
            environment,
        })
    }

    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) fn progress(&self) -> fn(&str) {
        self.environment.progress
    }

    /// Reads these nodes too, as far as the caller's rights allow.
    pub async fn inspect(&mut self, nodes: Vec<String>) {
        let nodes: Vec<_> = BTreeSet::from_iter(nodes)
            .into_iter()
            .filter(|node| self.snapshot.nodes.contains_key(node))
            .filter(|node| !self.snapshot.inspections.contains_key(node))
            .take(MAX_INSPECTED)
            .collect();
        self.progress()(&format!("inspecting {} nodes", nodes.len()));
        let outcomes = join_all(nodes.iter().map(|node| self.inspect_remote(node))).await;
        for (node, outcome) in nodes.iter().zip(outcomes) {
            match outcome {
                Ok(Some(inspection)) => self.snapshot.add_inspection(node, inspection),
                Ok(None) => {}
                Err(error) => self.snapshot.gaps.push(format!("node {node}: {error}")),
            }
        }
        self.probe_peers(nodes);
        self.progress()("");
    }

    pub(crate) async fn look_up(&mut self, name: &str, namespace: &str) {
        self.snapshot.dns_attempts = dns::look_up(&self.snapshot, name, namespace).await;
    }

    async fn inspect_remote(&self, node: &str) -> anyhow::Result<Option<Inspection>> {
        let output = match agent_pod(&self.snapshot, node) {
            Some(pod) => Some(self.client.exec(pod, &["marline", "inspect"]).await?),
            None => (self.environment.inspect_directly)(node)?,
        };
        let inspection = output.map(|output| serde_json::from_slice(&output));
        Ok(inspection.transpose()?)
    }

    fn probe_peers(&mut self, nodes: Vec<String>) {
        let with_address = |name: String| {
            let address = self.snapshot.nodes.get(&name)?.published.first()?.addr();
            Some((name, address))
        };
        let peers = nodes.into_iter().filter_map(with_address).collect();
        if let Some(here) = &self.snapshot.here
            && let Some(own) = self.snapshot.inspections.get_mut(here)
        {
            peers::probe_all(own, peers);
        }
    }
}

/// The node that this host is. Private addresses repeat, so a laptop could pass for a node by its
/// address alone. It must also have the node's name, or run a kubelet.
fn own_node(snapshot: &Snapshot, own: &Inspection, host_name: &str) -> Option<String> {
    let own_name = own.report.as_ref().map_or(host_name, |report| &report.node);
    let has_name = |name: &str| name.split('.').next() == own_name.split('.').next();
    let has_address = |name: &str| {
        let mut addresses = snapshot.addresses_of(name).into_iter();
        addresses.any(|address| own.host.find(address).is_some())
    };
    let mut names = snapshot.nodes.keys();
    names
        .find(|name| has_address(name) && (has_name(name) || own.kubelet.running))
        .cloned()
}

fn agent_pod<'a>(snapshot: &'a Snapshot, node: &str) -> Option<&'a Name> {
    let is_agent = |pod: &Pod| {
        let app = pod.labels.get("app.kubernetes.io/name");
        pod.node == node && pod.host_network && app.is_some_and(|app| app == "marline")
    };
    let mut pods = snapshot.pods_in("kube-system");
    pods.find(|(_, pod)| is_agent(pod)).map(|(name, _)| name)
}
