//! The set that masquerade and the overlay's filter share in the pod table.

use marline_netlink::nftables::{Field, Set, SetKind};

/// The addresses of the cluster's other nodes.
pub static NODES: Set = Set::new("nodes", &[Field::Source], SetKind::Plain);
