//! Whether an isolated pod may ask the built-in DNS.
//!
//! That server is no pod. It passes for one of the usual DNS Deployment, so that the egress rule
//! which people write for CoreDNS admits it.

use std::net::IpAddr;

use super::ip_sets::{IpSet, Member};
use super::pod_policy::PodPolicy;
use super::spec::Direction;
use crate::net::{Frontend, Protocol};
use crate::objects::NamedPort;
use crate::objects::labels::Labels;
use crate::pods::{Identity, Pods};

pub const DNS_NAMESPACE: &str = "kube-system";
pub const DNS_PORT: u16 = 53;

pub fn dns_pod_labels() -> Labels {
    Labels::from([("k8s-app".to_owned(), "kube-dns".to_owned())])
}

/// The ports of the server at `address` that the pod's egress rules admit.
pub(super) fn admitted_ports(policy: &PodPolicy, address: IpAddr, pods: &Pods) -> Vec<Frontend> {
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
    let is_admitted = |protocol: &Protocol| {
        let mut matches = policy.matches(Direction::Egress);
        matches.any(|it| it.admits(address, *protocol, DNS_PORT, is_member))
    };
    let protocols = [Protocol::Udp, Protocol::Tcp]
        .into_iter()
        .filter(is_admitted);
    let frontend = |protocol| Frontend {
        address,
        protocol,
        port: DNS_PORT,
    };
    protocols.map(frontend).collect()
}
