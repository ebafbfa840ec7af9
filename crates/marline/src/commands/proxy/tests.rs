use clap::{Args as _, FromArgMatches};

use super::*;

fn settings(flags: &str, file: &str) -> Args {
    let command = Args::augment_args(clap::Command::new("proxy").args_override_self(true));
    let matches = command.get_matches_from(["proxy"].into_iter().chain(flags.split_whitespace()));
    let mut settings = Args::from_arg_matches(&matches).unwrap();
    let head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration";
    settings.read_text(&format!("{head}\n{file}")).unwrap();
    settings
}

#[test]
fn flags_are_spelled_as_for_kube_proxy() {
    for (flags, name, value) in [
        ("--masquerade-all=1", "masquerade-all", "true"),
        (
            "--masquerade-all --masquerade-all=F",
            "masquerade-all",
            "false",
        ),
        ("--cluster_cidr=10.0.0.0/8", "cluster-cidr", "10.0.0.0/8"),
        (
            "--proxy-mode=ipvs --proxy-mode=nftables",
            "proxy-mode",
            "nftables",
        ),
        (
            "--nodeport-addresses=10.0.0.0/8,::/0 --nodeport-addresses 192.0.2.0/24",
            "nodeport-addresses",
            "10.0.0.0/8,::/0,192.0.2.0/24",
        ),
    ] {
        assert_eq!(settings(flags, "").get(name), Some(value), "{flags}");
    }
    for flags in ["-V", "--version", "--version=raw"] {
        assert!(settings(flags, "").asks_for_version());
    }
}

#[test]
fn only_what_was_asked_of_the_mode_in_use_is_refused() {
    let localhost = "iptables: {localhostNodePorts: true}";
    // The number of warnings, or `None` for a refusal.
    for (flags, file, warnings) in [
        ("", "", Some(1)),
        ("", localhost, Some(1)),
        ("", "iptables: {localhostNodePorts: false}", Some(0)),
        ("--proxy-mode=nftables", localhost, Some(0)),
        ("--iptables-localhost-nodeports", "", None),
        ("--iptables-localhost-nodeports", "mode: ipvs", Some(0)),
        ("--ipvs-scheduler=lc", "mode: nftables", Some(0)),
        ("--ipvs-scheduler=lc", "mode: ipvs", None),
        ("--logging-format=json", "mode: nftables", Some(1)),
    ] {
        let settings = settings(flags, file);
        let found = settings.check().ok().map(|it| it.warnings.len());
        assert_eq!(found, warnings, "{flags} {file}");
    }
}

#[test]
fn a_port_flag_completes_an_address_or_turns_its_listener_off() {
    for (flags, address) in [
        ("--healthz-port=7000", Some("0.0.0.0:7000")),
        (
            "--healthz-port=7000 --healthz-bind-address=::1",
            Some("[::1]:7000"),
        ),
        (
            "--healthz-port=7000 --healthz-bind-address=[::1]:80",
            Some("[::1]:80"),
        ),
        ("--healthz-port=0", None),
    ] {
        let found = config(&settings(flags, "")).unwrap().health_address;
        assert_eq!(found.map(|it| it.to_string()).as_deref(), address);
    }
}
