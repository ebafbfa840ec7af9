//! kube-proxy's flags, and what each means here.

use Meaning::{Ignored, Only, Used, Warned};

pub struct Flag {
    pub name: &'static str,
    pub form: Form,
    /// Its paths in a KubeProxyConfiguration, with spaces between.
    pub paths: &'static str,
    pub meaning: Meaning,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Of several, the last counts.
    Value,
    /// Several add up.
    List,
    /// A boolean, which may be given without a value.
    Switch,
}

pub enum Meaning {
    /// With its help text.
    Used(&'static str),
    Ignored,
    /// Only these values can be honoured, for the given reason.
    Only(&'static [&'static str], &'static str),
    /// Like `Only`, but another value does traffic no harm, so it draws just a warning.
    Warned(&'static [&'static str], &'static str),
}

const fn value(name: &'static str, paths: &'static str, meaning: Meaning) -> Flag {
    Flag {
        name,
        form: Form::Value,
        paths,
        meaning,
    }
}

const fn switch(name: &'static str, paths: &'static str, meaning: Meaning) -> Flag {
    Flag {
        name,
        form: Form::Switch,
        paths,
        meaning,
    }
}

const fn list(name: &'static str, paths: &'static str, meaning: Meaning) -> Flag {
    Flag {
        form: Form::List,
        ..value(name, paths, meaning)
    }
}

pub const LOCALHOST_NODE_PORTS: &str = "iptables-localhost-nodeports";
pub const NO_LOCALHOST_NODE_PORTS: &str = "node ports on 127.0.0.1 need route_localnet, which \
                                           opens the host's loopback services to its neighbours";

pub const FLAGS: &[Flag] = &[
    value(
        "config",
        "",
        Used("A KubeProxyConfiguration file. Flags that are given count before it"),
    ),
    value(
        "kubeconfig",
        "clientConnection.kubeconfig",
        Used("The cluster to talk to"),
    ),
    value(
        "master",
        "",
        Used("The API's address, in place of the kubeconfig's"),
    ),
    value(
        "hostname-override",
        "hostnameOverride",
        Used("This node's name"),
    ),
    value(
        "cluster-cidr",
        "clusterCIDR",
        Used("The pods' ranges, with commas"),
    ),
    value(
        "detect-local-mode",
        "detectLocalMode",
        Used(
            "How pods' traffic is known: ClusterCIDR, NodeCIDR, BridgeInterface or \
             InterfaceNamePrefix",
        ),
    ),
    value(
        "pod-bridge-interface",
        "detectLocal.bridgeInterface",
        Used("For BridgeInterface"),
    ),
    value(
        "pod-interface-name-prefix",
        "detectLocal.interfaceNamePrefix",
        Used("For InterfaceNamePrefix"),
    ),
    list(
        "nodeport-addresses",
        "nodePortAddresses",
        Used("The ranges in which node ports answer, or `primary`"),
    ),
    value(
        "proxy-mode",
        "mode",
        Used(
            "marline always uses nftables. The mode sets only the default of --nodeport-addresses",
        ),
    ),
    switch(
        "masquerade-all",
        "iptables.masqueradeAll nftables.masqueradeAll",
        Used("Masquerade all traffic to ClusterIPs"),
    ),
    value(
        "conntrack-max-per-core",
        "conntrack.maxPerCore",
        Used("Tracked connections for each core; 0 leaves the limit alone [default: 32768]"),
    ),
    value(
        "conntrack-min",
        "conntrack.min",
        Used("The least limit to set [default: 131072]"),
    ),
    value(
        "conntrack-tcp-timeout-established",
        "conntrack.tcpEstablishedTimeout",
        Used("0 leaves it alone [default: 24h]"),
    ),
    value(
        "conntrack-tcp-timeout-close-wait",
        "conntrack.tcpCloseWaitTimeout",
        Used("0 leaves it alone [default: 1h]"),
    ),
    value(
        "conntrack-udp-timeout",
        "conntrack.udpTimeout",
        Used("0 leaves it alone [default: 0]"),
    ),
    value(
        "conntrack-udp-timeout-stream",
        "conntrack.udpStreamTimeout",
        Used("0 leaves it alone [default: 0]"),
    ),
    value(
        "oom-score-adj",
        "oomScoreAdj",
        Used("From -1000 to 1000 [default: -999]"),
    ),
    value(
        "healthz-bind-address",
        "healthzBindAddress",
        Used("For /healthz and /livez; empty for none [default: 0.0.0.0:10256]"),
    ),
    value(
        "metrics-bind-address",
        "metricsBindAddress",
        Used("For /metrics; empty for none [default: 127.0.0.1:10249]"),
    ),
    value(
        "healthz-port",
        "",
        Used("The port for a --healthz-bind-address that has none; 0 for no listener"),
    ),
    value(
        "metrics-port",
        "",
        Used("The port for a --metrics-bind-address that has none; 0 for no listener"),
    ),
    value("v", "logging.verbosity", Used("From 4 on, log details")),
    switch(
        "cleanup",
        "",
        Used("Remove marline's and kube-proxy's Service rules, and exit"),
    ),
    switch(
        LOCALHOST_NODE_PORTS,
        "iptables.localhostNodePorts",
        Only(&["false"], NO_LOCALHOST_NODE_PORTS),
    ),
    value(
        "ipvs-scheduler",
        "ipvs.scheduler",
        Only(&["rr"], "marline picks endpoints at random"),
    ),
    value(
        "logging-format",
        "logging.format",
        Warned(&["text"], "marline logs text"),
    ),
    switch("init-only", "", Used("Set the conntrack sysctls, and exit")),
    value(
        "write-config-to",
        "",
        Only(&[], "marline writes no configuration file"),
    ),
    switch(
        "conntrack-tcp-be-liberal",
        "conntrack.tcpBeLiberal",
        Ignored,
    ),
    value("bind-address", "bindAddress", Ignored),
    switch("bind-address-hard-fail", "bindAddressHardFail", Ignored),
    switch("profiling", "enableProfiling", Ignored),
    switch("ipvs-strict-arp", "ipvs.strictARP", Ignored),
    switch("log-json-split-stream", "", Ignored),
    switch("log-text-split-stream", "", Ignored),
    value("boot-id-file", "", Ignored),
    value("config-sync-period", "", Ignored),
    list("feature-gates", "", Ignored),
    value("iptables-masquerade-bit", "", Ignored),
    value("iptables-min-sync-period", "", Ignored),
    value("iptables-sync-period", "", Ignored),
    list("ipvs-exclude-cidrs", "", Ignored),
    value("ipvs-min-sync-period", "", Ignored),
    value("ipvs-sync-period", "", Ignored),
    value("ipvs-tcp-timeout", "", Ignored),
    value("ipvs-tcpfin-timeout", "", Ignored),
    value("ipvs-udp-timeout", "", Ignored),
    value("kube-api-burst", "", Ignored),
    value("kube-api-content-type", "", Ignored),
    value("kube-api-qps", "", Ignored),
    value("log-flush-frequency", "", Ignored),
    value("log-json-info-buffer-size", "", Ignored),
    value("log-text-info-buffer-size", "", Ignored),
    value("machine-id-file", "", Ignored),
    value("proxy-port-range", "", Ignored),
    value("show-hidden-metrics-for-version", "", Ignored),
    value("vmodule", "", Ignored),
];
