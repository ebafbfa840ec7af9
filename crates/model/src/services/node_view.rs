//! The node for which Services are planned.

use std::net::IpAddr;

/// What about the node matters to Services.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub zone: Option<String>,
    pub node_port_addresses: Vec<IpAddr>,
}
