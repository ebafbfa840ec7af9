//! The cluster's names, as version 1.1.0 of Kubernetes' DNS specification defines them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::net::nth;
use crate::objects::{Endpoint, Name, Service};
use crate::services::Entry;

pub const DEFAULT_DOMAIN: &str = "cluster.local";
const SPECIFICATION: &str = "1.1.0";

/// The tenth address of the Service range, by convention.
pub fn server_address(service_range: IpNet) -> Option<IpAddr> {
    nth(service_range, 10)
}

/// Names have no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Record {
    Address(IpAddr),
    Service {
        port: u16,
        target: String,
        addresses: Vec<IpAddr>,
    },
    Pointer(String),
    Alias(String),
    Text(&'static str),
    /// The zone's SOA and NS.
    Apex,
}

#[derive(Debug, PartialEq)]
pub enum Lookup {
    /// Every record of the name, of whatever type. There may be none.
    Found(Vec<Record>),
    Missing,
    /// The name is not the cluster's.
    Elsewhere,
}

#[derive(Default)]
pub struct Zone {
    pub domain: String,
    /// The pod and Service ranges, whose reverse names no upstream knows.
    pub ranges: Vec<IpNet>,
    services: HashMap<Name, Arc<Entry>>,
    services_in: HashMap<String, usize>,
    by_address: HashMap<IpAddr, Vec<Name>>,
}

fn label_of(endpoint: &Endpoint) -> String {
    match (endpoint.hostname(), endpoint.address) {
        (Some(hostname), _) => hostname.to_owned(),
        (None, IpAddr::V4(address)) => address.to_string().replace('.', "-"),
        (None, IpAddr::V6(address)) => crate::text::join(
            address.segments().map(|segment| format!("{segment:x}")),
            "-",
        ),
    }
}

fn address_in(label: &str) -> Option<IpAddr> {
    label
        .replace('-', ".")
        .parse()
        .or_else(|_| label.replace('-', ":").parse())
        .ok()
}

fn ready(entry: &Entry) -> impl Iterator<Item = &Endpoint> {
    entry.endpoints().filter(|endpoint| endpoint.ready)
}

/// What the Service's own name resolves to.
fn addresses(entry: &Entry) -> Vec<IpAddr> {
    match &entry.service {
        Some(service) if service.headless => {
            ready(entry).map(|endpoint| endpoint.address).collect()
        }
        Some(service) => service.cluster_ips.to_vec(),
        None => Vec::new(),
    }
}

fn found(mut records: Vec<Record>) -> Lookup {
    records.sort();
    records.dedup();
    if records.is_empty() {
        Lookup::Missing
    } else {
        Lookup::Found(records)
    }
}

fn reversed_address(name: &str) -> Option<IpAddr> {
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        return octets
            .rsplit('.')
            .collect::<Vec<_>>()
            .join(".")
            .parse()
            .ok();
    }
    let nibbles = name
        .strip_suffix(".ip6.arpa")
        .filter(|nibbles| nibbles.len() == 63)?;
    let bits = nibbles.rsplit('.').try_fold(0, |bits: u128, nibble| {
        Some(
            bits << 4
                | u128::from(
                    u8::from_str_radix(nibble, 16)
                        .ok()
                        .filter(|_| nibble.len() == 1)?,
                ),
        )
    })?;
    Some(std::net::Ipv6Addr::from_bits(bits).into())
}

impl Zone {
    pub fn new(domain: &str) -> Self {
        Zone {
            domain: domain.trim_matches('.').to_ascii_lowercase(),
            ..Zone::default()
        }
    }

    pub fn set(&mut self, name: &Name, entry: Option<Arc<Entry>>) {
        if let Some(old) = self.services.remove(name) {
            for address in addresses(&old) {
                if self.by_address.get_mut(&address).is_some_and(|names| {
                    names.extract_if(.., |other| other == name).count() > 0 && names.is_empty()
                }) {
                    self.by_address.remove(&address);
                }
            }
            self.services_in
                .entry(name.namespace().to_owned())
                .and_modify(|count| *count -= 1);
            if self.services_in.get(name.namespace()) == Some(&0) {
                self.services_in.remove(name.namespace());
            }
        }
        if let Some(entry) = entry.filter(|entry| entry.service.is_some()) {
            addresses(&entry).into_iter().for_each(|address| {
                self.by_address
                    .entry(address)
                    .or_insert_with(|| Vec::with_capacity(1))
                    .push(name.clone())
            });
            *self
                .services_in
                .entry(name.namespace().to_owned())
                .or_default() += 1;
            self.services.insert(name.clone(), entry);
        }
    }

    fn full_name(&self, service: &Name) -> String {
        format!(
            "{}.{}.svc.{}",
            service.name(),
            service.namespace(),
            self.domain
        )
    }

