//! NetworkPolicies. What cannot be understood allows nothing.

use ipnet::IpNet;
use marline_model::net::Protocol;
use marline_model::objects::labels::LabelSelector;
use marline_model::policy::{Peer, PodSet, Policy, Ports, Rule, Scope};
use serde::Deserialize;

use super::kind::named;
use super::parse::parse_all;
use super::{Kind, Metadata};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    metadata: Metadata,
    spec: NetworkPolicySpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NetworkPolicySpec {
    pod_selector: LabelSelector,
    ingress: Vec<NetworkPolicyRule>,
    egress: Vec<NetworkPolicyRule>,
    policy_types: Vec<String>,
}

/// An ingress or an egress rule. They differ only in what they call their peers.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkPolicyRule {
    #[serde(alias = "to")]
    from: Vec<NetworkPolicyPeer>,
    ports: Vec<NetworkPolicyPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkPolicyPeer {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<IPBlock>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IPBlock {
    cidr: String,
    except: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NetworkPolicyPort {
    protocol: Protocol,
    port: Option<IntOrString>,
    end_port: Option<u16>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum IntOrString {
    Number(u16),
    Name(String),
}

impl NetworkPolicyPeer {
    fn slim(self, namespace: &str, faults: &mut Vec<String>) -> Option<Peer> {
        match (self.ip_block, self.namespace_selector, self.pod_selector) {
            (Some(block), ..) => {
                let except: Vec<IpNet> = parse_all("ipBlock.except", &block.except, faults);
                let range = parse_all::<IpNet>("ipBlock.cidr", [&block.cidr], faults)
                    .pop()?
                    .trunc();
                (except.len() == block.except.len()).then(|| Peer::Block {
                    range,
                    except: except.iter().map(IpNet::trunc).collect(),
                })
            }
            (None, None, None) => None,
            (None, namespaces, pods) => Some(Peer::Pods(PodSet {
                scope: namespaces
                    .map_or_else(|| Scope::Namespace(namespace.to_owned()), Scope::Selected),
                pods: pods.unwrap_or_default(),
            })),
        }
    }
}

impl NetworkPolicyPort {
    fn slim(self) -> Ports {
        match self.port {
            None => Ports::Range(self.protocol, 0, u16::MAX),
            Some(IntOrString::Number(first)) => {
                Ports::Range(self.protocol, first, self.end_port.unwrap_or(first))
            }
            Some(IntOrString::Name(name)) => Ports::Named(self.protocol, name),
        }
    }
}

impl Kind for NetworkPolicy {
    named!("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
    type Slim = Policy;

    fn slim(self, faults: &mut Vec<String>) -> Option<Policy> {
        let NetworkPolicySpec {
            pod_selector,
            ingress,
            egress,
            policy_types,
        } = self.spec;
        let mut direction = |name: &str, rules: Vec<NetworkPolicyRule>| {
            let rule = |rule: NetworkPolicyRule| Rule {
                peers: (!rule.from.is_empty()).then(|| {
                    rule.from
                        .into_iter()
                        .filter_map(|peer| peer.slim(&self.metadata.namespace, faults))
                        .collect()
                }),
                ports: (!rule.ports.is_empty()).then(|| {
                    rule.ports
                        .into_iter()
                        .map(NetworkPolicyPort::slim)
                        .collect()
                }),
            };
            policy_types
                .iter()
                .any(|stated| stated == name)
                .then(|| rules.into_iter().map(rule).collect())
        };
        Some(Policy {
            subjects: pod_selector,
            ingress: direction("Ingress", ingress),
            egress: direction("Egress", egress),
        })
    }
}
