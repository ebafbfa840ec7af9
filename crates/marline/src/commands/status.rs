//! `marline status`

use std::net::IpAddr;
use std::process::ExitCode;

use ipnet::IpNet;
use marline_client::kinds::{
    AddressBlock, AddressPool, EndpointSlice, Node, Pod, Service, ServiceCidr,
};
use marline_client::{ApiError, Client, Kind};
use marline_cni::protocol;
use marline_model::finding::{Code, Finding};
use marline_model::objects::Name;
use marline_model::plan::Report;
use marline_model::services::Catalog;
use marline_model::text::join;
use serde::Serialize;

use crate::options::{Cluster, StateDir};
use crate::output::{self, Format, say, table};
use crate::process;

/// Longer lists need `-o wide`.
const SHORT_LIST: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    cluster: Cluster,
    /// Only this namespace's pods and Services
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    healthy: bool,
    /// The node whose agent answered here.
    node: Option<String>,
    pod_ranges: Vec<IpNet>,
    service_ranges: Vec<IpNet>,
    nodes: Vec<NodeRow>,
    pods: Vec<PodRow>,
    services: Vec<ServiceRow>,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct NodeRow {
    name: Name,
    addresses: Vec<IpAddr>,
    external: Vec<IpAddr>,
    blocks: Vec<IpNet>,
}

#[derive(Serialize)]
struct PodRow {
    name: Name,
    addresses: Vec<IpAddr>,
    node: String,
    ready: bool,
}

#[derive(Serialize)]
struct ServiceRow {
    name: Name,
    addresses: Vec<IpAddr>,
    ports: Vec<String>,
    endpoints: Vec<IpAddr>,
}

async fn optional<K: Kind>(client: &Client) -> Result<Vec<K::Slim>, ApiError> {
    match client.list::<K>("").await {
        Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(Vec::new()),
        listed => Ok(listed?.into_iter().map(|(_, slim)| slim).collect()),
    }
}

async fn read_cluster(args: &Args, status: &mut Status) -> anyhow::Result<()> {
    let client = args.cluster.client(&args.state.state_dir).await?;
    let shown = |name: &Name| {
        args.namespace
            .as_ref()
            .is_none_or(|namespace| name.namespace() == namespace)
    };
    status.pod_ranges = optional::<AddressPool>(&client)
        .await?
        .iter()
        .map(|pool| pool.cidr)
        .collect();
    status.service_ranges = optional::<ServiceCidr>(&client).await?.concat();
    let blocks = optional::<AddressBlock>(&client).await?;
    for (name, node) in client.list::<Node>("").await? {
        let addresses = if node.published.is_empty() {
            node.internal_ips
        } else {
            node.published.iter().map(IpNet::addr).collect()
        };
        let blocks = if status.pod_ranges.is_empty() {
            node.pod_cidrs
        } else {
            blocks
                .iter()
                .filter(|block| block.node == name.name())
                .map(|block| block.cidr)
                .collect()
        };
        status.nodes.push(NodeRow {
            name,
            addresses,
            external: node.external_ips,
            blocks,
        });
    }
    let pods = client
        .list::<Pod>("")
        .await?
        .into_iter()
        .filter(|(name, _)| shown(name));
    status.pods = pods
        .map(|(name, pod)| PodRow {
            name,
            addresses: pod.addresses,
            node: pod.node,
            ready: pod.ready && !pod.terminating,
        })
        .collect();
    let mut catalog = Catalog::default();
    client
        .list::<EndpointSlice>("")
        .await?
        .into_iter()
        .for_each(|(name, slice)| catalog.set_slice(&name, Some(slice)).for_each(drop));
    for (name, service) in client
        .list::<Service>("")
        .await?
        .into_iter()
        .filter(|(name, _)| shown(name))
    {
        let endpoints = catalog
            .get(&name)
            .iter()
            .flat_map(|entry| entry.endpoints())
            .filter(|endpoint| endpoint.ready)
            .map(|endpoint| endpoint.address)
            .collect();
        status.services.push(ServiceRow {
            name,
            addresses: service.cluster_ips.into(),
            ports: service.ports.iter().map(ToString::to_string).collect(),
            endpoints,
        });
    }
    Ok(())
}

