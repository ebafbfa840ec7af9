//! The cluster's names, as version 1.1.0 of Kubernetes' DNS specification defines them.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::net::{Protocol, nth};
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
    /// A or AAAA.
    Address(IpAddr),
    /// SRV, with the target's addresses for the additional section.
    Service {
        port: u16,
        target: String,
        addresses: Vec<IpAddr>,
    },
    /// PTR.
    Pointer(String),
    /// CNAME.
    Alias(String),
    /// TXT.
    Text(&'static str),
    /// The zone's SOA and NS.
    Apex,
}

#[derive(Debug, PartialEq)]
pub enum Lookup {
    /// Every record of the name, of whatever type. With none, the answer is NODATA.
    Found(Vec<Record>),
    /// NXDOMAIN.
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
    /// How many Services each namespace has.
    services_in: HashMap<String, usize>,
    by_address: HashMap<IpAddr, Vec<Name>>,
}

/// An endpoint's label below its headless Service: its hostname, or its address with hyphens.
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

/// Reads an address that is written with hyphens.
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

/// Here a name without records does not exist.
fn found(mut records: Vec<Record>) -> Lookup {
    records.sort();
    records.dedup();
    if records.is_empty() {
        Lookup::Missing
    } else {
        Lookup::Found(records)
    }
}

/// Whether `label` names the protocol, as `_tcp` does.
fn is_protocol(label: &str, protocol: Protocol) -> bool {
    let named = label.strip_prefix('_').and_then(|name| name.parse().ok());
    named == Some(protocol)
}

/// The address that a name under in-addr.arpa or ip6.arpa stands for.
fn reversed_address(name: &str) -> Option<IpAddr> {
    /// 32 nibbles and the dots between them.
    const NIBBLES_LENGTH: usize = 63;
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        let octets: Vec<_> = octets.rsplit('.').collect();
        return octets.join(".").parse().ok();
    }
    let nibbles = name.strip_suffix(".ip6.arpa")?;
    if nibbles.len() != NIBBLES_LENGTH {
        return None;
    }
    let mut bits = 0;
    for nibble in nibbles.rsplit('.') {
        if nibble.len() != 1 {
            return None;
        }
        bits = bits << 4 | u128::from_str_radix(nibble, 16).ok()?;
    }
    Some(Ipv6Addr::from_bits(bits).into())
}

/// Of an address's names, PTR gives the one that comes first here, and then in the alphabet.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    ClusterIp,
    Hostname,
    HyphenatedAddress,
}

impl Zone {
    pub fn new(domain: &str) -> Self {
        Zone {
            domain: domain.trim_matches('.').to_ascii_lowercase(),
            ..Zone::default()
        }
    }

    pub fn set(&mut self, name: &Name, entry: Option<Arc<Entry>>) {
        self.remove(name);
        let Some(entry) = entry.filter(|entry| entry.service.is_some()) else {
            return;
        };
        for address in addresses(&entry) {
            // Nearly every address has one name, and a Vec would make room for four.
            let names = self
                .by_address
                .entry(address)
                .or_insert_with(|| Vec::with_capacity(1));
            names.push(name.clone());
        }
        *self
            .services_in
            .entry(name.namespace().to_owned())
            .or_default() += 1;
        self.services.insert(name.clone(), entry);
    }

