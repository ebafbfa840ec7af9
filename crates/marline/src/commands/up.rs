//! `marline up`

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::ArgMatches;
use ipnet::IpNet;
use marline_agent::Progress;
use marline_apiserver::{Folder, Manifests, Server, Unserved};
use marline_client::Client;
use marline_model::config::PodsConfig;
use marline_model::node::address::{Evidence, choose};
use marline_model::node::host::HostNetwork;
use marline_model::node::ranges::{
    DEFAULT_POD_RANGE, DEFAULT_SERVICE_RANGE, Role, first_free, overlaps,
};
use marline_model::settings::Setting;
use marline_model::text::{join, quoted};

use crate::options::{Daemon, NodeName};
use crate::output::say;
use crate::process;

/// The YAML parser takes tens of kilobytes for each level of nesting, up to the limit on those.
const API_STACK_BYTES: usize = 16 << 20;
pub const PID_FILE: &str = "up.pid";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Assignment {
    /// The API assigns them
    Internal,
    /// Services wait until someone sets them, as `marline tenant` does
    External,
}

#[derive(clap::Args, Default)]
pub struct ManifestArgs {
    /// Apply these manifests at start: a YAML or JSON file, a folder of them, or - for stdin
    #[arg(short, long, value_name = "FILE")]
    pub filename: Vec<PathBuf>,
    /// Of an application's manifests, apply the network's kinds and list the rest. Namespaces that
    /// they use are created
    #[arg(long)]
    pub skip_unserved: bool,
}

