//! NetworkPolicy: which policies isolate a pod, and what they let through.

mod dns_access;
mod enforced;
mod intervals;
mod ip_sets;
mod label_index;
mod planner;
mod rules;
mod spec;

pub use dns_access::{DNS_NAMESPACE, DNS_PORT, dns_pod_labels};
pub use enforced::{Flow, PodPolicy, Snapshot, Subjects, Verdict};
pub use intervals::Intervals;
pub use ip_sets::{IpSet, Member, MemberChange};
pub use planner::{Planner, PolicyChange, RemotePodDemand, Update};
pub use rules::{PeerMatch, PolicyRule, PolicyRules, PortMatch};
pub use spec::{Direction, Peer, PodSet, Policy, Ports, Rule, Scope};