    fn remove(&mut self, name: &Name) {
        let Some(entry) = self.services.remove(name) else {
            return;
        };
        for address in addresses(&entry) {
            if let Some(names) = self.by_address.get_mut(&address) {
                names.retain(|other| other != name);
                if names.is_empty() {
                    self.by_address.remove(&address);
                }
            }
        }
        if let Some(count) = self.services_in.get_mut(name.namespace()) {
            *count -= 1;
            if *count == 0 {
                self.services_in.remove(name.namespace());
            }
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

    fn endpoint_name(&self, service: &Name, endpoint: &Endpoint) -> String {
        format!("{}.{}", label_of(endpoint), self.full_name(service))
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
            [label, _, "pod"] => match address_in(label) {
                Some(address) if self.is_in_ranges(address) => {
                    Lookup::Found(vec![Record::Address(address)])
                }
                _ => Lookup::Missing,
            },
            [ref below @ .., service, namespace, "svc"] => {
                self.of_service(&Name::new(namespace, service), below)
            }
            _ => Lookup::Missing,
        }
    }

    fn is_in_ranges(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    /// `below` has the labels to the left of the Service's own name.
    fn of_service(&self, name: &Name, below: &[&str]) -> Lookup {
        let Some(entry) = self.services.get(name) else {
            return Lookup::Missing;
        };
        let Some(service) = &entry.service else {
            return Lookup::Missing;
        };
        if let Some(target) = &service.external_name {
            return match below {
                [] => Lookup::Found(vec![Record::Alias(target.trim_end_matches('.').to_owned())]),
                _ => Lookup::Missing,
            };
        }
        let has_protocol = |label| {
            service
                .ports
                .iter()
                .any(|port| is_protocol(label, port.protocol))
        };
        match *below {
            [] => found(addresses(entry).into_iter().map(Record::Address).collect()),
            // SRV names lie below this one.
            [label] if has_protocol(label) => Lookup::Found(Vec::new()),
            [label] => {
                let address = address_in(label);
                let records = ready(entry)
                    .filter(|endpoint| {
                        endpoint.hostname() == Some(label) || Some(endpoint.address) == address
                    })
                    .map(|endpoint| Record::Address(endpoint.address));
                found(records.collect())
            }
            [port, protocol] => {
                let wanted = SrvLabels { port, protocol };
                found(if service.headless {
                    self.endpoint_srv_records(name, entry, &wanted)
                } else {
                    self.cluster_ip_srv_records(name, service, &wanted)
                })
            }
            _ => Lookup::Missing,
        }
    }

    fn cluster_ip_srv_records(
        &self,
        name: &Name,
        service: &Service,
        wanted: &SrvLabels,
    ) -> Vec<Record> {
        if service.cluster_ips.is_empty() {
            return Vec::new();
        }
        service
            .ports
            .iter()
            .filter(|port| wanted.matches(&port.name, port.protocol))
            .map(|port| Record::Service {
                port: port.port,
                target: self.full_name(name),
                addresses: service.cluster_ips.to_vec(),
            })
            .collect()
    }

    /// Endpoints with one hostname, such as a pod's two families, share a record.
    fn endpoint_srv_records(&self, name: &Name, entry: &Entry, wanted: &SrvLabels) -> Vec<Record> {
        let mut targets = BTreeMap::<_, Vec<IpAddr>>::new();
        for slice in entry.slices() {
            let mut ports = slice.ports.iter();
            let Some(port) = ports.find(|port| wanted.matches(&port.name, port.protocol)) else {
                continue;
            };
            for endpoint in slice.endpoints.iter().filter(|endpoint| endpoint.ready) {
                let key = (port.port, self.endpoint_name(name, endpoint));
                targets.entry(key).or_default().push(endpoint.address);
            }
        }
        targets
            .into_iter()
            .map(|((port, target), addresses)| Record::Service {
                port,
                target,
                addresses,
            })
            .collect()
    }

    /// An address may have several names. PTR gives one, and always the same.
    fn pointer(&self, address: IpAddr) -> Lookup {
        let services = self.by_address.get(&address).into_iter().flatten();
        let names = services.filter_map(|service| self.name_of_address(service, address));
        match names.min() {
            Some((_, name)) => Lookup::Found(vec![Record::Pointer(name)]),
            None if self.is_in_ranges(address) => Lookup::Missing,
            None => Lookup::Elsewhere,
        }
    }

    fn name_of_address(&self, service: &Name, address: IpAddr) -> Option<(Preference, String)> {
        let entry = self.services.get(service)?;
        if !entry.service.as_ref()?.headless {
            return Some((Preference::ClusterIp, self.full_name(service)));
        }
        let endpoint = ready(entry).find(|endpoint| endpoint.address == address)?;
        let preference = match endpoint.hostname() {
            Some(_) => Preference::Hostname,
            None => Preference::HyphenatedAddress,
        };
        Some((preference, self.endpoint_name(service, endpoint)))
    }
}

/// The first two labels of an SRV name, such as `_http` and `_tcp`.
struct SrvLabels<'a> {
    port: &'a str,
    protocol: &'a str,
}

impl SrvLabels<'_> {
    /// A port without a name has no SRV record.
    fn matches(&self, port_name: &str, protocol: Protocol) -> bool {
        !port_name.is_empty()
            && self.port.strip_prefix('_') == Some(port_name)
            && is_protocol(self.protocol, protocol)
    }
}
