//! NetworkPolicy: which policies isolate a pod, and what they let through.

mod dns_access;
mod ip_sets;
mod planner;
mod pod_policy;
mod spec;

pub use dns_access::{DNS_NAMESPACE, DNS_PORT, dns_pod_labels};
pub use ip_sets::{IpSet, Member, MemberChange};
pub use planner::{Flow, Planner, RemotePodDemand, Update, Verdict};
pub use pod_policy::{Match, PodPolicy, PolicyRule};
pub use spec::{Direction, Peer, PodSet, Policy, Ports, Rule, Scope};
