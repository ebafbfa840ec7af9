//! The map's three kinds of address range, and how full each is.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use marline_explain::evidence::Snapshot;
use marline_model::net::size;

use super::html::{Html, bar, folded, leaf, tag};

/// A range that is in use at all gets a bar that can be seen.
const MIN_VISIBLE_PERCENT: f64 = 0.6;

struct Card {
    opening: &'static str,
    title: &'static str,
    assigner: &'static str,
    ranges: Vec<IpNet>,
    used: BTreeSet<IpAddr>,
}

pub fn cards(snapshot: &Snapshot) -> Html {
    let (nodes, pods) = (snapshot.nodes.keys(), snapshot.pods.values());
    let services = snapshot.all_services().map(|(_, service)| service);
    let cards = [
        Card {
            opening: "div class='card node'",
            title: "Node addresses",
            assigner: "from the hosts' own networks",
            ranges: node_networks(snapshot),
            used: nodes.flat_map(|name| snapshot.addresses_of(name)).collect(),
        },
        Card {
            opening: "div class='card pod'",
            title: "Pod addresses",
            assigner: "given out on each node; they change with the pod",
            ranges: snapshot.pod_ranges(),
            used: pods.flat_map(|pod| &pod.addresses).copied().collect(),
        },
        Card {
            opening: "div class='card service'",
            title: "Service addresses",
            assigner: "given out by the API server; they never change",
            ranges: snapshot.service_ranges.clone(),
            used: services.flat_map(|it| &it.cluster_ips).copied().collect(),
        },
    ];
    tag("div class=grid", cards.map(render))
}

/// An InternalIP comes without a prefix length, so it stands for itself alone.
fn node_networks(snapshot: &Snapshot) -> Vec<IpNet> {
    let mut networks = BTreeSet::new();
    for node in snapshot.nodes.values() {
        if node.published.is_empty() {
            networks.extend(node.internal_ips.iter().copied().map(IpNet::from));
        } else {
            networks.extend(node.published.iter().map(IpNet::trunc));
        }
    }
    Vec::from_iter(networks)
}

fn render(card: Card) -> Html {
    let mut parts = vec![leaf("h3", card.title), leaf("small", card.assigner)];
    let bars = card.ranges.iter().map(|range| usage(*range, &card.used));
    parts.extend(folded(bars.collect()));
    tag(card.opening, parts)
}

fn usage(range: IpNet, used: &BTreeSet<IpAddr>) -> Html {
    let taken = used.range(range.network()..=range.broadcast()).count();
    let all = size(range);
    let percent = match taken {
        0 => 0.0,
        _ => (100.0 * taken as f64 / all as f64).max(MIN_VISIBLE_PERCENT),
    };
    let total = if all > 1 << 32 {
        format!("2^{}", all.ilog2())
    } else {
        all.to_string()
    };
    let caption = leaf("small", format!("{taken} of {total} in use"));
    tag("div", [leaf("code", range), caption, bar(percent)])
}
