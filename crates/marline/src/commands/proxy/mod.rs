//! `marline proxy`

mod flags;
mod settings;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;
use marline_client::Access;
use marline_dataplane::{kube_proxy, reset, tune_conntrack};
use marline_model::config::{
    Config, ConntrackConfig, NodePortAddresses, PodDetection, ServicesConfig,
};
use marline_model::services::PodSources;
use marline_netlink::nftables::Nftables;
pub use settings::Settings as Args;

use crate::conntrack_options as defaults;
use crate::options::duration;
use crate::output::say;
use crate::process;

fn ranges(list: &str) -> Result<Vec<IpNet>, ipnet::AddrParseError> {
    list.split(',')
        .map(str::trim)
        .filter(|text| !text.is_empty())
        .map(|text| text.parse().map(|range: IpNet| range.trunc()))
        .collect()
}

fn services(settings: &Args) -> anyhow::Result<ServicesConfig> {
    let link = |name: &str| {
        settings
            .get(name)
            .filter(|link| (1..16).contains(&link.len()))
            .map(str::to_owned)
            .with_context(|| format!("detect-local-mode needs {name}, of 1 to 15 characters"))
    };
    let pod_detection = match settings.get("detect-local-mode").unwrap_or_default() {
        "" | "ClusterCIDR" => PodDetection::Given(PodSources::Ranges(settings.parsed(
            "cluster-cidr",
            "",
            ranges,
        )?)),
        "NodeCIDR" => PodDetection::NodeCidr,
        "BridgeInterface" => PodDetection::Given(PodSources::Link(link("pod-bridge-interface")?)),
        "InterfaceNamePrefix" => {
            PodDetection::Given(PodSources::LinkPrefix(link("pod-interface-name-prefix")?))
        }
        other => bail!(
            "detect-local-mode cannot be {other:?}; use ClusterCIDR, NodeCIDR, BridgeInterface or \
             InterfaceNamePrefix"
        ),
    };
    let node_ports = match (
        settings.get("nodeport-addresses").unwrap_or_default(),
        settings.mode(),
    ) {
        (_, mode) if !["iptables", "ipvs", "nftables"].contains(&mode) => {
            bail!("proxy-mode cannot be {mode:?} on Linux")
        }
        ("primary", _) | ("", "nftables") => NodePortAddresses::Primary,
        _ => {
            // As in kube-proxy, a family that is not named is not limited.
            let mut named = settings.parsed("nodeport-addresses", "", ranges)?;
            for whole in ranges("0.0.0.0/0,::/0")? {
                if !named.iter().any(|range| whole.contains(range)) {
                    named.push(whole);
                }
            }
            NodePortAddresses::Within(named)
        }
    };
    Ok(ServicesConfig {
        pod_detection,
        masquerade_all: settings.is_on("masquerade-all"),
        node_ports,
        conntrack: conntrack(settings)?,
    })
}

/// `listener` is `healthz` or `metrics`.
fn bind_address(
    settings: &Args,
    listener: &str,
    host: &str,
    port: &str,
) -> anyhow::Result<Option<SocketAddr>> {
    let port = settings.parsed(&format!("{listener}-port"), port, str::parse::<u16>)?;
    settings.parsed(&format!("{listener}-bind-address"), host, |text| {
        if text.is_empty() || port == 0 {
            return Ok(None);
        }
        text.parse()
            .or_else(|_| text.parse::<IpAddr>().map(|host| (host, port).into()))
            .map(Some)
    })
}

fn conntrack(settings: &Args) -> anyhow::Result<ConntrackConfig> {
    let count = |name, default| settings.parsed(name, default, str::parse::<u32>);
    let time = |name, default| settings.parsed(name, default, duration);
    Ok(ConntrackConfig {
        max_per_core: count("conntrack-max-per-core", defaults::MAX_PER_CORE)?,
        min: count("conntrack-min", defaults::MIN)?,
        tcp_established: time(
            "conntrack-tcp-timeout-established",
            defaults::TCP_ESTABLISHED,
        )?,
        tcp_close_wait: time("conntrack-tcp-timeout-close-wait", defaults::TCP_CLOSE_WAIT)?,
        udp: time("conntrack-udp-timeout", "0")?,
        udp_stream: time("conntrack-udp-timeout-stream", "0")?,
    })
}

fn config(settings: &Args) -> anyhow::Result<Config> {
    Ok(Config {
        node_name: settings
            .non_empty("hostname-override")
            .map_or_else(process::host_name, |name| name.trim().to_lowercase()),
        services: Some(services(settings)?),
        pods: None,
        health_address: bind_address(settings, "healthz", "0.0.0.0", "10256")?,
        metrics_address: bind_address(settings, "metrics", "127.0.0.1", "10249")?,
    })
}

/// For a privileged init container, after which the proxy needs only `CAP_NET_ADMIN`.
fn initialise(settings: &Args) -> anyhow::Result<ExitCode> {
    let failures = tune_conntrack(&conntrack(settings)?);
    ensure!(
        failures.is_empty(),
        "{}",
        marline_model::text::join(failures, "; ")
    );
    Ok(ExitCode::SUCCESS)
}

fn clean_up() -> anyhow::Result<ExitCode> {
    let _charge = marline_agent::take_charge(true, false)?;
    for thing in reset::remove_services()? {
        say(format_args!("removed {thing}"));
    }
    for table in kube_proxy::remove_rules(&mut Nftables::open()?)? {
        say(format_args!(
            "removed kube-proxy's rules from table {table}"
        ));
    }
    for command in kube_proxy::legacy_cleanup_commands() {
        say(format_args!(
            "to remove kube-proxy's iptables-legacy rules, run: {command}"
        ));
    }
    Ok(ExitCode::SUCCESS)
}

pub fn run(mut settings: Args) -> anyhow::Result<ExitCode> {
    if settings.asks_for_version() {
        say(concat!("marline-proxy ", env!("CARGO_PKG_VERSION")));
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(path) = settings.non_empty("config").map(std::path::PathBuf::from) {
        settings
            .read_file(&path)
            .with_context(|| format!("cannot use {}", path.display()))?;
    }
    process::start_logging(if settings.parsed("v", "0", str::parse::<u32>)? >= 4 {
        tracing::Level::DEBUG
    } else {
        tracing::Level::INFO
    });
    if settings.is_on("cleanup") {
        return clean_up();
    }
    let unheeded = settings.check()?;
    let config = config(&settings)?;
    let score = settings.parsed("oom-score-adj", "-999", str::parse::<i16>)?;
    if settings.is_on("init-only") {
        return initialise(&settings);
    }
    if !unheeded.meaningless.is_empty() {
        tracing::info!(
            "these settings have no meaning for marline: {}",
            unheeded.meaningless.join(", ")
        );
    }
    for warning in unheeded.warnings {
        tracing::warn!("{warning}");
    }
    process::block_on(process::until_stopped(async {
        let client = Access {
            kubeconfig: settings.non_empty("kubeconfig").map(Into::into),
            context: None,
            api_server: settings.non_empty("master").map(Into::into),
        }
        .client()
        .await?;
        if let Err(error) = std::fs::write("/proc/self/oom_score_adj", score.to_string()) {
            tracing::warn!("cannot set oom-score-adj to {score}: {error}");
        }
        Ok(marline_agent::run(config, client, Default::default()).await?)
    }))
}
