//! From the things that people name to the connections that they mean.

use std::net::{IpAddr, SocketAddr};

use super::{Explanation, QuestionError, Snapshot};
use marline_model::finding::{Code, Finding};
use marline_model::net::Protocol;
use marline_model::objects::{Name, Pod, Service, ServicePort};
use marline_model::services::{Entry, Source};

const SHOWN_MEMBERS: usize = 20;

#[derive(Clone, Debug)]
pub struct Client {
    pub source: Source,
    /// Where its packets first meet the cluster's rules. For a client outside, that depends on the
    /// target.
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub label: String,
    pub pod: Option<Name>,
}

impl Client {
    pub fn of(snapshot: &Snapshot, origin: &crate::Origin) -> Result<Client, QuestionError> {
        match origin {
            crate::Origin::Address(address) => Ok(snapshot.client_at(*address)),
            crate::Origin::Pod(name) => snapshot.pod_client(name),
            crate::Origin::Node(name) => snapshot.node_client(name),
        }
    }

    pub fn address_like(&self, other: IpAddr) -> Option<IpAddr> {
        self.addresses
            .iter()
            .copied()
            .find(|own| own.is_ipv4() == other.is_ipv4())
    }
}

impl Snapshot {
    pub fn pod_client(&self, name: &Name) -> Result<Client, QuestionError> {
        let pod = self
            .pods
            .get(name)
            .ok_or_else(|| QuestionError::not_found("pod", name.to_string()))?;
        Ok(Client {
            source: if pod.host_network {
                Source::ThisNode
            } else {
                Source::Pod
            },
            node: Some(pod.node.clone()),
            addresses: pod.addresses.clone(),
            label: format!("pod {name}"),
            pod: Some(name.clone()),
        })
    }

    pub fn node_client(&self, name: &str) -> Result<Client, QuestionError> {
        let node = self
            .nodes
            .get(name)
            .ok_or_else(|| QuestionError::not_found("node", name.to_owned()))?;
        let addresses = node
            .published
            .iter()
            .map(ipnet::IpNet::addr)
            .chain(node.internal_ips.iter().copied())
            .collect();
        Ok(Client {
            source: Source::ThisNode,
            node: Some(name.to_owned()),
            addresses,
            label: format!("node {name}"),
            pod: None,
        })
    }

    pub fn client_at(&self, address: IpAddr) -> Client {
        let known = self
            .pod_with(address)
            .map(|(name, _)| self.pod_client(name))
            .or_else(|| self.node_with(address).map(|name| self.node_client(name)));
        known.and_then(Result::ok).unwrap_or(Client {
            source: Source::Outside,
            node: None,
            addresses: vec![address],
            label: format!("{address}, outside the cluster"),
            pod: None,
        })
    }

    /// An address of the Service that works from outside.
    pub(super) fn public_address(
        &self,
        name: &Name,
        service: &Service,
        port: &ServicePort,
    ) -> Option<SocketAddr> {
        let exposed = service
            .exposure
            .iter()
            .flat_map(|exposure| {
                exposure
                    .load_balancer_ips
                    .iter()
                    .chain(&exposure.external_ips)
            })
            .next();
        let serving = self
            .catalog
            .get(name)
            .into_iter()
            .flat_map(|entry| entry.endpoints())
            .filter(|endpoint| endpoint.ready)
            .filter_map(|endpoint| endpoint.node.as_deref());
        let mut addresses = serving
            .chain(self.nodes.keys().map(String::as_str))
            .flat_map(|node| self.addresses_of(node));
        let of_node = addresses
            .find(|address| {
                service
                    .cluster_ips
                    .iter()
                    .any(|own| own.is_ipv4() == address.is_ipv4())
            })
            .zip(port.node_port);
        exposed
            .map(|address| (*address, port.port))
            .or(of_node)
            .map(Into::into)
    }

    pub fn explain_service(
        &self,
        name: &Name,
        only_port: Option<u16>,
        client: Option<&Client>,
    ) -> Result<Explanation, QuestionError> {
        let (entry, service, _) = self
            .service(name)
            .ok_or_else(|| QuestionError::not_found("Service", name.to_string()))?;
        let Some(address) = service.cluster_ips.first() else {
            let what = match &service.external_name {
                Some(target) => format!("is only a DNS alias for {target}"),
                None if service.headless => "is headless: it has no address, and its name \
                                             resolves to its ready pods"
                    .to_owned(),
                None => "waits for an address from outside, as from `marline tenant`".to_owned(),
            };
            let mut out = Explanation {
                owner: Some(name.to_string()),
                ..Explanation::new("service", format!("Service {name} {what}."))
            };
            entry
                .endpoints()
                .filter(|endpoint| endpoint.ready)
                .take(SHOWN_MEMBERS)
                .for_each(|endpoint| {
                    out.fact(
                        "leads to",
                        format!("{}  {}", endpoint.address, self.describe(endpoint.address)),
                    )
                });
            if service.headless && out.facts.is_empty() {
                out.find(self.why_no_endpoints(name, None));
            } else if service.headless {
                self.trace_to_members(&mut out, entry, only_port, client);
            } else if service.external_name.is_none() {
                out.find(Finding::error(
                    Code::NoAddress,
                    format!("Service {name} has no ClusterIP yet"),
                    "Start `marline tenant`, or set spec.clusterIP.",
                ));
            }
            return Ok(out);
        };
        let mut out = self.of_service(*address, name, service);
        out.facts.retain(|fact| fact.label != "leads to");
        let may_use = |other: &&IpAddr| {
            client.is_none_or(|client| {
                client.source != Source::Outside && client.address_like(**other).is_some()
            })
        };
        for address in [address]
            .into_iter()
            .chain(service.cluster_ips.iter().skip(1).filter(may_use))
        {
            if let Some(port) = only_port {
                self.trace(&mut out, client, (*address, port).into(), None);
            }
            for port in service.ports.iter().filter(|_| only_port.is_none()) {
                let public = client
                    .filter(|client| client.source == Source::Outside)
                    .and_then(|_| self.public_address(name, service, port));
                let target = public.unwrap_or((*address, port.port).into());
                self.trace(&mut out, client, target, Some(port.protocol));
            }
        }
        Ok(out)
    }

