//! Reads the API, this host and other nodes into a [`Snapshot`].

mod api;
mod calico;
mod dns;
mod host;
mod inspection;
mod kubelet;
mod peers;
mod snapshot;
pub mod sockets;
mod survey;

pub use host::inspect_host;
pub use inspection::{Inspection, Kubelet};
pub use snapshot::{
    ClusterDns, DnsAttempt, IpamProvider, ServiceRecord, Snapshot, TargetPort, external_addresses,
};
pub use survey::{Environment, Survey};
