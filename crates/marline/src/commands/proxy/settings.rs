//! kube-proxy's settings, from its flags or its configuration file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::Value;

use super::flags::{FLAGS, Flag, Form, LOCALHOST_NODE_PORTS, Meaning, NO_LOCALHOST_NODE_PORTS};

const VERSION: &str = "version";

/// By flag name; a setting that only the file has goes by its path.
#[derive(Default)]
pub struct Settings(BTreeMap<String, String>);

/// What marline does not do of what the settings ask for.
#[derive(Debug, Default)]
pub struct Unheeded<'a> {
    pub meaningless: Vec<&'a str>,
    pub warnings: Vec<String>,
}

/// Takes the spellings of Go's `strconv.ParseBool`.
fn boolean(text: &str) -> Result<String, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok("true".to_owned()),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok("false".to_owned()),
        _ => Err("use true or false"),
    }
}

fn with_optional_value(argument: Arg) -> Arg {
    argument
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}

fn argument(flag: &Flag) -> Arg {
    let mut argument = Arg::new(flag.name)
        .long(flag.name)
        .value_name("VALUE")
        .allow_negative_numbers(true);
    // Kubernetes' programs take `_` for `-` in a flag's name.
    if flag.name.contains('-') {
        argument = argument.alias(flag.name.replace('-', "_"));
    }
    argument = match flag.meaning {
        Meaning::Used(help) => argument.help(help),
        _ => argument.hide(true).help(""),
    };
    match flag.form {
        Form::Switch => with_optional_value(argument)
            .value_name("BOOL")
            .value_parser(boolean),
        Form::List => argument.action(ArgAction::Append),
        Form::Value if flag.name == "v" => argument.short('v'),
        Form::Value => argument,
    }
}

impl clap::Args for Settings {
    fn augment_args(command: Command) -> Command {
        // clap's own flag would refuse `--version=raw`.
        let version = Arg::new(VERSION).long(VERSION).short('V');
        command
            .args(FLAGS.iter().map(argument))
            .arg(
                with_optional_value(version)
                    .value_name("raw")
                    .help("Print version"),
            )
            .disable_version_flag(true)
            .version(env!("CARGO_PKG_VERSION"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut settings = Settings::default();
        for id in matches.ids() {
            if let Some(values) = matches.get_many::<String>(id.as_str()) {
                let values: Vec<_> = values.map(String::as_str).collect();
                settings.0.insert(id.to_string(), values.join(","));
            }
        }
        Ok(settings)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

/// Lists each leaf with its dotted path. Null and empty ones are left out, since kubeadm writes the
/// unset fields so.
fn flatten(path: String, value: &Value, found: &mut Vec<(String, String)>) {
    let plain = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    match value {
        Value::Object(map) => {
            for (name, member) in map {
                let dot = if path.is_empty() { "" } else { "." };
                flatten(format!("{path}{dot}{name}"), member, found);
            }
        }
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

    /// For the settings that kube-proxy takes as not given when they are empty.
    pub fn non_empty(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, switch: &str) -> bool {
        self.get(switch) == Some("true")
    }

    pub fn asks_for_version(&self) -> bool {
        matches!(self.get(VERSION), Some("true" | "raw"))
    }

    /// The mode that kube-proxy would run in.
    pub fn mode(&self) -> &str {
        self.non_empty("proxy-mode").unwrap_or("iptables")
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
        self.read_text(&std::fs::read_to_string(path)?)
    }

    pub(super) fn read_text(&mut self, text: &str) -> anyhow::Result<()> {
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
        for (path, value) in found {
            if !["kind", "apiVersion", other_mode].contains(&path.as_str()) {
                self.add_from_file(path, value);
            }
        }
        Ok(())
    }

    /// A flag that was given counts before the file.
    fn add_from_file(&mut self, path: String, value: String) {
        let flag = FLAGS
            .iter()
            .find(|flag| flag.paths.split(' ').any(|own| own == path));
        let is_ignored = flag.is_none_or(|flag| matches!(flag.meaning, Meaning::Ignored));
        // These are the zero values that kubeadm writes, and not worth a line in the log.
        if is_ignored && matches!(value.as_str(), "0" | "0s" | "false") {
            return;
        }
        // kube-proxy writes this default into every file, so it does not show that anyone wants it.
        if flag.is_some_and(|flag| flag.name == LOCALHOST_NODE_PORTS) && value == "true" {
            return;
        }
        let name = flag.map_or(path, |flag| flag.name.to_owned());
        if flag.is_none() || !self.0.contains_key(&name) {
            self.0.insert(name, value);
        }
    }

    /// kube-proxy reads the flags that are named after a mode only in that mode.
    fn is_of_another_mode(&self, name: &str) -> bool {
        let is_of = |mode| name.split('-').next() == Some(mode) && self.mode() != mode;
        is_of("iptables") || is_of("ipvs")
    }

    /// Refuses what cannot be honoured, and returns what else is not.
    pub fn check(&self) -> anyhow::Result<Unheeded<'_>> {
        let mut unheeded = Unheeded::default();
        for (name, value) in self.0.iter().filter(|(name, _)| *name != VERSION) {
            let flag = FLAGS.iter().find(|flag| flag.name == name);
            let Some(flag) = flag.filter(|_| !self.is_of_another_mode(name)) else {
                unheeded.meaningless.push(name);
                continue;
            };
            let label = match flag.paths {
                "" => name.clone(),
                paths => format!("{name} ({paths})"),
            };
            let is_among = |values: &[&str]| value.is_empty() || values.contains(&value.as_str());
            match flag.meaning {
                Meaning::Only(values, why) if !is_among(values) => {
                    bail!("{label} cannot be {value:?}: {why}")
                }
                Meaning::Warned(values, why) if !is_among(values) => {
                    let warning = format!("{label} is {value:?}, but {why}");
                    unheeded.warnings.push(warning);
                }
                Meaning::Ignored => unheeded.meaningless.push(name),
                _ => {}
            }
        }
        if self.mode() == "iptables" && self.get(LOCALHOST_NODE_PORTS).is_none() {
            unheeded.warnings.push(format!(
                "{LOCALHOST_NODE_PORTS} (iptables.localhostNodePorts) is off, unlike in \
                 kube-proxy: {NO_LOCALHOST_NODE_PORTS}"
            ));
        }
        Ok(unheeded)
    }
}