    /// A headless Service's clients dial its pods. Many such Services have a port only for form's
    /// sake, so a fault is an error only if a port or a client was named.
    fn trace_to_members(
        &self,
        out: &mut Explanation,
        entry: &Entry,
        only_port: Option<u16>,
        client: Option<&Client>,
    ) {
        let members = entry.slices().flat_map(|slice| {
            let ready = slice.endpoints.iter().filter(|endpoint| endpoint.ready);
            ready.map(|endpoint| (endpoint.address, &slice.ports))
        });
        let mut members = members.filter(|(address, _)| {
            client.is_none_or(|client| client.address_like(*address).is_some())
        });
        for (address, ports) in members.by_ref().take(SHOWN_MEMBERS) {
            if let Some(port) = only_port {
                let declared = ports.iter().find(|own| own.port == port);
                self.trace(
                    out,
                    client,
                    (address, port).into(),
                    declared.map(|own| own.protocol),
                );
            }
            for port in ports.iter().filter(|_| only_port.is_none()) {
                self.trace(
                    out,
                    client,
                    (address, port.port).into(),
                    Some(port.protocol),
                );
            }
        }
        if members.next().is_some() {
            out.not_inspected(format!("the pods after the first {SHOWN_MEMBERS}"));
        }
        if only_port.is_none() && client.is_none() {
            out.soften();
        }
    }

    pub fn explain_pod(
        &self,
        name: &Name,
        port: Option<u16>,
        client: Option<&Client>,
    ) -> Result<Explanation, QuestionError> {
        let pod = self
            .pods
            .get(name)
            .ok_or_else(|| QuestionError::not_found("pod", name.to_string()))?;
        let Some(address) = pod.addresses.first() else {
            let mut out = Explanation {
                owner: Some(name.to_string()),
                ..Explanation::new("pod", format!("Pod {name} has no address."))
            };
            self.report(&pod.node)
                .iter()
                .flat_map(|report| &report.findings)
                .for_each(|finding| out.find(finding.clone()));
            out.find(Finding::error(
                Code::NoAddress,
                format!("pod {name} has not started, or has finished"),
                "Its Events say which.",
            ));
            return Ok(out);
        };
        Ok(self.trace_to_pod(pod, address, port, client))
    }

    pub(super) fn trace_to_pod(
        &self,
        pod: &Pod,
        address: &IpAddr,
        port: Option<u16>,
        client: Option<&Client>,
    ) -> Explanation {
        let mut out = self.explain_address(*address, None);
        let sockets = self
            .inspections
            .get(&pod.node)
            .and_then(|seen| seen.listeners.get(address))
            .filter(|_| !pod.host_network);
        let open = sockets
            .into_iter()
            .flatten()
            .filter(|(_, socket)| !socket.ip().is_loopback())
            .map(|(protocol, socket)| (socket.port(), *protocol));
        let ports: std::collections::BTreeSet<_> = port.map_or_else(
            || {
                pod.named_ports
                    .iter()
                    .map(|port| (port.port, port.protocol))
                    .chain(open)
                    .collect()
            },
            |port| [(port, Protocol::Tcp)].into(),
        );
        if ports.is_empty() {
            out.not_inspected(
                "any connection, since no port of the pod is known; name one as pod/NAME:PORT",
            );
        }
        ports.into_iter().for_each(|(port, protocol)| {
            self.trace(&mut out, client, (*address, port).into(), Some(protocol))
        });
        out
    }

    pub fn explain_connection(
        &self,
        target: SocketAddr,
        protocol: Option<Protocol>,
        client: Option<&Client>,
    ) -> Explanation {
        let mut out = match self.service_for(target, protocol) {
            Some((name, service)) => self.of_service(target.ip(), name, service),
            None => self.explain_address(target.ip(), None),
        };
        out.facts
            .retain(|fact| !matches!(fact.label, "leads to" | "state"));
        out.findings.clear();
        self.trace(&mut out, client, target, protocol);
        out
    }
}
