//! What an agent is asked to do.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::net::Encapsulation;
use crate::net::PodSources;
use crate::node::address::Selector;
use ipnet::IpNet;

pub const DEFAULT_STATE_DIR: &str = "/var/lib/marline";

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub node_name: String,
    /// `None` leaves Services to another proxy.
    pub services: Option<ServicesConfig>,
    /// `None` leaves the pod network to another CNI plugin.
    pub pods: Option<PodsConfig>,
    pub health_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
}

impl Config {
    /// The built-in DNS server's settings, if this agent runs it.
    pub fn dns(&self) -> Option<&DnsConfig> {
        self.pods.as_ref()?.dns.as_ref()
    }
}

#[derive(Clone, Debug, Default)]
pub struct ServicesConfig {
    pub pod_detection: PodDetection,
    pub masquerade_all: bool,
    pub node_ports: NodePortAddresses,
    pub conntrack: ConntrackConfig,
}

/// kube-proxy's settings for connection tracking. A zero leaves the kernel's value alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConntrackConfig {
    pub max_per_core: u32,
    /// The least limit to set, unless `max_per_core` is zero.
    pub min: u32,
    pub tcp_established: Duration,
    pub tcp_close_wait: Duration,
    pub udp: Duration,
    pub udp_stream: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum PodDetection {
    #[default]
    Pools,
    NodeCidr,
    Given(PodSources),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum NodePortAddresses {
    /// On the public network if one is named, otherwise on every real interface.
    #[default]
    Exposed,
    /// The Node's InternalIPs.
    Primary,
    Within(Vec<IpNet>),
}

#[derive(Clone, Debug, Default)]
pub struct PodsConfig {
    pub state_dir: PathBuf,
    pub cluster_network: Option<Selector>,
    pub public_network: Option<Selector>,
    pub encapsulation: Encapsulation,
    pub tunnel_checksum_offload: bool,
    pub mtu: Option<u32>,
    /// For the pools that are created if the cluster has none.
    pub pod_ranges: Vec<IpNet>,
    /// For a cluster that does not state its own.
    pub service_ranges: Vec<IpNet>,
    /// Use `Node.spec.podCIDRs` instead of pools.
    pub node_cidr: bool,
    /// How long a block stays with a node that is gone, or that has no pod in it.
    pub block_grace: Duration,
    pub set_node_addresses: bool,
    /// Create the Node, for lack of a kubelet.
    pub register_node: bool,
    pub cni_bin_dir: Option<PathBuf>,
    pub cni_conf_dir: Option<PathBuf>,
    pub policy: bool,
    pub fast_path: bool,
    pub dns: Option<DnsConfig>,
}

#[derive(Clone, Debug, Default)]
pub struct DnsConfig {
    pub domain: String,
    /// With none for all domains, the host's resolvers.
    pub upstreams: Vec<Upstream>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    /// Empty for every name.
    pub domain: String,
    pub server: SocketAddr,
}

impl std::str::FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (domain, server) = text.split_once('=').unwrap_or(("", text));
        let server = server.parse().or_else(|_| {
            server
                .parse::<IpAddr>()
                .map(|address| SocketAddr::new(address, 53))
        });
        Ok(Upstream {
            domain: domain.trim_matches('.').to_ascii_lowercase(),
            server: server.map_err(|_| "use ADDRESS, ADDRESS:PORT or DOMAIN=ADDRESS")?,
        })
    }
}
