//! The map's HTML. Text enters it only through `text`, which escapes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use marline_explain::evidence::Snapshot;
use marline_model::finding::{Code, Finding, Severity};
use marline_model::net::size;
use marline_model::objects::Name;
use marline_model::objects::labels::LabelSelector;
use marline_model::text::{count, inert, join};

/// Further endpoints and pods are folded away, where the search still finds them.
const SHOWN: usize = 6;

struct Html(String);

fn text(content: impl Display) -> Html {
    Html(
        inert(&content.to_string())
            .replace("\\n", "\n")
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;"),
    )
}

/// `opening` is a tag's name with its attributes.
fn tag(opening: &'static str, children: impl IntoIterator<Item = Html>) -> Html {
    let inner: Vec<_> = children.into_iter().map(|child| child.0).collect();
    Html(format!(
        "<{opening}>{}</{}>",
        inner.join(" "),
        opening.split(' ').next().unwrap_or_default()
    ))
}

fn leaf(opening: &'static str, content: impl Display) -> Html {
    tag(opening, [text(content)])
}

fn folded(mut items: Vec<Html>) -> Vec<Html> {
    let rest = items.split_off(items.len().min(SHOWN));
    items.extend((!rest.is_empty()).then(|| {
        tag(
            "details",
            [leaf("summary", format!("{} more", rest.len()))]
                .into_iter()
                .chain(rest),
        )
    }));
    items
}

fn finding(finding: &Finding) -> Html {
    let opening = match finding.severity {
        Severity::Error => "p class='finding error'",
        Severity::Warning => "p class='finding warning'",
        Severity::Info => "p class='finding'",
    };
    tag(
        opening,
        [
            leaf("b", finding.code.as_str()),
            text(&finding.message),
            leaf("small", &finding.fix),
        ],
    )
}

fn range_card(
    opening: &'static str,
    title: &str,
    assigner: &str,
    ranges: &[IpNet],
    used: &BTreeSet<IpAddr>,
) -> Html {
    let bars = ranges.iter().map(|range| {
        let (taken, all) = (
            used.range(range.network()..=range.broadcast()).count(),
            size(*range),
        );
        let share = if taken == 0 {
            0.0
        } else {
            (100.0 * taken as f64 / all as f64).max(0.6)
        };
        let total = if all > 1 << 32 {
            format!("2^{}", all.ilog2())
        } else {
            all.to_string()
        };
        tag(
            "div",
            [
                leaf("code", range),
                leaf("small", format!("{taken} of {total} in use")),
                Html(format!(
                    "<div class=bar><i style='width:{share:.1}%'></i></div>"
                )),
            ],
        )
    });
    tag(
        opening,
        [leaf("h3", title), leaf("small", assigner)]
            .into_iter()
            .chain(folded(bars.collect())),
    )
}

fn ranges(snapshot: &Snapshot) -> Html {
    let networks: BTreeSet<_> = snapshot
        .nodes
        .values()
        .flat_map(|node| {
            node.published.iter().map(IpNet::trunc).chain(
                node.internal_ips
                    .iter()
                    .filter(|_| node.published.is_empty())
                    .map(|address| IpNet::from(*address)),
            )
        })
        .collect();
    let nodes = snapshot
        .nodes
        .keys()
        .flat_map(|name| snapshot.addresses_of(name))
        .collect();
    let pods = snapshot
        .pods
        .values()
        .flat_map(|pod| pod.addresses.iter().copied())
        .collect();
    let services = snapshot
        .all_services()
        .flat_map(|(_, service)| service.cluster_ips.iter().copied())
        .collect();
    tag(
        "div class=grid",
        [
            range_card(
                "div class='card node'",
                "Node addresses",
                "from the hosts' own networks",
                &Vec::from_iter(networks),
                &nodes,
            ),
            range_card(
                "div class='card pod'",
                "Pod addresses",
                "given out on each node; they change with the pod",
                &snapshot.pod_ranges(),
                &pods,
            ),
            range_card(
                "div class='card service'",
                "Service addresses",
                "given out by the API server; they never change",
                &snapshot.service_ranges,
                &services,
            ),
        ],
    )
}

