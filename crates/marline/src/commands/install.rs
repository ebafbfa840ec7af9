//! `marline install`

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args as _};
use marline_model::config::DEFAULT_STATE_DIR;
use marline_model::config::PodsConfig;
use marline_model::text::join;
use serde_json::{Value, json};

use super::agent::{CNI_BIN_DIR, CNI_CONF_DIR, Flags};
use crate::options::{CALICO_METHOD, Cluster};
use crate::output::say;
use crate::process;

const CRDS: &str = include_str!("../../../../deploy/chart/crds/crds.yaml");
const NAME: &str = "marline";
const NAMESPACE: &str = "kube-system";

#[derive(clap::Args)]
pub struct Args {
    /// The agent's image
    #[arg(long, default_value = "marline:dev")]
    image: String,
    #[command(flatten)]
    cluster: Cluster,
    #[command(flatten)]
    flags: Flags,
}

/// The agent's flags, as they were given.
fn passed_on(matches: &ArgMatches) -> Vec<String> {
    let definition = Flags::augment_args(clap::Command::new(NAME));
    let given = definition.get_arguments().filter(|flag| {
        flag.get_id() != "api_server"
            && matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    });
    let spell = |flag: &clap::Arg| {
        let values = matches
            .get_raw(flag.get_id().as_str())
            .into_iter()
            .flatten()
            .map(|value| value.to_string_lossy());
        let value = flag
            .get_action()
            .takes_values()
            .then(|| format!("={}", values.collect::<Vec<_>>().join(",")));
        format!(
            "--{}{}",
            flag.get_long().unwrap_or_default(),
            value.unwrap_or_default()
        )
    };
    given.map(spell).collect()
}

/// Flags for what Calico's variables said here, since the agents will not see those.
fn from_calico(flags: &Flags, pods: &PodsConfig) -> impl Iterator<Item = String> {
    let ranges = (flags.daemon.pod_cidr != pods.pod_ranges)
        .then(|| format!("--pod-cidr={}", join(&pods.pod_ranges, ",")));
    let method = std::env::var(CALICO_METHOD).ok();
    let method =
        method.filter(|_| flags.daemon.cluster_network.is_none() && pods.cluster_network.is_some());
    ranges
        .into_iter()
        .chain(method.map(|method| format!("--cluster-network={method}")))
}

fn rights(flags: &Flags) -> Value {
    let rule = |group: &str, resources: &[&str], verbs: &[&str]| {
        json!({
            "apiGroups": [group],
            "resources": resources,
            "verbs": verbs,
        })
    };
    let mut rules = vec![
        rule(
            "",
            &["namespaces", "nodes", "pods"],
            &["get", "list", "watch"],
        ),
        rule("", &["services"], &["list", "watch"]),
        rule("", &["nodes/status"], &["patch"]),
        rule("", &["events"], &["create"]),
        rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
        rule(
            "networking.k8s.io",
            &["networkpolicies", "servicecidrs"],
            &["list", "watch"],
        ),
        rule(
            "marline.dev",
            &["addresspools"],
            &["list", "watch", "create"],
        ),
        rule(
            "marline.dev",
            &["addressblocks"],
            &["list", "watch", "create", "patch", "delete"],
        ),
    ];
    // For lifting the taint.
    rules.extend(
        flags
            .set_node_addresses
            .then(|| rule("", &["nodes"], &["patch"])),
    );
    rules.into()
}

