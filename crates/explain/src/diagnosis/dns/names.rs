//! What becomes of a name that a pod looks up.

use std::net::IpAddr;

use marline_model::dns::{DnsAnswer, Lookup, Record, Zone};
use marline_model::finding::Code;
use marline_model::net::Protocol;
use marline_model::text::join;

use super::server::check_access;
use crate::diagnosis::client::Client;
use crate::diagnosis::explanation::{Explanation, Subject};
use crate::diagnosis::planners::Cluster;
use crate::evidence::{ClusterDns, DnsAttempt, Snapshot};

/// What one name of the search list comes to.
#[derive(PartialEq)]
enum Outcome {
    Resolved,
    /// The server is at fault, so trying further names would show nothing.
    ServerFault,
    NoAddress,
    /// It is not the cluster's, and the server could not be asked.
    Unknown,
}

struct Search<'a> {
    name: &'a str,
    dns: ClusterDns,
    zone: Zone,
}

pub fn explain_name(cluster: &Cluster, name: &str, client: Option<&Client>) -> Explanation {
    let snapshot = cluster.snapshot;
    let mut out = Explanation::new(Subject::DnsName, format!("{name} does not resolve."));
    let dns = snapshot.dns();
    if let Some(server) = dns.server {
        check_access(cluster, &mut out, client, server, Protocol::Udp);
    }
    if let Some(node) = client.and_then(|client| client.node.as_ref())
        && let Some(here) = snapshot.here.as_ref().filter(|here| *here != node)
    {
        out.not_inspected(format!(
            "the answers that pods get on {node}; these are the ones on {here}"
        ));
    }
    let zone = zone(snapshot, &dns.domain);
    let search = Search { name, dns, zone };
    let mut all_known = true;
    for attempt in &snapshot.dns_attempts {
        match search.judge(&mut out, attempt) {
            Outcome::Resolved | Outcome::ServerFault => return out,
            Outcome::NoAddress => {}
            Outcome::Unknown => all_known = false,
        }
    }
    if all_known {
        report_not_found(snapshot, &mut out, name);
    }
    out
}

fn zone(snapshot: &Snapshot, domain: &str) -> Zone {
    let mut zone = Zone::new(domain);
    zone.address = snapshot.dns().server;
    zone.ranges = [snapshot.pod_ranges(), snapshot.service_ranges.clone()].concat();
    for (service, entry) in snapshot.catalog.iter() {
        zone.set(service, Some(entry.clone()));
    }
    zone
}

