//! The flags of `marline run`.

use std::ffi::OsString;
use std::time::Duration;

use marline_model::net::Protocol;

use crate::options::{Cluster, StateDir, duration};

#[derive(Clone, Debug)]
pub(super) struct Port {
    pub(super) name: Option<String>,
    pub(super) number: u16,
    pub(super) protocol: Protocol,
}

fn port(text: &str) -> Result<Port, String> {
    let (name, rest) = text
        .split_once('=')
        .map_or((None, text), |(name, rest)| (Some(name.to_owned()), rest));
    let (number, protocol) = rest.split_once('/').unwrap_or((rest, "tcp"));
    let number = number
        .parse()
        .ok()
        .filter(|number| *number > 0)
        .ok_or(format!("{number:?} is not a port from 1 to 65535"))?;
    Ok(Port {
        name,
        number,
        protocol: protocol.parse().map_err(|error| format!("{error}"))?,
    })
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("a label is KEY=VALUE")
}

#[derive(clap::Args)]
pub struct Args {
    /// The pod's name, and its host name
    pub(super) name: String,
    /// The pod's namespace
    #[arg(short, long, default_value = "default")]
    pub(super) namespace: String,
    /// A label for the pod
    #[arg(short, long = "label", alias = "labels", value_name = "KEY=VALUE")]
    #[arg(value_delimiter = ',', value_parser = label)]
    pub(super) labels: Vec<(String, String)>,
    /// A port of the command's. The pod is ready while all its TCP ports accept
    #[arg(long = "port", value_name = "[NAME=]PORT[/udp]", value_parser = port)]
    pub(super) ports: Vec<Port>,
    /// The headless Service under which the pod has its name in DNS
    #[arg(long, value_name = "SERVICE")]
    pub(super) subdomain: Option<String>,
    /// How long the command has to end after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub(super) grace_period: Duration,
    #[command(flatten)]
    pub(super) state: StateDir,
    #[command(flatten)]
    pub(super) cluster: Cluster,
    /// The command
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(super) command: Vec<OsString>,
}

impl Args {
    /// The ports that decide whether the pod is ready.
    pub(super) fn tcp_ports(&self) -> Vec<u16> {
        let tcp = self
            .ports
            .iter()
            .filter(|port| port.protocol == Protocol::Tcp);
        tcp.map(|port| port.number).collect()
    }
}
