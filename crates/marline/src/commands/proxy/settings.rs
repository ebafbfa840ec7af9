//! kube-proxy's settings, from its flags or its configuration file, and what each means here.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::{Arg, ArgMatches, Command};
use serde_json::Value;

enum Meaning {
    /// With its help text.
    Used(&'static str),
    None,
    /// Only these values can be honoured, for the given reason.
    Only(&'static [&'static str], &'static str),
}

use Meaning::{Only, Used};

/// The flag, which ends in `?` if it needs no value; its place in the file; its meaning.
const SETTINGS: &[(&str, &str, Meaning)] = &[
    (
        "config",
        "",
        Used("A KubeProxyConfiguration file. Flags that are given count before it"),
    ),
    (
        "kubeconfig",
        "clientConnection.kubeconfig",
        Used("The cluster to talk to"),
    ),
    (
        "master",
        "",
        Used("The API's address, in place of the kubeconfig's"),
    ),
    (
        "hostname-override",
        "hostnameOverride",
        Used("This node's name"),
    ),
    (
        "cluster-cidr",
        "clusterCIDR",
        Used("The pods' ranges, with commas"),
    ),
    (
        "detect-local-mode",
        "detectLocalMode",
        Used(
            "How pods' traffic is known: ClusterCIDR, NodeCIDR, BridgeInterface or \
             InterfaceNamePrefix",
        ),
    ),
    (
        "pod-bridge-interface",
        "detectLocal.bridgeInterface",
        Used("For BridgeInterface"),
    ),
    (
        "pod-interface-name-prefix",
        "detectLocal.interfaceNamePrefix",
        Used("For InterfaceNamePrefix"),
    ),
    (
        "nodeport-addresses",
        "nodePortAddresses",
        Used("The ranges in which node ports answer, or `primary`"),
    ),
    (
        "proxy-mode",
        "mode",
        Used(
            "marline always uses nftables. The mode sets only the default of --nodeport-addresses",
        ),
    ),
    (
        "masquerade-all?",
        "iptables.masqueradeAll nftables.masqueradeAll",
        Used("Masquerade all traffic to ClusterIPs"),
    ),
    (
        "conntrack-max-per-core",
        "conntrack.maxPerCore",
        Used("Tracked connections for each core; 0 leaves the limit alone [default: 32768]"),
    ),
    (
        "conntrack-min",
        "conntrack.min",
        Used("The least limit to set [default: 131072]"),
    ),
    (
        "conntrack-tcp-timeout-established",
        "conntrack.tcpEstablishedTimeout",
        Used("0 leaves it alone [default: 24h]"),
    ),
    (
        "conntrack-tcp-timeout-close-wait",
        "conntrack.tcpCloseWaitTimeout",
        Used("0 leaves it alone [default: 1h]"),
    ),
    (
        "conntrack-udp-timeout",
        "conntrack.udpTimeout",
        Used("0 leaves it alone [default: 0]"),
    ),
    (
        "conntrack-udp-timeout-stream",
        "conntrack.udpStreamTimeout",
        Used("0 leaves it alone [default: 0]"),
    ),
    (
        "oom-score-adj",
        "oomScoreAdj",
        Used("From -1000 to 1000 [default: -999]"),
    ),
    (
        "healthz-bind-address",
        "healthzBindAddress",
        Used("For /healthz and /livez; empty for none [default: 0.0.0.0:10256]"),
    ),
    (
        "metrics-bind-address",
        "metricsBindAddress",
        Used("For /metrics; empty for none [default: 127.0.0.1:10249]"),
    ),
    ("v", "logging.verbosity", Used("From 4 on, log details")),
    (
        "cleanup?",
        "",
        Used("Remove marline's and kube-proxy's Service rules, and exit"),
    ),
    (
        "iptables-localhost-nodeports?",
        "iptables.localhostNodePorts",
        Only(
            &["false"],
            "node ports on 127.0.0.1 need route_localnet, which opens the host's loopback \
             services to its neighbours",
        ),
    ),
    (
        "ipvs-scheduler",
        "ipvs.scheduler",
        Only(&["rr"], "marline picks endpoints at random"),
    ),
    (
        "logging-format",
        "logging.format",
        Only(&["text"], "marline logs text"),
    ),
    (
        "init-only?",
        "",
        Only(&["false"], "marline has no separate set-up step"),
    ),
    (
        "write-config-to",
        "",
        Only(&[], "marline writes no configuration file"),
    ),
    (
        "conntrack-tcp-be-liberal?",
        "conntrack.tcpBeLiberal",
        Meaning::None,
    ),
    ("bind-address", "bindAddress", Meaning::None),
    (
        "bind-address-hard-fail?",
        "bindAddressHardFail",
        Meaning::None,
    ),
    ("profiling?", "enableProfiling", Meaning::None),
    ("ipvs-strict-arp?", "ipvs.strictARP", Meaning::None),
];

/// Flags with a value that mean nothing here.
const OTHER_FLAGS: &str = "config-sync-period feature-gates iptables-masquerade-bit iptables-min-sync-period \
     iptables-sync-period ipvs-exclude-cidrs ipvs-min-sync-period ipvs-sync-period \
     ipvs-tcp-timeout ipvs-tcpfin-timeout ipvs-udp-timeout kube-api-burst kube-api-content-type \
     kube-api-qps log-flush-frequency show-hidden-metrics-for-version vmodule";

/// By flag name; a setting that only the file has goes by its path.
#[derive(Default)]
pub struct Settings(BTreeMap<String, String>);

impl clap::Args for Settings {
    fn augment_args(command: Command) -> Command {
        let known = SETTINGS.iter().map(|(flag, _, meaning)| {
            (
                *flag,
                if let Used(help) = meaning {
                    Some(*help)
                } else {
                    None
                },
            )
        });
        let arguments = known
            .chain(OTHER_FLAGS.split_whitespace().map(|flag| (flag, None)))
            .map(|(flag, help)| {
                let name = flag.trim_end_matches('?');
                let argument = Arg::new(name)
                    .long(name)
                    .value_name("VALUE")
                    .allow_negative_numbers(true)
                    .hide(help.is_none())
                    .help(help.unwrap_or_default());
                match flag {
                    "v" => argument.short('v'),
                    _ if flag != name => argument
                        .value_name("BOOL")
                        .num_args(0..=1)
                        .require_equals(true)
                        .default_missing_value("true")
                        .value_parser(["true", "false"]),
                    _ => argument,
                }
            });
        command.args(arguments).version(env!("CARGO_PKG_VERSION"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Settings(
            matches
                .ids()
                .filter_map(|id| {
                    Some((
                        id.to_string(),
                        matches.get_one::<String>(id.as_str())?.clone(),
                    ))
                })
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

/// kubeadm writes out every field, the unset ones as null or empty.
fn flatten(path: String, value: &Value, found: &mut Vec<(String, String)>) {
    let plain = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    match value {
        Value::Object(map) => map.iter().for_each(|(name, member)| {
            flatten(
                if path.is_empty() {
                    name.clone()
                } else {
                    format!("{path}.{name}")
                },
                member,
                found,
            )
        }),
        Value::Array(items) if !items.is_empty() => {
            found.push((path, items.iter().map(plain).collect::<Vec<_>>().join(",")))
        }
        Value::Null | Value::Array(_) => {}
        _ if value == "" => {}
        _ => found.push((path, plain(value))),
    }
}

impl Settings {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn parsed<T, E: std::fmt::Display>(
        &self,
        name: &str,
        default: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> anyhow::Result<T> {
        let text = self.get(name).unwrap_or(default);
        parse(text).or_else(|error| bail!("{name}: cannot use {text:?}: {error}"))
    }

    pub fn read_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let text = std::fs::read_to_string(path)?;
        let documents = marline_yaml::parse(
            text.trim_start_matches('\u{feff}'),
            marline_yaml::Limits::FILE,
        )?;
        let file = documents
            .iter()
            .map(|document| &document.value)
            .find(|document| document["kind"] == "KubeProxyConfiguration")
            .context("it holds no KubeProxyConfiguration")?;
        ensure!(
            file["apiVersion"] == "kubeproxy.config.k8s.io/v1alpha1",
            "its apiVersion, {}, is not kubeproxy.config.k8s.io/v1alpha1",
            file["apiVersion"]
        );
        let mut found = Vec::new();
        flatten(String::new(), file, &mut found);
        let other_mode = if self.get("proxy-mode").or(file["mode"].as_str()) == Some("nftables") {
            "iptables.masqueradeAll"
        } else {
            "nftables.masqueradeAll"
        };
        for (path, value) in found
            .into_iter()
            .filter(|(path, _)| !["kind", "apiVersion", other_mode].contains(&path.as_str()))
        {
            match SETTINGS
                .iter()
                .find(|(_, places, _)| places.split(' ').any(|place| place == path))
            {
                Some((_, _, Meaning::None)) | None
                    if matches!(value.as_str(), "0" | "0s" | "false") => {}
                Some((flag, ..)) => {
                    _ = self
                        .0
                        .entry(flag.trim_end_matches('?').to_owned())
                        .or_insert(value)
                }
                None => _ = self.0.insert(path, value),
            }
        }
        Ok(())
    }

    /// Refuses what cannot be honoured, and returns what has no meaning here.
    pub fn check(&self) -> anyhow::Result<Vec<&str>> {
        let mut meaningless = Vec::new();
        for (name, value) in &self.0 {
            match SETTINGS
                .iter()
                .find(|(flag, ..)| flag.trim_end_matches('?') == name)
            {
                Some((_, _, Used(_))) => {}
                Some((_, place, Only(values, why))) => {
                    let place = if place.is_empty() {
                        String::new()
                    } else {
                        format!(" ({place})")
                    };
                    ensure!(
                        value.is_empty() || values.contains(&value.as_str()),
                        "{name}{place} cannot be {value:?}: {why}"
                    );
                }
                _ => meaningless.push(name.as_str()),
            }
        }
        Ok(meaningless)
    }
}
