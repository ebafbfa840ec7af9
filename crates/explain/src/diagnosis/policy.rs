//! Whether NetworkPolicies let a connection through, and which rule would.

use std::net::IpAddr;

use ipnet::IpNet;
use marline_model::finding::{Code, Finding, Severity};
use marline_model::net::stable_hash;
use marline_model::objects::labels::Labels;
use marline_model::plan::{Denial, NodeFlow};
use marline_model::policy::Direction;
use marline_model::text::{join, quoted};
use serde_json::{Value, json};

use super::explanation::Explanation;
use super::planners::Cluster;
use crate::evidence::{IpamProvider, Snapshot};

/// These differ from one rollout to the next, so a suggested policy does not select by them.
const REVISION_LABELS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];

/// Asks `node` for its verdict on the flow: for ingress, that of the server's policies, and for
/// egress, that of the client's.
pub fn check(
    cluster: &Cluster,
    out: &mut Explanation,
    node: &str,
    direction: Direction,
    flow: &NodeFlow,
) {
    let snapshot = cluster.snapshot;
    let Some(client) = flow
        .source_address
        .filter(|_| !snapshot.policies.is_empty())
    else {
        return;
    };
    let subject = match direction {
        Direction::Ingress => flow.destination.ip(),
        Direction::Egress => client,
    };
    for address in [client, flow.destination.ip()] {
        if let Some(pods) = cluster.undecided_holders(node, address) {
            return out.not_inspected(format!(
                "the policies on {node}, since only its leases say which of the pods {} has \
                 {address}",
                join(pods, " and ")
            ));
        }
    }
    let Some(denial) = cluster.policy_denial(node, direction, flow) else {
        return;
    };
    let message = format!(
        "{} is isolated for {direction} by NetworkPolicy {}, and no rule allows {client} to reach \
         {} {}, which is what policy sees after translation",
        describe_isolated(snapshot, node, subject),
        join(&denial.policies, " and "),
        flow.protocol,
        flow.destination,
    );
    let mut finding = if denial.rivals.is_empty() {
        let policy = quoted(&allowing_policy(&denial, direction, flow));
        let fix = format!("If it should pass: `echo {policy} | kubectl apply -f -`");
        Finding::error(Code::DeniedByPolicy, message, fix)
    } else {
        contested_peer(&denial, node, &message)
    };
    if !enforces_policy(snapshot, node) || snapshot.namespaces.is_empty() {
        finding.severity = Severity::Warning;
        finding.message += "; but nothing is known to enforce policy there, or the namespaces \
                            could not be read";
    }
    out.add(finding);
}

fn describe_isolated(snapshot: &Snapshot, node: &str, address: IpAddr) -> String {
    match snapshot.pod_with(address) {
        Some(_) => snapshot.describe(address),
        None => format!("the pod at {address} on {node}"),
    }
}

fn contested_peer(denial: &Denial, node: &str, consequence: &str) -> Finding {
    let message = format!(
        "pods {} show the same address, {}, so {node} gives it the rights of neither: \
         {consequence}",
        join(&denial.rivals, " and "),
        denial.peer_address
    );
    let fix = "Delete the Pod that no longer runs.";
    Finding::error(Code::DeniedByPolicy, message, fix)
}

fn enforces_policy(snapshot: &Snapshot, node: &str) -> bool {
    match snapshot.report(node) {
        Some(report) => report.enforces_policy,
        None => snapshot.runs_marline(node) || snapshot.ipam_provider == IpamProvider::Calico,
    }
}

fn selector(labels: &Labels) -> Value {
    let mut labels = labels.clone();
    labels.retain(|key, _| !REVISION_LABELS.contains(&key.as_str()));
    json!({"matchLabels": labels})
}

/// A NetworkPolicy that allows just this connection.
fn allowing_policy(denial: &Denial, direction: Direction, flow: &NodeFlow) -> String {
    let peer = match &denial.peer {
        Some(pod) => json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": pod.namespace}},
            "podSelector": selector(&pod.labels),
        }),
        None => json!({"ipBlock": {"cidr": IpNet::from(denial.peer_address)}}),
    };
    let (policy_type, rules, peers) = match direction {
        Direction::Ingress => ("Ingress", "ingress", "from"),
        Direction::Egress => ("Egress", "egress", "to"),
    };
    let (protocol, port) = (flow.protocol, flow.destination.port());
    let ports = format!(r#"[{{"protocol":"{protocol}","port":{port}}}]"#);
    let rule = format!(r#"{{"{peers}":[{peer}],"ports":{ports}}}"#);
    let pods = selector(&denial.local_pod.labels);
    // The name is a hash of this text, so the keys keep their order, which `json!` would change.
    // Under a new name, applying the suggestion again would make a second policy.
    let spec =
        format!(r#"{{"podSelector":{pods},"policyTypes":["{policy_type}"],"{rules}":[{rule}]}}"#);
    let name = format!("allow-{:06x}", stable_hash(&[&spec]) >> 40);
    let metadata = json!({"namespace": denial.local_pod.namespace, "name": name});
    let kind = r#""apiVersion":"networking.k8s.io/v1","kind":"NetworkPolicy""#;
    format!(r#"{{{kind},"metadata":{metadata},"spec":{spec}}}"#)
}

/// Policy is judged from the API's objects, which the kernel follows only while the agent works.
pub fn check_is_current(snapshot: &Snapshot, out: &mut Explanation, node: &str) {
    // Whoever may not read the ruleset may not reach the agent either, so its silence says nothing.
    let inspection = snapshot.inspections.get(node);
    if !snapshot.runs_marline(node) || inspection.is_none_or(|it| it.frontends.is_none()) {
        return;
    }
    let so = format!("so {node} may enforce NetworkPolicies that have changed or gone since");
    match snapshot.report(node) {
        None => out.warning(
            Code::AgentStopped,
            format!("its agent does not answer, {so}"),
            format!("Start marline on {node}."),
        ),
        Some(report) if report.commit_failed => out.warning(
            Code::RulesMissing,
            format!("its kernel refused the last change, {so}"),
            format!("Read the agent's log on {node}."),
        ),
        Some(_) => {}
    }
}

/// For a connection whose client is not known.
pub fn note_isolation(cluster: &Cluster, out: &mut Explanation, node: &str, server: IpAddr) {
    if cluster.snapshot.policies.is_empty() {
        return;
    }
    let policies = cluster.policies_isolating(node, server, Direction::Ingress);
    if !policies.is_empty() {
        out.add(Finding::info(
            Code::Isolated,
            format!(
                "NetworkPolicy {} decides who may connect",
                join(policies, ", ")
            ),
            "Name a client with --from to have it judged.",
        ));
    }
}
