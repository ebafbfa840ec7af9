//! What a running agent's findings are about.

use std::net::SocketAddr;

use super::Finding;
use crate::objects::Name;

/// New findings on a topic replace the earlier ones, so a fault that is mended disappears.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    NodeAddress,
    NodeObject,
    Ranges,
    Peer(String),
    PoolCapacity,
    UnownedAddresses,
    LeaseFile,
    Nftables,
    Routes,
    OtherFirewalls,
    Watch(&'static str),
    HealthCheckPort(Name),
    DnsPort,
    DnsUpstream(SocketAddr),
}

/// Where the parts of an agent leave their findings, from any thread.
pub trait Reporter: Send + Sync {
    fn report(&self, topic: Topic, findings: Vec<Finding>);
}
