//! How a pod's resolver turns a name into queries, and what it gets back.

use std::net::IpAddr;

/// How many dots make a name worth trying as it is, before any suffix.
pub const NDOTS: usize = 5;

/// A pod's search list, as the kubelet writes it.
pub fn search_list(namespace: &str, domain: &str, of_host: Vec<String>) -> Vec<String> {
    let mut list = vec![
        format!("{namespace}.svc.{domain}"),
        format!("svc.{domain}"),
        domain.to_owned(),
    ];
    list.extend(
        of_host
            .into_iter()
            .filter(|suffix| !suffix.ends_with(domain)),
    );
    list
}

/// The names that a resolver asks for, in order, until one exists.
pub fn names_tried(name: &str, search: &[String]) -> Vec<String> {
    if let Some(absolute) = name.strip_suffix('.') {
        return vec![absolute.to_owned()];
    }
    let mut names: Vec<_> = search
        .iter()
        .map(|suffix| format!("{name}.{}", suffix.trim_end_matches('.')))
        .collect();
    names.insert(
        if name.matches('.').count() >= NDOTS {
            0
        } else {
            names.len()
        },
        name.to_owned(),
    );
    names
}

/// A DNS server's answer.
#[derive(Clone, Debug, PartialEq)]
pub enum DnsAnswer {
    Found(Vec<IpAddr>),
    Missing,
    Failure,
}
