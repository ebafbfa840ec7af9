//! What becomes of a name that a pod looks up.

use std::net::IpAddr;

use super::{Client, Explanation, Snapshot};
use crate::evidence::{ClusterDns, DnsAttempt};
use marline_model::dns::{DnsAnswer, Lookup, Record, Zone};
use marline_model::finding::{Code, Finding};
use marline_model::text::join;

/// What the server said, if the Services give the name other addresses.
fn contradiction(lookup: &Lookup, heard: &DnsAnswer) -> Option<String> {
    let Lookup::Found(records) = lookup else {
        return None;
    };
    let is_listed = |address: &IpAddr| records.contains(&Record::Address(*address));
    match heard {
        _ if !records
            .iter()
            .any(|record| matches!(record, Record::Address(_))) =>
        {
            None
        }
        DnsAnswer::Found(addresses) if !addresses.is_empty() => {
            (!addresses.iter().all(is_listed)).then(|| join(addresses, ", "))
        }
        _ => Some("no address".to_owned()),
    }
}

impl Snapshot {
    pub fn explain_name(&self, name: &str, client: Option<&Client>) -> Explanation {
        let tried = &self.dns_attempts;
        let (ClusterDns { server, domain }, mut out) = (
            self.dns(),
            Explanation::new("name", format!("{name} does not resolve.")),
        );
        if let Some((client, server)) =
            server.and_then(|server| Some((client?.address_like(server)?, server)))
        {
            self.check_dns_access(&mut out, client, server);
        }
        if let Some((node, here)) = (client
            .and_then(|client| client.node.as_ref())
            .zip(self.here.as_ref()))
        .filter(|(node, here)| node != here)
        {
            out.not_inspected(format!(
                "the answers that pods get on {node}; these are the ones on {here}"
            ));
        }
        let mut zone = Zone::new(&domain);
        zone.ranges = [self.pod_ranges(), self.service_ranges.clone()].concat();
        self.catalog
            .iter()
            .for_each(|(service, entry)| zone.set(service, Some(entry.clone())));
        let (bare, mut unasked) = (name.trim_end_matches('.'), false);
        for DnsAttempt {
            name: candidate,
            answer: heard,
        } in tried
        {
            let lookup = zone.look_up(candidate);
            if lookup != Lookup::Elsewhere {
                match (heard, server) {
                    (Some(DnsAnswer::Failure), Some(server)) => {
                        let message = format!(
                            "the cluster's DNS at {server} gives no answer for {candidate}"
                        );
                        out.find(Finding::error(
                            Code::DnsSilent,
                            message,
                            "Start marline on this node with DNS on, or see why the Service that \
                             has this address does not answer.",
                        ));
                        return out;
                    }
                    (None, _) => {
                        out.not_inspected("the DNS server's own answers; run this on a node")
                    }
                    (Some(heard), Some(server))
                        if let Some(said) = contradiction(&lookup, heard) =>
                    {
                        out.summary =
                            format!("{name} does not resolve as the cluster's Services say.");
                        let message = format!(
                            "the cluster's DNS at {server} answers {candidate} with {said}, which \
                             is not what the API has"
                        );
                        out.find(Finding::error(
                            Code::DnsDiffers,
                            message,
                            format!(
                                "Try again in case it was cached. Then check that the server \
                                 reaches the API, and that its domain is {domain}."
                            ),
                        ));
                        return out;
                    }
                    _ => {}
                }
            }
            let outcome = match (&lookup, heard) {
                (Lookup::Found(records), _) => records
                    .iter()
                    .filter_map(|record| match record {
                        Record::Address(address) => Some(address.to_string()),
                        Record::Alias(target) => Some(format!("an alias for {target}")),
                        _ => None,
                    })
                    .collect(),
                (Lookup::Missing, _) | (_, Some(DnsAnswer::Missing)) => {
                    out.hop(format!("{candidate}: no such name"));
                    continue;
                }
                (_, Some(DnsAnswer::Found(addresses))) => {
                    addresses.iter().map(IpAddr::to_string).collect()
                }
                (_, Some(DnsAnswer::Failure)) => Vec::new(),
                (_, None) => {
                    out.hop(format!("{candidate}: goes to the upstream resolvers"));
                    out.summary = format!("{name} is not a name of the cluster's.");
                    out.not_inspected("names outside the cluster; run this on a node");
                    unasked = true;
                    continue;
                }
            };
            let said = if !outcome.is_empty() {
                join(&outcome, ", ")
            } else if *heard == Some(DnsAnswer::Failure) {
                "a server failure".to_owned()
            } else {
                "the name exists, with no address".to_owned()
            };
            out.hop(format!("{candidate}: {said}"));
            if let Some(suffix) = candidate
                .strip_prefix(bare)
                .and_then(|rest| rest.strip_prefix('.'))
                .filter(|_| lookup == Lookup::Elsewhere && bare.contains('.'))
            {
                let message = format!(
                    "{candidate} is tried before {bare} itself, and the search domain {suffix} \
                     answers with {said}. Resolvers take that address, and some give up on an \
                     empty answer or a failure"
                );
                out.find(Finding::error(
                    Code::SearchSuffix,
                    message,
                    format!(
                        "Write the name with a final dot, as `{bare}.`, or lower ndots in the \
                         pod's dnsConfig."
                    ),
                ));
            }
            if !outcome.is_empty() {
                out.summary = format!("{name} resolves to {said}, as {candidate}.");
                return out;
            }
        }
        if !unasked {
            let first = bare.split('.').next().unwrap_or_default();
            let meant = self.services.keys().find(|service| service.name() == first);
            let fix = meant.map_or(
                "Check the spelling, and the namespace.".to_owned(),
                |service| {
                    format!(
                        "Service {service} is {}.{}; a headless one resolves only while a pod is \
                         ready.",
                        service.name(),
                        service.namespace()
                    )
                },
            );
            self.here
                .iter()
                .filter_map(|node| self.report(node))
                .flat_map(|report| &report.findings)
                .filter(|finding| matches!(finding.code, Code::DnsLoop | Code::DnsUpstreamSilent))
                .for_each(|finding| out.find(finding.clone()));
            out.find(Finding::error(
                Code::NameNotFound,
                format!("none of the {} names tried has an address", tried.len()),
                fix,
            ));
        }
        out
    }
}