fn daemon_set(args: &Args, arguments: Vec<String>, state_dir: &Path) -> Value {
    let daemon = &args.flags.daemon;
    let folders = [
        ("state", state_dir),
        (
            "cni-bin",
            daemon
                .cni_bin_dir
                .as_deref()
                .unwrap_or(CNI_BIN_DIR.as_ref()),
        ),
        (
            "cni-conf",
            daemon
                .cni_conf_dir
                .as_deref()
                .unwrap_or(CNI_CONF_DIR.as_ref()),
        ),
    ];
    let mut container = json!({
        "name": "agent", "image": args.image, "imagePullPolicy": "IfNotPresent", "args": arguments,
        "env": [{"name": "MARLINE_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}, {"name": "MARLINE_STATE_DIR", "value": state_dir}],
        // Without privilege /proc/sys is read-only, and forwarding cannot be turned on.
        "securityContext": {"privileged": true, "readOnlyRootFilesystem": true},
        "resources": {"requests": {"cpu": "20m", "memory": "32Mi"}},
        "volumeMounts": folders.map(|(name, path)| json!({"name": name, "mountPath": path})),
    });
    if let Some(health) = daemon.health_address() {
        let host = if health.ip().is_unspecified() {
            "127.0.0.1".to_owned()
        } else {
            health.ip().to_string()
        };
        let probe = |path: &str, period: u32| {
            json!({
                "httpGet": {"host": host, "port": health.port(), "path": path},
                "periodSeconds": period,
                "failureThreshold": 6,
            })
        };
        (container["livenessProbe"], container["readinessProbe"]) =
            (probe("/livez", 10), probe("/readyz", 2));
    }
    let labels = json!({"app.kubernetes.io/name": NAME});
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": NAME, "namespace": NAMESPACE, "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {
            "serviceAccountName": NAME, "priorityClassName": "system-node-critical", "terminationGracePeriodSeconds": 5,
            // `explain` finds a pod's listening sockets through the host's processes.
            "hostNetwork": true, "hostPID": true, "dnsPolicy": "Default",
            "nodeSelector": {"kubernetes.io/os": "linux"}, "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": folders.map(|(name, path)| json!({
                "name": name,
                "hostPath": {"path": path, "type": "DirectoryOrCreate"},
            })),
        }}},
    })
}

pub fn run(args: Args, matches: &ArgMatches) -> anyhow::Result<ExitCode> {
    let pods = args.flags.daemon.pods(false)?;
    let server = match &args.flags.api_server {
        Some(server) => server.clone(),
        None => {
            let access = marline_client::Access {
                kubeconfig: args.cluster.kubeconfig.clone(),
                context: args.cluster.context.clone(),
                api_server: None,
            };
            process::block_on(async { Ok(access.server().await?) })
                .context("name the API's address with --api-server")?
        }
    };
    let url = server
        .parse::<http::Uri>()
        .ok()
        .filter(|url| url.scheme_str() == Some("https"))
        .with_context(|| format!("--api-server {server:?} is not an https:// URL"))?;
    if args.flags.api_server.is_none() {
        ensure!(
            !matches!(url.host(), Some("localhost" | "127.0.0.1" | "[::1]")),
            "the kubeconfig reaches the API at {server}, which nodes cannot; name its real \
             address with --api-server"
        );
    }
    let arguments = [
        "agent".to_owned(),
        format!("--api-server={}", server.trim_end_matches('/')),
    ]
    .into_iter()
    .chain(passed_on(matches))
    .chain(from_calico(&args.flags, &pods))
    .collect();
    // MARLINE_STATE_DIR describes this machine, not the nodes.
    let state_dir = if matches.value_source("state_dir") == Some(ValueSource::CommandLine) {
        &args.flags.daemon.state.state_dir
    } else {
        Path::new(DEFAULT_STATE_DIR)
    };
    const RBAC: &str = "rbac.authorization.k8s.io";
    let objects = [
        json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": NAME, "namespace": NAMESPACE},
        }),
        json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": "ClusterRole",
            "metadata": {"name": NAME},
            "rules": rights(&args.flags),
        }),
        json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": NAME},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": NAME},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE}],
        }),
        daemon_set(&args, arguments, state_dir),
    ];
    say(CRDS.trim_end());
    for object in objects {
        say(format_args!(
            "---\n{}",
            marline_yaml::to_string(&object)?.trim_end()
        ));
    }
    Ok(ExitCode::SUCCESS)
}