fn section(heading: &[&str], rows: impl ExactSizeIterator<Item = Vec<String>>, wide: bool) {
    let (count, limit) = (rows.len(), if wide { usize::MAX } else { SHORT_LIST });
    if count > 0 {
        say("");
        table(
            "",
            &[heading.iter().map(|word| word.to_string()).collect()]
                .into_iter()
                .chain(rows.take(limit))
                .collect::<Vec<_>>(),
        );
    }
    if count > limit {
        say(format_args!(
            "and {} more; -o wide shows all",
            count - limit
        ));
    }
}

fn print(status: &Status, report: Option<&Report>, wide: bool) {
    fn list<T: std::fmt::Display>(items: &[T]) -> String {
        if items.is_empty() {
            "-".to_owned()
        } else {
            join(items, ",")
        }
    }
    let mut head = vec![vec![
        "status".to_owned(),
        if status.healthy {
            "healthy"
        } else {
            "degraded"
        }
        .to_owned(),
    ]];
    if let Some(report) = report {
        head.push(vec![
            "this node".to_owned(),
            format!("{}, pod MTU {}", report.node, report.mtu),
        ]);
        for (label, choice) in [
            ("cluster network", &report.cluster_address),
            ("public network", &report.public_address),
        ] {
            head.extend(choice.iter().map(|choice| {
                vec![
                    label.to_owned(),
                    format!(
                        "{} on {} ({})",
                        choice.primary.net, choice.primary.link, choice.reason
                    ),
                ]
            }));
        }
        head.extend(
            report
                .dns
                .iter()
                .map(|(server, domain)| vec!["DNS".to_owned(), format!("{server}, for {domain}")]),
        );
    }
    head.extend([
        vec!["pod range".to_owned(), list(&status.pod_ranges)],
        vec!["Service range".to_owned(), list(&status.service_ranges)],
    ]);
    table("", &head);
    section(
        &["NODE", "ADDRESS", "EXTERNAL", "BLOCKS"],
        status.nodes.iter().map(|node| {
            vec![
                node.name.to_string(),
                list(&node.addresses),
                list(&node.external),
                list(&node.blocks),
            ]
        }),
        wide,
    );
    section(
        &["POD", "ADDRESS", "NODE", "READY"],
        status.pods.iter().map(|pod| {
            vec![
                pod.name.to_string(),
                list(&pod.addresses),
                pod.node.clone(),
                pod.ready.to_string(),
            ]
        }),
        wide,
    );
    let endpoints = |all: &[IpAddr]| {
        if wide || all.len() <= 3 {
            list(all)
        } else {
            format!("{} and {} more", list(&all[..3]), all.len() - 3)
        }
    };
    section(
        &["SERVICE", "CLUSTER-IP", "PORTS", "READY ENDPOINTS"],
        status.services.iter().map(|service| {
            vec![
                service.name.to_string(),
                list(&service.addresses),
                list(&service.ports),
                endpoints(&service.endpoints),
            ]
        }),
        wide,
    );
    output::findings(&status.findings);
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut status = Status::default();
    let report = protocol::report(&args.state.state_dir);
    let ran_here = args.state.state_dir.join(protocol::SOCKET).exists();
    let read = process::block_on(read_cluster(&args, &mut status));
    match (&report, read) {
        (Err(failure), Err(error)) if !ran_here => return Err(error.context(failure.to_string())),
        (_, Err(error)) => status.findings.push(Finding::warning(
            Code::ApiUnreachable,
            error,
            "Name the cluster with --kubeconfig.",
        )),
        (_, Ok(())) => {}
    }
    match &report {
        Ok(report) => {
            status.node = Some(report.node.clone());
            status.findings.splice(..0, report.findings.clone());
        }
        Err(failure) if failure.transient && ran_here => {
            status.findings.push(Finding::error(
                Code::AgentStopped,
                failure,
                "Start it. Until then traffic follows the last rules, and no pod can start.",
            ));
        }
        Err(_) => status.findings.push(Finding::info(
            Code::NotInspected,
            "no agent can be asked on this machine, so only the API's view is shown",
            "",
        )),
    }
    status.healthy = !status.findings.iter().any(Finding::is_error);
    args.output.print(&status, || {
        print(&status, report.as_ref().ok(), args.output == Format::Wide)
    })?;
    Ok(output::verdict(&status.findings))
}
