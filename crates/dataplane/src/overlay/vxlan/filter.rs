//! Keeps strangers out of the overlay. VXLAN has no authentication, so whoever can send to the
//! node's port could otherwise put any packet on the pod network.

use marline_model::net::{Protocol, TUNNEL_ID, TUNNEL_PORT};
use marline_model::node::host::HostAddress;
use marline_netlink::nftables::Field::{Destination, InputLink, Source};
use marline_netlink::nftables::{Rule, Verdict};

use crate::nftables::Table;
use crate::nftables::nodes::NODES;
use crate::nftables::rules::goto;

const CHAIN: &str = "tunnel";

/// Other software may use the same port with another VNI, and its packets are left alone.
fn overlay_packet(table: &Table) -> Rule {
    table
        .rule()
        .protocol(Protocol::Udp.number())
        .port(TUNNEL_PORT)
        .vxlan_id(TUNNEL_ID)
}

pub fn input_rule(table: &Table) -> Rule {
    overlay_packet(table).then(goto(CHAIN))
}

/// The node never forwards an overlay packet to a peer. Through a Service that masquerades,
/// anyone's packet would arrive there with this node's address.
pub fn forward_rule(table: &Table) -> Rule {
    overlay_packet(table)
        .in_set(&[Destination], &NODES)
        .then(Verdict::Drop)
}

/// Accepts only what a node sends to `local`, this end of the tunnel, on that address's link.
pub fn set_chain(table: &mut Table, local: Option<&HostAddress>) {
    let mut rules = Vec::new();
    if let Some(local) = local {
        let from_node = table
            .rule()
            .link_is(InputLink, &local.link)
            .within(Destination, local.address().into())
            .in_set(&[Source], &NODES);
        rules.push(from_node.then(Verdict::Accept));
    }
    rules.push(table.rule().then(Verdict::Drop));
    table.set_chain(CHAIN, None, rules);
}
