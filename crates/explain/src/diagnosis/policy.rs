//! Whether NetworkPolicies let a connection through, and which rule would.

use std::net::IpAddr;

use super::endpoints::quoted;
use super::{Explanation, Snapshot};
use marline_model::finding::{Code, Finding};
use marline_model::net::{Protocol, stable_hash};
use marline_model::objects::labels::Labels;
use marline_model::policy::{Direction, Identity, Party, dns_pod, isolating};
use marline_model::text::join;

static NO_LABELS: Labels = Labels::new();
/// These differ from one replica or rollout to the next.
const FLEETING_LABELS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];

fn selector(labels: &Labels) -> String {
    let pairs = labels
        .iter()
        .filter(|(key, _)| !FLEETING_LABELS.contains(&key.as_str()))
        .map(|(key, value)| format!("{key:?}:{value:?}"));
    format!(r#"{{"matchLabels":{{{}}}}}"#, join(pairs, ","))
}

impl Snapshot {
    fn namespace_labels(&self, namespace: &str) -> &Labels {
        self.namespaces
            .get(namespace)
            .map_or(&NO_LABELS, |namespace| &namespace.labels)
    }

    pub(super) fn party(&self, address: IpAddr) -> Party<'_> {
        let pod = self.pod_with(address).map(|(name, pod)| Identity {
            namespace: name.namespace(),
            namespace_labels: self.namespace_labels(name.namespace()),
            labels: &pod.labels,
            named_ports: &pod.named_ports,
        });
        Party { address, pod }
    }

    /// Policy is judged from the API's objects, which the kernel follows only while the agent
    /// works.
    pub(super) fn check_policy_is_current(&self, out: &mut Explanation, node: &str) {
        let is_ours = self
            .nodes
            .get(node)
            .is_some_and(|node| !node.published.is_empty());
        let Some(seen) = self
            .inspections
            .get(node)
            .filter(|seen| is_ours && seen.frontends.is_some())
        else {
            return;
        };
        let message = |cause| {
            format!(
                "{cause}, so {node} may enforce NetworkPolicies that have changed or gone since"
            )
        };
        match &seen.report {
            None => out.find(Finding::warning(
                Code::AgentStopped,
                message("its agent does not answer"),
                format!("Start marline on {node}."),
            )),
            Some(report) if report.commit_failed => out.find(Finding::warning(
                Code::RulesMissing,
                message("its kernel refused the last change"),
                format!("Read the agent's log on {node}."),
            )),
            Some(_) => {}
        }
    }

    pub(super) fn check_dns_access(&self, out: &mut Explanation, client: IpAddr, server: IpAddr) {
        self.check_dns_firewall(out, client, server);
        let (labels, named_ports) = dns_pod();
        let pod = Some(Identity {
            namespace: "kube-system",
            namespace_labels: self.namespace_labels("kube-system"),
            labels: &labels,
            named_ports: &named_ports,
        });
        self.check_policy(
            out,
            Direction::Egress,
            &self.party(client),
            &Party {
                address: server,
                pod,
            },
            Protocol::Udp,
            53,
        );
    }

    pub(super) fn check_policy(
        &self,
        out: &mut Explanation,
        direction: Direction,
        client: &Party,
        server: &Party,
        protocol: Protocol,
        port: u16,
    ) {
        let (subject, peer, side, word) = match direction {
            Direction::Ingress => (server, client, "from", "Ingress"),
            Direction::Egress => (client, server, "to", "Egress"),
        };
        let Some(pod) = subject.pod.filter(|_| client.address != server.address) else {
            return;
        };
        let binding: Vec<_> =
            isolating(&self.policies, pod.namespace, pod.labels, direction).collect();
        if binding.is_empty()
            || binding
                .iter()
                .flat_map(|(_, rules)| *rules)
                .any(|rule| rule.allows(peer, server, protocol, port))
        {
            return;
        }
        let target = std::net::SocketAddr::new(server.address, port);
        let message = format!(
            "{} is isolated for {direction} by NetworkPolicy {}, and no rule allows {} to reach \
             {protocol} {target}, which is what policy sees after translation",
            self.describe(subject.address),
            join(binding.iter().map(|(name, _)| name), " and "),
            client.address,
        );
        let other = match peer.pod {
            Some(other) => format!(
                r#"{{"namespaceSelector":{{"matchLabels":{{"kubernetes.io/metadata.name":{:?}}}}},"podSelector":{}}}"#,
                other.namespace,
                selector(other.labels)
            ),
            None => format!(
                r#"{{"ipBlock":{{"cidr":"{}"}}}}"#,
                ipnet::IpNet::from(peer.address)
            ),
        };
        let spec = format!(
            r#"{{"podSelector":{},"policyTypes":["{word}"],"{direction}":[{{"{side}":[{other}],"ports":[{{"protocol":"{protocol}","port":{port}}}]}}]}}"#,
            selector(pod.labels)
        );
        let metadata = format!(
            r#"{{"namespace":{:?},"name":"allow-{:06x}"}}"#,
            pod.namespace,
            stable_hash(&[&spec]) >> 40
        );
        let policy = format!(
            r#"{{"apiVersion":"networking.k8s.io/v1","kind":"NetworkPolicy","metadata":{metadata},"spec":{spec}}}"#
        );
        let mut finding = Finding::error(
            Code::DeniedByPolicy,
            message,
            format!(
                "If it should pass: `echo {} | kubectl apply -f -`",
                quoted(&policy)
            ),
        );
        let node = self.node_of(subject.address).unwrap_or_default();
        let enforced = self.report(node).map_or(
            self.ipam_provider == crate::evidence::IpamProvider::Calico
                || self
                    .nodes
                    .get(node)
                    .is_some_and(|node| !node.published.is_empty()),
            |report| report.enforces_policy,
        );
        if !enforced || self.namespaces.is_empty() {
            finding.severity = marline_model::finding::Severity::Warning;
            finding.message += "; but nothing is known to enforce policy there, or the namespaces \
                                could not be read";
        }
        out.find(finding);
    }

    pub(super) fn note_isolation(&self, out: &mut Explanation, address: IpAddr) {
        let Some(pod) = self.party(address).pod else {
            return;
        };
        let names = join(
            isolating(
                &self.policies,
                pod.namespace,
                pod.labels,
                Direction::Ingress,
            )
            .map(|(name, _)| name),
            ", ",
        );
        if !names.is_empty() {
            out.find(Finding::info(
                Code::Isolated,
                format!("NetworkPolicy {names} decides who may connect"),
                "Name a client with --from to have it judged.",
            ));
        }
    }
}
