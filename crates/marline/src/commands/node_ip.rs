//! `marline node-ip`

use std::process::ExitCode;

use anyhow::Context;
use marline_agent::resolve;
use marline_model::node::address::{Evidence, Selector, choose, kubelet};

use crate::options::cluster_network;
use crate::output::{remark, say};
use crate::process::host_name;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Like {
    Kubelet,
}

#[derive(clap::Args)]
pub struct Args {
    /// A CIDR, an address, an interface, or one of Calico's methods
    #[arg(long, value_name = "SELECTOR", env = "MARLINE_CLUSTER_NETWORK")]
    cluster_network: Option<Selector>,
    /// With no selector, use the address on the route to this server
    #[arg(long, value_name = "URL", env = "MARLINE_API_SERVER")]
    api_server: Option<String>,
    /// Show each candidate and its verdict, on stderr
    #[arg(long)]
    why: bool,
    /// Print what another program would choose
    #[arg(long, value_enum)]
    like: Option<Like>,
    /// The kubelet's flag of that name
    #[arg(long, value_name = "ADDRESS", requires = "like")]
    node_ip: Option<String>,
    /// The kubelet's flag of that name
    #[arg(long, value_name = "NAME", requires = "like")]
    hostname_override: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let host = marline_dataplane::host::read_host()?;
    if let Some(Like::Kubelet) = args.like {
        let name = args
            .hostname_override
            .map_or_else(host_name, |name| name.trim().to_lowercase());
        let (address, rule) = kubelet::choose(
            &host,
            &kubelet::Flags {
                node_ip: args.node_ip.as_deref().unwrap_or_default(),
                node_name: &name,
                resolved: &resolve(&name),
            },
        )?;
        if args.why {
            remark(format_args!("the kubelet reports {address}: {rule}"));
        }
        say(address);
        return Ok(ExitCode::SUCCESS);
    }
    let selector = cluster_network(&args.cluster_network)?;
    let mut evidence = Evidence {
        reach: selector
            .as_ref()
            .and_then(Selector::host_to_reach)
            .map(resolve)
            .unwrap_or_default(),
        ..Evidence::default()
    };
    if let Some(url) = args.api_server.filter(|_| selector.is_none()) {
        let server = url
            .parse::<http::Uri>()
            .ok()
            .and_then(|url| url.host().map(resolve))
            .filter(|addresses| !addresses.is_empty());
        evidence.api_server = server
            .with_context(|| format!("--api-server {url:?} is not a URL whose host resolves"))?;
    }
    let choice = choose(&host, selector.as_ref(), &evidence)?;
    if args.why {
        for candidate in &choice.candidates {
            remark(candidate);
        }
    }
    say(choice.primary.address());
    Ok(ExitCode::SUCCESS)
}
