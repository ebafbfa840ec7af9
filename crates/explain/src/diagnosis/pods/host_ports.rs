//! Clients that dial a host port where it does not answer.

use marline_model::text::join;

use crate::diagnosis::planners::Cluster;

/// If a pod of the node has a host port with this number, a sentence that says where it answers.
pub fn locate_host_port(cluster: &Cluster, node: &str, port: u16) -> Option<String> {
    let mut leases = cluster.snapshot.leases(node).iter();
    let lease = leases.rfind(|lease| lease.host_ports.iter().any(|it| it.port == port))?;
    let owner = match &lease.pod {
        Some(pod) => format!("Pod {pod}"),
        None => format!("Sandbox {}", lease.sandbox_name()),
    };
    let frontends = cluster.host_port_frontends(node, lease, port);
    Some(if frontends.is_empty() {
        format!("{owner} has that host port, but it answers at no address. Check its hostIP.")
    } else {
        format!(
            "{owner} has that host port at {}. Connect there.",
            join(frontends, ", ")
        )
    })
}
