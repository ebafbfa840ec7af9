//! The map's row for each Service: its addresses, then its endpoints and findings.

use marline_explain::evidence::{Snapshot, external_addresses};
use marline_model::finding::Finding;
use marline_model::objects::labels::LabelSelector;
use marline_model::objects::{Endpoint, Name};
use marline_model::text::join;

use super::html::{Html, finding, folded, leaf, tag, text};

pub fn row(snapshot: &Snapshot, name: &Name, findings: &[Finding]) -> Option<Html> {
    let (entry, service, record) = snapshot.service(name)?;
    let addresses = if service.headless {
        "headless".to_owned()
    } else {
        let cluster_ips = service.cluster_ips.iter().copied();
        join(cluster_ips.chain(external_addresses(service)), " ")
    };
    let ports = text(join(&service.ports, " "));
    let front = [
        leaf("b", name),
        tag("div", [leaf("code class=service", addresses), ports]),
        leaf("small", LabelSelector::from(record.selector.clone())),
    ];
    let mut targets: Vec<_> = entry.endpoints().map(|it| endpoint(snapshot, it)).collect();
    if let Some(alias) = &service.external_name {
        targets.push(leaf("div class=endpoint", alias));
    }
    let mut back = folded(targets);
    back.extend(findings.iter().map(finding));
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

fn endpoint(snapshot: &Snapshot, endpoint: &Endpoint) -> Html {
    let opening = match snapshot.node_with(endpoint.address) {
        Some(_) => "code class=node",
        None => "code class=pod",
    };
    let parts = [
        leaf(opening, endpoint.address),
        text(snapshot.describe(endpoint.address)),
        leaf("small", if endpoint.ready { "" } else { "not ready" }),
    ];
    tag("div class=endpoint", parts)
}
