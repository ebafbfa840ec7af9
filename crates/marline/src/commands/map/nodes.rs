//! The map's card for each node, with its addresses, blocks and pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use marline_explain::evidence::Snapshot;
use marline_model::objects::Node;
use marline_model::text::join;

use super::html::{Html, folded, leaf, tag, text};

pub fn cards(snapshot: &Snapshot) -> Html {
    let mut pods = pods_by_node(snapshot);
    let mut cards = Vec::new();
    for (name, node) in &snapshot.nodes {
        let mut parts = vec![leaf("h3", name)];
        parts.extend(addresses(snapshot, name, node));
        parts.push(blocks(snapshot, name, node));
        parts.extend(folded(pods.remove(name.as_str()).unwrap_or_default()));
        cards.push(tag("div class='card item'", parts));
    }
    tag("div class=grid", cards)
}

fn pods_by_node(snapshot: &Snapshot) -> BTreeMap<&str, Vec<Html>> {
    let mut lines = BTreeMap::<&str, Vec<Html>>::new();
    for (name, pod) in &snapshot.pods {
        if !pod.host_network && !pod.addresses.is_empty() {
            let addresses = leaf("code class=pod", join(&pod.addresses, " "));
            let line = tag("div", [addresses, text(name)]);
            lines.entry(&pod.node).or_default().push(line);
        }
    }
    lines
}

/// Those on its links if it was inspected, and otherwise those that the API has.
fn addresses(snapshot: &Snapshot, name: &str, node: &Node) -> Vec<Html> {
    let line = |shown: String, link: &str, address| {
        let role = leaf("small", role(node, address));
        tag("div", [leaf("code class=node", shown), text(link), role])
    };
    match snapshot.inspections.get(name) {
        Some(inspection) => (inspection.host.addresses.iter())
            .filter(|own| !own.scoped)
            .map(|own| line(own.net.to_string(), &own.link, own.address()))
            .collect(),
        None => BTreeSet::from_iter(snapshot.addresses_of(name))
            .into_iter()
            .map(|address| line(address.to_string(), "", address))
            .collect(),
    }
}

fn role(node: &Node, address: IpAddr) -> &'static str {
    if node.published.iter().any(|net| net.addr() == address) {
        "cluster traffic"
    } else if node.external_ips.contains(&address) {
        "external"
    } else if node.internal_ips.contains(&address) {
        "InternalIP"
    } else {
        ""
    }
}

fn blocks(snapshot: &Snapshot, name: &str, node: &Node) -> Html {
    let mut cidrs: Vec<_> = snapshot.blocks.of_node(name).map(|it| it.cidr).collect();
    if snapshot.pools.is_empty() {
        cidrs.extend(&node.pod_cidrs);
    }
    let chip = |cidr| leaf("code class='chip pod'", format!("block {cidr}"));
    tag("div class=blocks", cidrs.into_iter().map(chip))
}
