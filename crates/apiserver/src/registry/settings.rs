//! What the flags of `marline up` decide.

use std::net::SocketAddr;

use ipnet::IpNet;

/// How this server was started.
#[derive(Clone, Debug)]
pub struct Settings {
    /// One range for each family; the first is the default.
    pub service_ranges: Vec<IpNet>,
    /// Services wait for someone else to give them addresses and node ports.
    pub external_assignment: bool,
    /// Where the `kubernetes` Service leads.
    pub advertised: SocketAddr,
}
