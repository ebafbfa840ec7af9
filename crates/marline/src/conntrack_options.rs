//! kube-proxy's flags for connection tracking, which `up` and `agent` take too.

use std::time::Duration;

use marline_model::config::ConntrackConfig;

use crate::options::duration;

// These are kube-proxy's defaults.
pub const MAX_PER_CORE: &str = "32768";
pub const MIN: &str = "131072";
pub const TCP_ESTABLISHED: &str = "24h";
pub const TCP_CLOSE_WAIT: &str = "1h";

#[derive(clap::Args, Clone, Debug)]
pub struct Conntrack {
    /// Tracked connections for each core; 0 leaves the limit alone
    #[arg(long, value_name = "COUNT", default_value = MAX_PER_CORE)]
    conntrack_max_per_core: u32,
    /// The least limit on tracked connections to set
    #[arg(long, value_name = "COUNT", default_value = MIN)]
    conntrack_min: u32,
    /// How long an idle TCP connection is tracked; 0 leaves it alone
    #[arg(long, value_name = "TIME", default_value = TCP_ESTABLISHED, value_parser = duration)]
    conntrack_tcp_timeout_established: Duration,
    /// The same for a half-closed TCP connection
    #[arg(long, value_name = "TIME", default_value = TCP_CLOSE_WAIT, value_parser = duration)]
    conntrack_tcp_timeout_close_wait: Duration,
    /// The same for a UDP flow
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = duration)]
    conntrack_udp_timeout: Duration,
    /// The same for a UDP flow that has gone both ways for a while
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = duration)]
    conntrack_udp_timeout_stream: Duration,
}

impl Conntrack {
    pub fn config(&self) -> ConntrackConfig {
        ConntrackConfig {
            max_per_core: self.conntrack_max_per_core,
            min: self.conntrack_min,
            tcp_established: self.conntrack_tcp_timeout_established,
            tcp_close_wait: self.conntrack_tcp_timeout_close_wait,
            udp: self.conntrack_udp_timeout,
            udp_stream: self.conntrack_udp_timeout_stream,
        }
    }
}