pub fn is_empty_folder(path: &Path) -> bool {
    std::fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

impl ManifestArgs {
    fn read(&self) -> anyhow::Result<Manifests> {
        let unserved = if self.skip_unserved {
            Unserved::Skip
        } else {
            Unserved::Refuse
        };
        // An empty drop-in folder must not keep a machine's network from starting.
        let mut paths = self.filename.clone();
        paths.retain(|path| !is_empty_folder(path));
        let manifests = Manifests::read(&paths, unserved)?;
        for object in manifests.skipped() {
            say(format_args!("skipped {object}"));
        }
        Ok(manifests)
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    manifests: ManifestArgs,
    /// The API's port
    #[arg(long, value_name = "PORT", default_value_t = 6443)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    api_port: u16,
    /// Where the API listens besides 127.0.0.1 [default: the node's address]
    #[arg(long, value_name = "ADDRESS")]
    advertise_address: Option<IpAddr>,
    /// Who gives Services their addresses and node ports
    #[arg(long, value_enum, default_value = "internal")]
    cluster_ip_assignment: Assignment,
    /// Run the API alone: a control plane with no node
    #[arg(long)]
    api_only: bool,
    #[command(flatten)]
    node: NodeName,
    #[command(flatten)]
    daemon: Daemon,
}

fn refuse_overlaps(
    pods: &[IpNet],
    services: &[IpNet],
    host: &HostNetwork,
    next_step: &str,
) -> anyhow::Result<()> {
    match overlaps(pods, services, host).first() {
        Some(overlap) => bail!(
            "{overlap}; {next_step} {}",
            if overlap.role == Role::Pod {
                "--pod-cidr"
            } else {
                "--service-cidr"
            }
        ),
        None => Ok(()),
    }
}

/// Stored ranges stay, and a flag can only add a family to them. With neither, the default is
/// used, or another private range if the default overlaps one in use.
fn settle_range(
    flag: &str,
    given: &[IpNet],
    stored: Vec<IpNet>,
    default: IpNet,
    taken: &[IpNet],
    host: &HostNetwork,
) -> anyhow::Result<Vec<IpNet>> {
    let mut ranges = stored.clone();
    for range in given.iter().filter(|range| !stored.contains(range)) {
        let is_new_family = !stored
            .iter()
            .any(|other| other.addr().is_ipv4() == range.addr().is_ipv4());
        ensure!(
            is_new_family,
            "{flag} {range} differs from the stored {}; leave the flag out, see \"Change a \
             setting\" in the manual, or start afresh with `marline reset`",
            join(&stored, ",")
        );
        ranges.push(*range);
    }
    if ranges.is_empty() {
        let free = first_free(default, taken, host).with_context(|| {
            format!("no private range is free on this host; name one with {flag}")
        })?;
        if free != default {
            tracing::warn!(
                "the default {flag}, {default}, overlaps a network in use here; using {free} from \
                 now on"
            );
        }
        ranges.push(free);
    }
    Ok(ranges)
}

fn open_folder(args: &Args, pods: &mut PodsConfig, host: &HostNetwork) -> anyhow::Result<Folder> {
    refuse_overlaps(
        &pods.pod_ranges,
        &pods.service_ranges,
        host,
        "choose another",
    )?;
    let charge = (!args.api_only).then(|| marline_agent::take_charge(true, true));
    // A second `up` on one folder fails both steps. The folder's error is the more useful one, so
    // only a lack of privilege is reported before it.
    if let Some(Err(error @ marline_agent::Error::NotPermitted(_))) = charge {
        return Err(error.into());
    }
    let folder = Folder::open(&pods.state_dir)?;
    charge.transpose()?;
    let mut pools = folder.pod_ranges();
    // On the way to the Nodes' own ranges, the pools are only waiting to be deleted.
    if pods.node_cidr && pods.request.change.contains(&Setting::PodCidr) {
        pools.clear();
    }
    let stored_pods: Vec<_> = pools.iter().map(|(range, _)| *range).collect();
    let taken = [&pods.pod_ranges[..], &stored_pods].concat();
    pods.service_ranges = settle_range(
        "--service-cidr",
        &pods.service_ranges,
        folder.service_ranges(),
        DEFAULT_SERVICE_RANGE,
        &taken,
        host,
    )?;
    pods.pod_ranges = settle_range(
        "--pod-cidr",
        &pods.pod_ranges,
        stored_pods,
        DEFAULT_POD_RANGE,
        &pods.service_ranges,
        host,
    )?;
    // An overlapping pool that was added through the API must not stop the start, since only the
    // running API can remove it. The agent gives out no address in the overlap.
    let mut own = pods.pod_ranges.clone();
    own.retain(|range| !pools.contains(&(*range, false)));
    refuse_overlaps(
        &own,
        &pods.service_ranges,
        host,
        "leave that network, or run `marline reset` and choose another",
    )?;
    Ok(folder)
}

/// The address that `--advertise-address` names, or else the one that the agent will choose.
fn advertise_address(args: &Args, pods: &PodsConfig, host: &HostNetwork) -> anyhow::Result<IpAddr> {
    if let Some(address) = args.advertise_address {
        return Ok(address);
    }
    let selector = pods.cluster_network.as_ref();
    let reach = selector.and_then(|selector| selector.host_to_reach());
    let evidence = Evidence {
        reach: reach.map(marline_agent::resolve).unwrap_or_default(),
        ..Evidence::default()
    };
    Ok(choose(host, selector, &evidence)?.primary.address())
}

pub fn run(args: Args, matches: &ArgMatches) -> anyhow::Result<ExitCode> {
    process::start_logging(args.daemon.log_level);
    let manifests = args.manifests.read()?;
    let mut host = marline_dataplane::host::read_host()?;
    let mut pods = args.daemon.pods(matches, true)?;
    // The API's own store holds the Service ranges, and `open_folder` refuses a change to them.
    pods.request.given.remove(Setting::ServiceCidr);
    pods.register_node = true;
    if let Some(address) = args.advertise_address
        && pods.cluster_network.is_none()
        && !address.is_loopback()
    {
        pods.cluster_network = Some(address.to_string().parse()?);
        // It outranks the record, and is not recorded, since it lasts only as long as the flag.
        pods.request.change.push(Setting::ClusterNetwork);
    }
    let advertise_address = advertise_address(&args, &pods, &host)?;
    // An API alone carries no traffic, so its ranges cannot harm the host.
    if args.api_only {
        host = HostNetwork::default();
    }
    let folder = open_folder(&args, &mut pods, &host)?;
    let api = marline_apiserver::Config {
        port: args.api_port,
        advertise_address,
        service_ranges: pods.service_ranges.clone(),
        external_assignment: args.cluster_ip_assignment == Assignment::External,
        manifests,
    };

    // The agent has this thread, and the API the workers.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("api")
        .thread_stack_size(API_STACK_BYTES)
        .enable_all()
        .build()?;
    let daemon = process::until_stopped(serve(&args, folder, api, pods));
    process::block_on_with(&runtime, daemon)
}

async fn serve(
    args: &Args,
    folder: Folder,
    api: marline_apiserver::Config,
    pods: PodsConfig,
) -> anyhow::Result<()> {
    let advertised = api.advertise_address;
    let server = Server::start(folder, api).await?;
    let pid = format!("{}\n", std::process::id());
    if let Err(error) = std::fs::write(pods.state_dir.join(PID_FILE), pid) {
        tracing::warn!("cannot write {PID_FILE}: {error}");
    }
    if args.api_only {
        announce(args, &server)?;
        return std::future::pending().await;
    }
    let client = Client::from_kubeconfig_text(&server.kubeconfig()).await?;
    let progress = Progress::default();
    let config = args.daemon.config(args.node.get(), pods);
    let agent = marline_agent::run(config, client, progress.clone());
    tokio::select! {
        outcome = follow_node(args, server, advertised, progress.subscribe()) => outcome,
        outcome = agent => Ok(outcome?),
    }
}

fn announce(args: &Args, server: &Server) -> anyhow::Result<()> {
    let state_dir = &args.daemon.state.state_dir;
    server.write_kubeconfigs(state_dir)?;
    tracing::info!(
        "the API is ready: export KUBECONFIG={}",
        quoted(&state_dir.join("kubeconfig").to_string_lossy())
    );
    Ok(())
}

/// Moves the API's address, and the kubeconfigs, along with the node's.
async fn follow_node(
    args: &Args,
    mut server: Server,
    mut advertised: IpAddr,
    mut progress: tokio::sync::watch::Receiver<Option<IpAddr>>,
) -> anyhow::Result<()> {
    loop {
        progress.changed().await?;
        let address = *progress.borrow_and_update();
        if let Some(address) =
            address.filter(|address| args.advertise_address.is_none() && *address != advertised)
        {
            advertised = address;
            server.advertise(address).await?;
        }
        announce(args, &server)?;
    }
}
