//! kube-proxy's settings, from its flags or its configuration file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::{Arg, ArgMatches, Command};
use serde_json::Value;

use super::flags::{FLAGS, Flag, Meaning};

/// By flag name; a setting that only the file has goes by its path.
#[derive(Default)]
pub struct Settings(BTreeMap<String, String>);

fn argument(flag: &Flag) -> Arg {
    let argument = Arg::new(flag.name)
        .long(flag.name)
        .value_name("VALUE")
        .allow_negative_numbers(true);
    let argument = match flag.meaning {
        Meaning::Used(help) => argument.help(help),
        _ => argument.hide(true).help(""),
    };
    if flag.is_switch {
        argument
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .value_parser(["true", "false"])
    } else if flag.name == "v" {
        argument.short('v')
    } else {
        argument
    }
}

impl clap::Args for Settings {
    fn augment_args(command: Command) -> Command {
        command
            .args(FLAGS.iter().map(argument))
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
            if let Some(value) = matches.get_one::<String>(id.as_str()) {
                settings.0.insert(id.to_string(), value.clone());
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
        let name = flag.map_or(path, |flag| flag.name.to_owned());
        if flag.is_none() || !self.0.contains_key(&name) {
            self.0.insert(name, value);
        }
    }

    /// Refuses what cannot be honoured, and returns what has no meaning here.
    pub fn check(&self) -> anyhow::Result<Vec<&str>> {
        let mut meaningless = Vec::new();
        for (name, value) in &self.0 {
            let flag = FLAGS.iter().find(|flag| flag.name == name);
            match flag.map(|flag| (&flag.meaning, flag.paths)) {
                Some((Meaning::Used(_), _)) => {}
                Some((Meaning::Only(values, why), paths)) => {
                    let place = if paths.is_empty() {
                        String::new()
                    } else {
                        format!(" ({paths})")
                    };
                    ensure!(
                        value.is_empty() || values.contains(&value.as_str()),
                        "{name}{place} cannot be {value:?}: {why}"
                    );
                }
                Some((Meaning::Ignored, _)) | None => meaningless.push(name.as_str()),
            }
        }
        Ok(meaningless)
    }
}
