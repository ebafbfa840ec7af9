//! Gathers the snapshot that `explain` and `map` work from. It only reads.

mod api;
mod local;

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;

use marline_client::Client;
use marline_explain::diagnosis::{Inspection, Snapshot};
use marline_lab::Host;

use crate::commands::lab;
use crate::options::{Cluster, StateDir};

/// Each takes an exec, so a large cluster is not inspected whole.
const MAX_INSPECTED: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    cluster: Cluster,
}

pub struct Survey {
    pub snapshot: Snapshot,
    pub client: Client,
}

/// One line on stderr that the next overwrites. Nothing, unless a person is watching.
pub fn progress(text: impl std::fmt::Display) {
    if std::io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

impl Survey {
    pub async fn start(options: &Options) -> anyhow::Result<Survey> {
        let client = options.cluster.client(&options.state.state_dir).await?;
        let mut snapshot = api::read(&client).await?;
        if let Ok(inspection) = local::inspect(&options.state.state_dir) {
            // Private addresses repeat, so a laptop could pass for a node; its name has to fit too.
            let is_here = |name: &&String| {
                inspection
                    .report
                    .as_ref()
                    .map_or(crate::process::host_name(), |report| report.node.clone())
                    .split('.')
                    .next()
                    == name.split('.').next()
            };
            let has_address = |name: &&String| {
                snapshot
                    .addresses_of(name)
                    .iter()
                    .any(|address| inspection.host.find(*address).is_some())
            };
            snapshot.here = snapshot
                .nodes
                .keys()
                .filter(has_address)
                .find(|name| is_here(name) || inspection.kubelet.running)
                .cloned();
            if let Some(name) = snapshot.here.clone() {
                snapshot.add_inspection(&name, inspection);
            }
        }
        Ok(Survey { snapshot, client })
    }

    /// Reads these nodes too, as far as the caller's rights allow.
    pub async fn inspect(&mut self, nodes: impl IntoIterator<Item = String>) {
        let snapshot = &self.snapshot;
        let nodes: std::collections::BTreeSet<_> = nodes
            .into_iter()
            .filter(|node| {
                snapshot.nodes.contains_key(node) && !snapshot.inspections.contains_key(node)
            })
            .collect();
        let nodes: Vec<_> = nodes.into_iter().take(MAX_INSPECTED).collect();
        progress(format_args!("inspecting {} nodes", nodes.len()));
        let found =
            futures_util::future::join_all(nodes.iter().map(|node| self.inspect_remote(node)))
                .await;
        for (node, inspection) in nodes.iter().zip(found) {
            match inspection {
                Ok(inspection) => inspection
                    .into_iter()
                    .for_each(|inspection| self.snapshot.add_inspection(node, inspection)),
                Err(error) => self.snapshot.gaps.push(format!("node {node}: {error}")),
            }
        }
        let peers: Vec<_> = nodes
            .iter()
            .filter_map(|node| {
                Some((
                    node.clone(),
                    self.snapshot.nodes.get(node)?.published.first()?.addr(),
                ))
            })
            .collect();
        if let Some(own) = self
            .snapshot
            .here
            .clone()
            .and_then(|here| self.snapshot.inspections.get_mut(&here))
        {
            local::call_peers(own, peers);
        }
        progress("");
    }

    async fn inspect_remote(&self, node: &str) -> anyhow::Result<Option<Inspection>> {
        let is_agent = |pod: &marline_model::objects::Pod| {
            pod.node == node
                && pod.host_network
                && pod
                    .labels
                    .get("app.kubernetes.io/name")
                    .is_some_and(|name| name == "marline")
        };
        let output = match (
            self.snapshot
                .pods_in("kube-system")
                .find(|(_, pod)| is_agent(pod)),
            Host::open(node),
        ) {
            (Some((name, _)), _) => self.client.exec(name, &["marline", "inspect"]).await?,
            (None, Ok(host)) if lab::is_inside() => {
                lab::command_on(&host, "/proc/self/exe")?
                    .arg("inspect")
                    .output()?
                    .stdout
            }
            _ => return Ok(None),
        };
        Ok(Some(serde_json::from_slice(&output)?))
    }
}

pub fn print_inspection(state_dir: &Path) -> anyhow::Result<ExitCode> {
    serde_json::to_writer(
        std::io::BufWriter::new(std::io::stdout()),
        &local::inspect(state_dir)?,
    )?;
    Ok(ExitCode::SUCCESS)
}