    /// `name` is in lower case and has no final dot.
    pub fn look_up(&self, name: &str) -> Lookup {
        if let Some(address) = reversed_address(name) {
            return self.pointer(address);
        }
        let labels: Vec<_> = match name.strip_suffix(&self.domain) {
            Some("") => return Lookup::Found(vec![Record::Apex]),
            Some(inner) if inner.ends_with('.') => inner.split_terminator('.').collect(),
            _ => return Lookup::Elsewhere,
        };
        match labels[..] {
            ["dns-version"] => Lookup::Found(vec![Record::Text(SPECIFICATION)]),
            // A name with names below it exists, or resolvers would give up on all of them.
            ["svc" | "pod"] | [_, "pod"] => Lookup::Found(Vec::new()),
            [namespace, "svc"] if self.services_in.contains_key(namespace) => {
                Lookup::Found(Vec::new())
            }
            [label, _, "pod"] => found(
                address_in(label)
                    .filter(|address| self.is_in_ranges(*address))
                    .map(Record::Address)
                    .into_iter()
                    .collect(),
            ),
            [ref below @ .., service, namespace, "svc"] => {
                let name = Name::new(namespace, service);
                let entry = self
                    .services
                    .get(&name)
                    .and_then(|entry| Some((entry, entry.service.as_ref()?)));
                entry.map_or(Lookup::Missing, |(entry, service)| {
                    self.of_service(&name, entry, service, below)
                })
            }
            _ => Lookup::Missing,
        }
    }

    fn is_in_ranges(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    fn of_service(&self, name: &Name, entry: &Entry, service: &Service, below: &[&str]) -> Lookup {
        let is_protocol = |label: &str, protocol: crate::net::Protocol| {
            label.strip_prefix('_').is_some_and(|label| {
                label
                    .parse()
                    .is_ok_and(|named: crate::net::Protocol| named == protocol)
            })
        };
        match (below, &service.external_name) {
            ([], Some(target)) => {
                Lookup::Found(vec![Record::Alias(target.trim_end_matches('.').to_owned())])
            }
            (_, Some(_)) => Lookup::Missing,
            ([], None) => found(addresses(entry).into_iter().map(Record::Address).collect()),
            ([label], None)
                if service
                    .ports
                    .iter()
                    .any(|port| is_protocol(label, port.protocol)) =>
            {
                Lookup::Found(Vec::new())
            }
            ([label], None) => {
                let address = address_in(label);
                let named = ready(entry).filter(|endpoint| {
                    endpoint.hostname() == Some(label) || Some(endpoint.address) == address
                });
                found(
                    named
                        .map(|endpoint| Record::Address(endpoint.address))
                        .collect(),
                )
            }
            ([port, protocol], None) => {
                let is_meant = |own: &str, own_protocol| {
                    !own.is_empty()
                        && port.strip_prefix('_') == Some(own)
                        && is_protocol(protocol, own_protocol)
                };
                let mut targets = std::collections::BTreeMap::<_, Vec<IpAddr>>::new();
                if service.headless {
                    for (slice, port) in entry.slices().filter_map(|slice| {
                        Some((
                            slice,
                            slice
                                .ports
                                .iter()
                                .find(|port| is_meant(&port.name, port.protocol))?,
                        ))
                    }) {
                        for endpoint in slice.endpoints.iter().filter(|endpoint| endpoint.ready) {
                            targets
                                .entry((
                                    port.port,
                                    format!("{}.{}", label_of(endpoint), self.full_name(name)),
                                ))
                                .or_default()
                                .push(endpoint.address);
                        }
                    }
                } else {
                    let ports = service.ports.iter().filter(|port| {
                        is_meant(&port.name, port.protocol) && !service.cluster_ips.is_empty()
                    });
                    targets.extend(ports.map(|port| {
                        (
                            (port.port, self.full_name(name)),
                            service.cluster_ips.to_vec(),
                        )
                    }));
                }
                found(
                    targets
                        .into_iter()
                        .map(|((port, target), addresses)| Record::Service {
                            port,
                            target,
                            addresses,
                        })
                        .collect(),
                )
            }
            _ => Lookup::Missing,
        }
    }

    /// One name, always the same: a hostname if the pod has one, else the first in order.
    fn pointer(&self, address: IpAddr) -> Lookup {
        let names = self
            .by_address
            .get(&address)
            .into_iter()
            .flatten()
            .filter_map(|name| {
                let entry = self.services.get(name)?;
                Some(
                    match ready(entry)
                        .find(|endpoint| endpoint.address == address)
                        .filter(|_| {
                            entry
                                .service
                                .as_ref()
                                .is_some_and(|service| service.headless)
                        }) {
                        Some(endpoint) => (
                            1 + u8::from(endpoint.hostname().is_none()),
                            format!("{}.{}", label_of(endpoint), self.full_name(name)),
                        ),
                        None => (0, self.full_name(name)),
                    },
                )
            });
        match names.min() {
            Some((_, name)) => Lookup::Found(vec![Record::Pointer(name)]),
            None if self.is_in_ranges(address) => Lookup::Missing,
            None => Lookup::Elsewhere,
        }
    }
}