fn nodes(snapshot: &Snapshot) -> Html {
    let mut pods = BTreeMap::<&str, Vec<Html>>::new();
    for (name, pod) in snapshot
        .pods
        .iter()
        .filter(|(_, pod)| !pod.host_network && !pod.addresses.is_empty())
    {
        pods.entry(&pod.node).or_default().push(tag(
            "div",
            [
                leaf("code class=pod", join(&pod.addresses, " ")),
                text(name),
            ],
        ));
    }
    let cards = snapshot.nodes.iter().map(|(name, node)| {
        let role = |address: IpAddr| {
            if node.published.iter().any(|net| net.addr() == address) {
                "cluster traffic"
            } else if node.external_ips.contains(&address) {
                "external"
            } else if node.internal_ips.contains(&address) {
                "InternalIP"
            } else {
                ""
            }
        };
        let line = |shown: String, link: &str, address| {
            tag(
                "div",
                [
                    leaf("code class=node", shown),
                    text(link),
                    leaf("small", role(address)),
                ],
            )
        };
        let links: Vec<_> = match snapshot.inspections.get(name) {
            Some(seen) => seen
                .host
                .addresses
                .iter()
                .filter(|own| !own.scoped)
                .map(|own| line(own.net.to_string(), &own.link, own.address()))
                .collect(),
            None => BTreeSet::from_iter(snapshot.addresses_of(name))
                .into_iter()
                .map(|address| line(address.to_string(), "", address))
                .collect(),
        };
        let blocks = snapshot.blocks.of_node(name).map(|block| block.cidr).chain(
            node.pod_cidrs
                .iter()
                .copied()
                .filter(|_| snapshot.pools.is_empty()),
        );
        let blocks = tag(
            "div class=blocks",
            blocks.map(|block| leaf("code class='chip pod'", format!("block {block}"))),
        );
        tag(
            "div class='card item'",
            [leaf("h3", name)]
                .into_iter()
                .chain(links)
                .chain([blocks])
                .chain(folded(pods.remove(name.as_str()).unwrap_or_default())),
        )
    });
    tag("div class=grid", cards.collect::<Vec<_>>())
}

fn service_row(snapshot: &Snapshot, name: &Name, findings: &[Finding]) -> Option<Html> {
    let (entry, service, record) = snapshot.service(name)?;
    let outer = service.exposure.iter().flat_map(|exposure| {
        exposure
            .load_balancer_ips
            .iter()
            .chain(&exposure.external_ips)
    });
    let addresses = if service.headless {
        "headless".to_owned()
    } else {
        join(service.cluster_ips.iter().chain(outer), " ")
    };
    let front = [
        leaf("b", name),
        tag(
            "div",
            [
                leaf("code class=service", addresses),
                text(join(&service.ports, " ")),
            ],
        ),
        leaf("small", LabelSelector::from(record.selector.clone())),
    ];
    let endpoint = |endpoint: &marline_model::objects::Endpoint| {
        let colour = if snapshot.node_with(endpoint.address).is_some() {
            "code class=node"
        } else {
            "code class=pod"
        };
        tag(
            "div class=endpoint",
            [
                leaf(colour, endpoint.address),
                text(snapshot.describe(endpoint.address)),
                leaf("small", if endpoint.ready { "" } else { "not ready" }),
            ],
        )
    };
    let alias = service
        .external_name
        .iter()
        .map(|target| leaf("div class=endpoint", target));
    let back = folded(entry.endpoints().map(endpoint).chain(alias).collect())
        .into_iter()
        .chain(findings.iter().map(finding));
    let opening = if findings.iter().any(Finding::is_error) {
        "div class='row item broken'"
    } else {
        "div class='row item'"
    };
    Some(tag(
        opening,
        [tag("div", front), tag("div class=back", back)],
    ))
}

pub fn render(snapshot: &Snapshot) -> String {
    let mut general = snapshot.check_infrastructure();
    general.extend(
        snapshot
            .gaps
            .iter()
            .map(|gap| Finding::info(Code::NotInspected, gap, "")),
    );
    let worth_showing = |name| {
        snapshot
            .check_service(name)
            .into_iter()
            .filter(|finding| finding.severity != Severity::Info)
            .collect::<Vec<_>>()
    };
    let mut services: Vec<_> = snapshot
        .services
        .keys()
        .map(|name| (name, worth_showing(name)))
        .collect();
    services.sort_by_key(|(_, findings)| findings.is_empty());
    let faulty = services
        .iter()
        .filter(|(_, findings)| !findings.is_empty())
        .count();
    let summary = format!(
        "{}, {}, {}; {faulty} with findings",
        count(snapshot.nodes.len(), "node"),
        count(snapshot.pods.len(), "pod"),
        count(services.len(), "Service")
    );
    let search = Html(
        "<input id=search type=search placeholder='Find an address or a name' aria-label=Search \
         autofocus> <output id=count></output>"
            .to_owned(),
    );
    let body = tag(
        "body",
        [
            tag(
                "header",
                [leaf("h1", "marline map"), leaf("small", summary), search],
            ),
            tag("div", general.iter().map(finding)),
            leaf("h2", "Ranges"),
            ranges(snapshot),
            leaf("h2", "Nodes"),
            nodes(snapshot),
            leaf("h2", "Services"),
            tag(
                "div",
                services
                    .iter()
                    .filter_map(|(name, findings)| service_row(snapshot, name, findings)),
            ),
            tag(
                "script type=module",
                [Html(include_str!("search.js").to_owned())],
            ),
        ],
    );
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport \
         content='width=device-width'><title>marline map</title><style>{}</style>{}</html>\n",
        include_str!("page.css"),
        body.0
    )
}
