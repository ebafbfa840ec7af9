//! What one of a node's addresses is used for.

use std::net::IpAddr;

use marline_model::node::host::{HostAddress, is_cluster_link};

use crate::diagnosis::explanation::{Explanation, Subject};
use crate::diagnosis::pods;
use crate::evidence::{IpamProvider, Snapshot};

/// `None` if the address is no node's.
pub fn describe(snapshot: &Snapshot, address: IpAddr) -> Option<Explanation> {
    let mut inspections = snapshot.inspections.iter();
    let on_host = inspections.find_map(|(name, it)| Some((name, it.host.find(address)?)));
    let mut nodes = snapshot.nodes.iter();
    let in_annotation = nodes.find(|(_, node)| node.tunnel_ips.contains(&address));
    match (on_host, in_annotation) {
        (Some((name, own)), _) if is_cluster_link(&own.link) => {
            Some(describe_tunnel(snapshot, address, name))
        }
        (_, Some((name, _))) => Some(describe_tunnel(snapshot, address, name)),
        (Some((name, own)), None) => describe_host(snapshot, address, name, Some(own)),
        (None, None) => describe_host(snapshot, address, snapshot.node_with(address)?, None),
    }
}

fn describe_tunnel(snapshot: &Snapshot, address: IpAddr, name: &str) -> Explanation {
    let summary = format!(
        "{address} is node {name}'s own address in the pod network, on its tunnel or bridge."
    );
    let mut out = Explanation::new(Subject::Tunnel, summary).owned_by(name);
    let provider = pods::note_range(snapshot, &mut out, address);
    out.assigned(
        provider.unwrap_or(IpamProvider::OtherPlugin),
        " when the node joined; it stays while the node does",
    );
    out
}

fn describe_host(
    snapshot: &Snapshot,
    address: IpAddr,
    name: &str,
    on_host: Option<&HostAddress>,
) -> Option<Explanation> {
    let node = snapshot.nodes.get(name)?;
    let summary = format!("{address} is an address of node {name}.");
    let mut out = Explanation::new(Subject::Node, summary).owned_by(name);
    let published = node.published.iter().find(|net| net.addr() == address);
    if let Some(net) = on_host.map(|own| &own.net).or(published) {
        let range = net.trunc();
        let link = on_host
            .map(|own| format!(", on {}", own.link))
            .unwrap_or_default();
        out.range = Some(range);
        out.fact(
            "range",
            format!("{range}, one of the host's networks{link}"),
        );
    }
    out.assigned(
        "the host's own network configuration",
        ", such as DHCP; Kubernetes only reports it",
    );
    if node.internal_ips.contains(&address) {
        out.fact("used as", "the InternalIP, and so status.hostIP");
    }
    if node.external_ips.contains(&address) {
        out.fact("used as", "the ExternalIP");
    }
    if published.is_some() {
        out.fact("used as", "the end of pod and tunnel traffic");
    }
    Some(out)
}
