//! `marline agent`

use std::process::ExitCode;

use clap::ArgMatches;
use marline_client::Access;

use crate::options::{Cluster, Daemon, NodeName};
use crate::process;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: Cluster,
    #[command(flatten)]
    node: NodeName,
    #[command(flatten)]
    pub flags: Flags,
    /// Create the Node, on a machine that has no kubelet and joins `marline up`
    #[arg(long)]
    register_node: bool,
}

/// What `install` can pass on.
#[derive(clap::Args)]
pub struct Flags {
    /// The API's own address, which works before any Service does [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub api_server: Option<String>,
    /// Answer pods' DNS queries on each node
    #[arg(long)]
    pub dns: bool,
    /// Publish the Node's addresses, for kubelets run with --cloud-provider=external
    #[arg(long)]
    pub set_node_addresses: bool,
    #[command(flatten)]
    pub daemon: Daemon,
}

pub const CNI_BIN_DIR: &str = "/opt/cni/bin";
pub const CNI_CONF_DIR: &str = "/etc/cni/net.d";

pub fn run(args: Args, matches: &ArgMatches) -> anyhow::Result<ExitCode> {
    let Args {
        cluster,
        node,
        flags,
        register_node,
    } = args;
    process::start_logging(flags.daemon.log_level);
    for setting in &flags.daemon.change {
        tracing::warn!("--change {setting} overwrites the record; remove it after the rollout");
    }
    let mut pods = flags.daemon.pods(matches, flags.dns)?;
    (pods.set_node_addresses, pods.register_node) = (flags.set_node_addresses, register_node);
    // With no kubelet there is no one to call the plugin.
    if !register_node {
        pods.cni_bin_dir.get_or_insert(CNI_BIN_DIR.into());
        pods.cni_conf_dir.get_or_insert(CNI_CONF_DIR.into());
    }
    process::block_on(process::until_stopped(async {
        let client = Access {
            kubeconfig: cluster.kubeconfig,
            context: cluster.context,
            api_server: flags.api_server,
        }
        .client()
        .await?;
        Ok(marline_agent::run(
            flags.daemon.config(node.get(), pods),
            client,
            Default::default(),
        )
        .await?)
    }))
}