impl Search<'_> {
    fn judge(&self, out: &mut Explanation, attempt: &DnsAttempt) -> Outcome {
        let (name, tried) = (self.name, &attempt.name);
        let lookup = self.zone.look_up(tried);
        if lookup != Lookup::Elsewhere && self.finds_server_fault(out, attempt, &lookup) {
            return Outcome::ServerFault;
        }
        let results: Vec<_> = match (&lookup, &attempt.answer) {
            (Lookup::Found(records), _) => records.iter().filter_map(describe_record).collect(),
            (Lookup::Missing, _) | (_, Some(DnsAnswer::Missing)) => {
                out.hop(format!("{tried}: no such name"));
                return Outcome::NoAddress;
            }
            (_, Some(DnsAnswer::Found(addresses))) => {
                addresses.iter().map(IpAddr::to_string).collect()
            }
            (_, Some(DnsAnswer::Failure)) => Vec::new(),
            (_, None) => {
                out.hop(format!("{tried}: goes to the upstream resolvers"));
                out.summary = format!("{name} is not a name of the cluster's.");
                out.not_inspected("names outside the cluster; run this on a node");
                return Outcome::Unknown;
            }
        };
        let answer = if !results.is_empty() {
            join(&results, ", ")
        } else if attempt.answer == Some(DnsAnswer::Failure) {
            "a server failure".to_owned()
        } else {
            "the name exists, with no address".to_owned()
        };
        out.hop(format!("{tried}: {answer}"));
        if lookup == Lookup::Elsewhere {
            self.check_search_suffix(out, tried, &answer);
        }
        if results.is_empty() {
            return Outcome::NoAddress;
        }
        out.summary = format!("{name} resolves to {answer}, as {tried}.");
        Outcome::Resolved
    }

    /// Holds the server's answer for a name of the cluster against the API's objects.
    fn finds_server_fault(
        &self,
        out: &mut Explanation,
        attempt: &DnsAttempt,
        lookup: &Lookup,
    ) -> bool {
        let Some((answer, server)) = attempt.answer.as_ref().zip(self.dns.server) else {
            out.not_inspected("the DNS server's own answers; run this on a node");
            return false;
        };
        let (name, tried, domain) = (self.name, &attempt.name, &self.dns.domain);
        if *answer == DnsAnswer::Failure {
            let message = format!("the cluster's DNS at {server} gives no answer for {tried}");
            let fix = "Start marline on this node with DNS on, or see why the Service that has \
                       this address does not answer.";
            out.error(Code::DnsSilent, message, fix);
            return true;
        }
        let Some(wrong) = contradiction(lookup, answer) else {
            return false;
        };
        out.summary = format!("{name} does not resolve as the cluster's Services say.");
        let message = format!(
            "the cluster's DNS at {server} answers {tried} with {wrong}, which is not what the \
             API has"
        );
        let fix = format!(
            "Try again in case it was cached. Then check that the server reaches the API, and \
             that its domain is {domain}."
        );
        out.error(Code::DnsDiffers, message, fix);
        true
    }

    /// A name with a dot was probably meant as it is, but the resolver tries the search list first.
    fn check_search_suffix(&self, out: &mut Explanation, tried: &str, answer: &str) {
        let bare = self.name.trim_end_matches('.');
        let suffix = tried
            .strip_prefix(bare)
            .and_then(|rest| rest.strip_prefix('.'));
        if let Some(suffix) = suffix
            && bare.contains('.')
        {
            let message = format!(
                "{tried} is tried before {bare} itself, and the search domain {suffix} answers \
                 with {answer}. Resolvers take that address, and some give up on an empty answer \
                 or a failure"
            );
            let fix = format!(
                "Write the name with a final dot, as `{bare}.`, or lower ndots in the pod's \
                 dnsConfig."
            );
            out.error(Code::SearchSuffix, message, fix);
        }
    }
}

fn describe_record(record: &Record) -> Option<String> {
    match record {
        Record::Address(address) => Some(address.to_string()),
        Record::Alias(target) => Some(format!("an alias for {target}")),
        _ => None,
    }
}

/// What the server said, if the Services give the name other addresses.
fn contradiction(lookup: &Lookup, answer: &DnsAnswer) -> Option<String> {
    let Lookup::Found(records) = lookup else {
        return None;
    };
    if !records
        .iter()
        .any(|record| matches!(record, Record::Address(_)))
    {
        return None;
    }
    let is_listed = |address: &IpAddr| records.contains(&Record::Address(*address));
    match answer {
        DnsAnswer::Found(addresses) if !addresses.is_empty() => {
            (!addresses.iter().all(is_listed)).then(|| join(addresses, ", "))
        }
        _ => Some("no address".to_owned()),
    }
}

fn report_not_found(snapshot: &Snapshot, out: &mut Explanation, name: &str) {
    for finding in snapshot
        .here
        .iter()
        .flat_map(|here| snapshot.agent_findings(here))
    {
        if matches!(finding.code, Code::DnsLoop | Code::DnsUpstreamSilent) {
            out.add(finding.clone());
        }
    }
    let first_label = name.split('.').next().unwrap_or_default();
    let mut services = snapshot.services.keys();
    let fix = match services.find(|service| service.name() == first_label) {
        Some(service) => format!(
            "Service {service} is {}.{}; a headless one resolves only while a pod is ready.",
            service.name(),
            service.namespace()
        ),
        None => "Check the spelling, and the namespace.".to_owned(),
    };
    let tried = snapshot.dns_attempts.len();
    let message = format!("none of the {tried} names tried has an address");
    out.error(Code::NameNotFound, message, fix);
}
