//! Rebuilds leases from the kernel, for a lease file that is missing or out of date.
//!
//! A pod's routes give its addresses, the DNAT map its host ports, and its link's alias the rest.
//! A link without an alias is matched to the Pod that shows its address.

use std::net::IpAddr;

use super::leases::{Attachment, HostPort, Lease, Leases};
use super::store::Holder;
use crate::objects::{Name, Pod};

/// An alias starts with one of these, which name the maker and the version of the format.
const BY_RUNTIME: &str = "cni1";
const BY_RUN: &str = "run1";
/// The kernel's `IFALIASZ`, less the final NUL.
const MAX_ALIAS_BYTES: usize = 255;
/// The interface of a pod of `marline run`.
const RUN_INTERFACE: &str = "eth0";

/// What the kernel knows of the pod behind a link.
#[derive(Clone, Debug, Default)]
pub struct RoutedLink {
    pub name: String,
    pub alias: Option<String>,
    /// IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// One for each address at which a port answers.
    pub host_ports: Vec<HostPort>,
}

impl Lease {
    /// Says whose the link is, in words with commas between. `None` if they do not fit.
    pub fn alias(&self) -> Option<String> {
        let pod = self.pod.as_ref().map(Name::to_string);
        let words = [
            if self.standalone { BY_RUN } else { BY_RUNTIME },
            &self.attachment.container,
            &self.attachment.interface,
            &self.network,
            pod.as_deref().unwrap_or_default(),
            self.pod_uid.as_deref().unwrap_or_default(),
        ];
        Some(words.join(",")).filter(|alias| alias.len() <= MAX_ALIAS_BYTES)
    }

    fn from_alias(alias: &str) -> Option<Lease> {
        let words: Vec<_> = alias.split(',').collect();
        let [
            maker @ (BY_RUNTIME | BY_RUN),
            container,
            interface,
            network,
            pod,
            uid,
        ] = words[..]
        else {
            return None;
        };
        Some(Lease {
            attachment: Attachment {
                container: container.to_owned(),
                interface: interface.to_owned(),
            },
            network: network.to_owned(),
            pod: (!pod.is_empty()).then(|| Name::global(pod)),
            pod_uid: (!uid.is_empty()).then(|| uid.to_owned()),
            standalone: maker == BY_RUN,
            ..Lease::default()
        })
    }

    fn from_kernel(link: RoutedLink) -> Lease {
        let named = link.alias.as_deref().and_then(Lease::from_alias);
        let owner = named.filter(|lease| lease.link() == link.name);
        Lease {
            addresses: link.addresses,
            host_ports: link.host_ports,
            ..owner.unwrap_or(Lease {
                anonymous_link: Some(link.name),
                ..Lease::default()
            })
        }
    }

    /// This anonymous lease as that of the one Pod among `pods` that shows its address, if any.
    pub(super) fn identified<'a>(
        &self,
        pods: impl Iterator<Item = (&'a Name, &'a Pod)>,
    ) -> Option<Lease> {
        let shows = |pod: &Pod| pod.addresses.iter().any(|it| self.addresses.contains(it));
        let claimants = pods.filter(|(_, pod)| !pod.host_network && shows(pod));
        let Holder::RemotePod(name, pod) = Holder::among(None, claimants.collect()) else {
            return None;
        };
        let mut lease = Lease {
            pod: Some(name.clone()),
            pod_uid: Some(pod.mirror_of.as_deref().unwrap_or(&pod.uid).to_owned()),
            labels: pod.labels.clone(),
            ..self.clone()
        };
        if let Some(sandbox) = &pod.sandbox {
            lease.attachment = Attachment {
                container: sandbox.clone(),
                interface: RUN_INTERFACE.to_owned(),
            };
            (lease.standalone, lease.anonymous_link) = (true, None);
        }
        (lease.link() == self.link()).then_some(lease)
    }
}

impl Leases {
    /// Gives a lease to each of `links` whose addresses have none, and returns those links' names.
    pub fn recover(&mut self, links: Vec<RoutedLink>) -> Vec<String> {
        let mut recovered = Vec::new();
        for link in links {
            let shares_address = |lease: &Lease| {
                let mut addresses = lease.addresses.iter();
                addresses.any(|it| link.addresses.contains(it))
            };
            if link.addresses.is_empty() || self.get(&link.name).is_some_and(shares_address) {
                continue;
            }
            // An old file may give the address to a pod that has gone since.
            let outdated = self.iter().filter(|(_, lease)| shares_address(lease));
            for name in outdated.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                self.release(&name);
            }
            recovered.push(link.name.clone());
            self.insert(Lease::from_kernel(link));
        }
        recovered
    }
}
