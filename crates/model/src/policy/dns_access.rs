//! Whether an isolated pod may ask the built-in DNS.
//!
//! That server is no pod. It passes for one of the usual DNS Deployment, so that the egress rule
//! which people write for CoreDNS admits it.

use std::net::IpAddr;
use std::sync::Arc;

use super::intervals::Intervals;
use super::ip_sets::{IpSet, Member};
use super::rules::{IsMember, PeerMatch, PolicyRule, PortMatch};
use crate::net::{Frontend, Protocol};
use crate::objects::NamedPort;
use crate::objects::labels::Labels;
use crate::pods::{Identity, Pods};

pub const DNS_NAMESPACE: &str = "kube-system";
pub const DNS_PORT: u16 = 53;

pub fn dns_pod_labels() -> Labels {
    Labels::from([("k8s-app".to_owned(), "kube-dns".to_owned())])
}

/// Rules that admit the server at `address` where a policy's `egress` would admit such a pod. No IP
/// set has the server as a member.
pub(super) fn rules(egress: &[PolicyRule], address: IpAddr, pods: &Pods) -> Vec<PolicyRule> {
    let named = |name: &str, protocol| NamedPort {
        name: name.into(),
        protocol,
        port: DNS_PORT,
    };
    let unlabelled = Labels::new();
    let server = Identity {
        namespace: DNS_NAMESPACE,
        namespace_labels: Some(
            pods.namespace(DNS_NAMESPACE)
                .map_or(&unlabelled, |it| &it.labels),
        ),
        labels: &dns_pod_labels(),
        named_ports: &[named("dns", Protocol::Udp), named("dns-tcp", Protocol::Tcp)],
    };
    let is_member =
        |set: &IpSet, member: Member| set.members_at(address, &server).contains(&member);
    let rule_for = |protocol| {
        let frontend = Frontend {
            address,
            protocol,
            port: DNS_PORT,
        };
        let admitting = |is_member: IsMember| {
            let mut rules = egress.iter();
            rules.find(|rule| rule.admits(address, Some(frontend), is_member))
        };
        if admitting(&|_, _| false).is_some() {
            return None;
        }
        let addresses = Intervals::from_iter([(address, address)]);
        let ports = Intervals::from_iter([(DNS_PORT, DNS_PORT)]);
        Some(PolicyRule {
            index: admitting(&is_member)?.index,
            peers: vec![PeerMatch::Addresses(Arc::new(addresses))],
            ports: vec![PortMatch::Numbers(protocol, ports)],
        })
    };
    let protocols = [Protocol::Udp, Protocol::Tcp].into_iter();
    protocols.filter_map(rule_for).collect()
}
