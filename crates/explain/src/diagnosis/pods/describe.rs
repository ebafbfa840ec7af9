//! Whose a pod address is, and who gave it out.

use std::net::IpAddr;

use marline_model::objects::{Name, Pod};
use marline_model::pods::Holder;
use marline_model::pods::leases::Lease;
use marline_model::text::join;

use super::ipam::note_range;
use crate::diagnosis::explanation::{Explanation, Subject};
use crate::evidence::{IpamProvider, Snapshot};

/// `None` if no Pod shows the address and no lease has it.
pub fn describe(snapshot: &Snapshot, address: IpAddr) -> Option<Explanation> {
    if let Some((name, pod)) = snapshot.pod_with(address) {
        return Some(describe_pod(snapshot, address, name, pod));
    }
    match snapshot.holder(address) {
        Holder::Sandbox(lease) => Some(describe_sandbox(snapshot, address, lease)),
        Holder::Contested(pods) => Some(describe_contested(snapshot, address, &pods)),
        Holder::RemotePod(..) | Holder::Nobody => None,
    }
}

fn describe_pod(snapshot: &Snapshot, address: IpAddr, name: &Name, pod: &Pod) -> Explanation {
    let summary = format!("{address} is the address of pod {name}.");
    let mut out = Explanation::new(Subject::Pod, summary).owned_by(name);
    let provider = note_range(snapshot, &mut out, address).unwrap_or(IpamProvider::OtherPlugin);
    let lifetime = match &pod.ipam_request {
        Some(request) if request.addresses.contains(&address) => "an annotation fixes it",
        _ => "it changes when the pod is replaced",
    };
    let detail = format!(" on node {} when the pod started; {lifetime}", pod.node);
    out.assigned(provider, &detail);
    for service in snapshot.services.keys() {
        if snapshot
            .endpoints_of(service)
            .any(|endpoint| endpoint.address == address)
        {
            out.fact("behind", format!("Service {service}"));
        }
    }
    out
}

fn describe_sandbox(snapshot: &Snapshot, address: IpAddr, lease: &Lease) -> Explanation {
    let though = match snapshot.pods_showing(address).next() {
        Some((stale, _)) => format!("pod {stale} still shows it"),
        None => "no Pod shows it".to_owned(),
    };
    let sandbox = lease.sandbox_name();
    let summary = format!("{address} is leased to sandbox {sandbox}, though {though}.");
    let mut out = Explanation::new(Subject::Pod, summary);
    out.owner = lease.pod.as_ref().map(Name::to_string);
    let provider = note_range(snapshot, &mut out, address).unwrap_or(IpamProvider::Marline);
    let node = snapshot.node_of(address).unwrap_or_default();
    out.assigned(provider, &format!(" on node {node}"));
    out
}

fn describe_contested(snapshot: &Snapshot, address: IpAddr, pods: &[&Name]) -> Explanation {
    let summary = format!(
        "{address} is shown by pods {}. Only its node's agent knows which of them has it.",
        join(pods, " and ")
    );
    let mut out = Explanation::new(Subject::Pod, summary);
    note_range(snapshot, &mut out, address);
    out
}
