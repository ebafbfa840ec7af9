//! Asks the cluster's DNS for each name that a pod's resolver would try.

use marline_dns::search_domains;
use marline_model::dns::{names_tried, search_list};

use super::snapshot::{DnsAttempt, Snapshot};

/// Only a node can reach the server, so elsewhere the attempts have no answers.
pub async fn look_up(snapshot: &Snapshot, name: &str, namespace: &str) -> Vec<DnsAttempt> {
    let dns = snapshot.dns();
    let (server, host_domains) = match snapshot.here {
        Some(_) => (dns.server, search_domains()),
        None => (None, Vec::new()),
    };
    let mut attempts = Vec::new();
    for name in names_tried(name, &search_list(namespace, &dns.domain, host_domains)) {
        let answer = match server {
            Some(server) => Some(marline_dns::ask(server, &name).await),
            None => None,
        };
        attempts.push(DnsAttempt { name, answer });
    }
    attempts
}
