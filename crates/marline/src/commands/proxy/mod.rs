//! `marline proxy`

mod flags;
mod settings;

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::{Context, bail};
use ipnet::IpNet;
use marline_client::Access;
use marline_dataplane::{kube_proxy, reset};
use marline_model::config::{Config, NodePortAddresses, PodDetection, ServicesConfig};
use marline_model::services::PodSources;
use marline_netlink::conntrack::{Conntrack, Filter};
use marline_netlink::nftables::Nftables;
use marline_netlink::{Family, sysctl};
pub use settings::Settings as Args;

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
        settings.get("proxy-mode").unwrap_or_default(),
    ) {
        (_, mode) if !["", "iptables", "ipvs", "nftables"].contains(&mode) => {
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
        masquerade_all: settings.get("masquerade-all") == Some("true"),
        node_ports,
    })
}

fn bind_address(
    settings: &Args,
    name: &str,
    host: &str,
    port: u16,
) -> anyhow::Result<Option<SocketAddr>> {
    settings.parsed(name, host, |text| match text {
        "" => Ok(None),
        _ => text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(|host| (host, port).into()))
            .map(Some),
    })
}

/// The sysctls to set, by their names after `nf_conntrack_`.
fn conntrack_settings(settings: &Args) -> anyhow::Result<Vec<(String, u64)>> {
    let mut wanted = Vec::new();
    let per_core = settings.parsed("conntrack-max-per-core", "32768", str::parse::<u32>)?;
    let least = settings.parsed("conntrack-min", "131072", str::parse::<u32>)?;
    let limit = (u64::from(per_core) * std::thread::available_parallelism()?.get() as u64)
        .max(least.into());
    // The limit is the whole machine's, so it is only ever raised.
    if per_core > 0
        && sysctl::get("net/netfilter/nf_conntrack_max").and_then(|now| now.parse().ok())
            < Some(limit)
    {
        wanted.push(("max".to_owned(), limit));
    }
    for (name, default) in [
        ("tcp-timeout-established", "24h"),
        ("tcp-timeout-close-wait", "1h"),
        ("udp-timeout", "0"),
        ("udp-timeout-stream", "0"),
    ] {
        let seconds = settings
            .parsed(&format!("conntrack-{name}"), default, duration)?
            .as_secs();
        if seconds > 0 {
            wanted.push((name.replace('-', "_"), seconds));
        }
    }
    Ok(wanted)
}

fn apply_conntrack_settings(settings: &[(String, u64)]) {
    // These sysctls exist only once nf_conntrack is loaded, which a conntrack request brings about.
    let _ = Conntrack::open()
        .and_then(|mut table| table.flows(Family::V4, Filter::Unreplied, |_| false));
    for (name, value) in settings {
        let path = format!("net/netfilter/nf_conntrack_{name}");
        if let Err(error) = sysctl::ensure(&path, &value.to_string()) {
            tracing::warn!("{error}");
        }
    }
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
    if let Some(path) = settings.get("config").map(std::path::PathBuf::from) {
        settings
            .read_file(&path)
            .with_context(|| format!("cannot use {}", path.display()))?;
    }
    process::start_logging(if settings.parsed("v", "0", str::parse::<u32>)? >= 4 {
        tracing::Level::DEBUG
    } else {
        tracing::Level::INFO
    });
    let meaningless = settings.check()?;
    if settings.get("cleanup") == Some("true") {
        return clean_up();
    }
    let config = Config {
        node_name: settings
            .get("hostname-override")
            .filter(|name| !name.is_empty())
            .map_or_else(process::host_name, |name| name.trim().to_lowercase()),
        services: Some(services(&settings)?),
        pods: None,
        health_address: bind_address(&settings, "healthz-bind-address", "0.0.0.0", 10256)?,
        metrics_address: bind_address(&settings, "metrics-bind-address", "127.0.0.1", 10249)?,
    };
    let conntrack = conntrack_settings(&settings)?;
    let score = settings.parsed("oom-score-adj", "-999", str::parse::<i16>)?;
    if !meaningless.is_empty() {
        tracing::info!(
            "these settings have no meaning for marline: {}",
            meaningless.join(", ")
        );
    }
    process::block_on(process::until_stopped(async {
        let client = Access {
            kubeconfig: settings.get("kubeconfig").map(Into::into),
            context: None,
            api_server: settings.get("master").map(Into::into),
        }
        .client()
        .await?;
        if let Err(error) = std::fs::write("/proc/self/oom_score_adj", score.to_string()) {
            tracing::warn!("cannot set oom-score-adj to {score}: {error}");
        }
        apply_conntrack_settings(&conntrack);
        Ok(marline_agent::run(config, client, Default::default()).await?)
    }))
}
