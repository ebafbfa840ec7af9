//! What an address is, and who gave it out.

use std::net::IpAddr;

use super::{Client, Explanation, Snapshot};
use crate::evidence::IpamProvider;
use marline_model::finding::{Code, Finding};
use marline_model::node::host::is_cluster_link;
use marline_model::objects::{Name, Service};
use marline_model::text::join;

const SHOWN_ENDPOINTS: usize = 10;

impl Explanation {
    fn assigned(&mut self, by: impl std::fmt::Display, detail: &str) {
        self.assigned_by = Some(by.to_string());
        self.fact("assigned", format!("by {by}{detail}"));
    }

    fn owned(kind: &'static str, owner: impl ToString, summary: String) -> Self {
        Explanation {
            owner: Some(owner.to_string()),
            ..Explanation::new(kind, summary)
        }
    }
}

impl Snapshot {
    /// With a client, a fault on the way to the address is an error. Without one it is a warning.
    pub fn explain_address(&self, address: IpAddr, client: Option<&Client>) -> Explanation {
        if let Some((_, pod)) = self.pod_with(address).filter(|_| client.is_some()) {
            return self.trace_to_pod(pod, &address, None, client);
        }
        let service = self.services_at(address).next();
        let mut out = match service {
            Some((name, service)) => self.of_service(address, name, service),
            None => self
                .of_pod(address)
                .or_else(|| self.of_node(address))
                .unwrap_or_else(|| self.of_no_one(address)),
        };
        for (other, _) in self.services_at(address).skip(1) {
            out.fact("shared", format!("with Service {other}"));
        }
        if let Some((_, service)) = service {
            for port in &service.ports {
                self.trace(
                    &mut out,
                    client,
                    (address, port.port).into(),
                    Some(port.protocol),
                );
            }
            if client.is_none() {
                out.path.clear();
                out.fact(
                    "state",
                    if out.has_errors() {
                        "it does not answer"
                    } else {
                        "healthy, as far as was inspected"
                    },
                );
                out.soften();
            }
            out.find(Finding::info(
                Code::Ping,
                format!(
                    "ping does not test a Service: only its ports ({}) are translated",
                    join(&service.ports, ", ")
                ),
                "",
            ));
        }
        out
    }

    fn note_service_range(&self, out: &mut Explanation, address: IpAddr) {
        out.range = self
            .service_ranges
            .iter()
            .copied()
            .find(|range| range.contains(&address));
        let pods = Some(self.pod_ranges())
            .filter(|ranges| (1..4).contains(&ranges.len()))
            .map(|ranges| format!(" (not the pod range, {})", join(ranges, ", ")));
        match out.range {
            Some(range) => out.fact(
                "range",
                format!("{range}, the Service range{}", pods.unwrap_or_default()),
            ),
            None => out.fact(
                "range",
                "the Service range, which this cluster does not state",
            ),
        }
    }

    pub(super) fn of_service(
        &self,
        address: IpAddr,
        name: &Name,
        service: &Service,
    ) -> Explanation {
        let record = self.services.get(name);
        let mut out;
        if service.cluster_ips.contains(&address) {
            out = Explanation::owned(
                "service",
                name,
                format!("{address} is the ClusterIP of Service {name}."),
            );
            self.note_service_range(&mut out, address);
            match record.and_then(|record| record.super_service.as_ref()) {
                Some(other) => out.assigned(
                    "the super cluster's API server",
                    &format!(", to its Service {other}; it never changes"),
                ),
                None => out.assigned(
                    "the API server",
                    " when the Service was created; it never changes",
                ),
            }
        } else if service
            .exposure
            .as_ref()
            .is_some_and(|exposure| exposure.load_balancer_ips.contains(&address))
        {
            out = Explanation::owned(
                "load-balancer",
                name,
                format!("{address} is the load balancer address of Service {name}."),
            );
            out.assigned("the load balancer's controller", ", which may change it");
        } else {
            out = Explanation::owned(
                "external-ip",
                name,
                format!("{address} is an external IP of Service {name}."),
            );
            out.assigned("the Service's author", ", in spec.externalIPs");
        }
        if let Some((tenant, record)) =
            record.and_then(|record| Some((record.tenant.as_ref()?, record)))
        {
            out.fact(
                "tenant",
                record
                    .tenant_service
                    .as_ref()
                    .map_or(tenant.clone(), |own| {
                        format!("{tenant}, for its Service {own}")
                    }),
            );
        }
        out.fact("ports", join(&service.ports, ", "));
        let slices = self
            .catalog
            .get(name)
            .into_iter()
            .flat_map(|entry| entry.slices());
        let targets: Vec<_> = slices
            .flat_map(|slice| {
                slice
                    .endpoints
                    .iter()
                    .filter(|endpoint| endpoint.ready)
                    .map(|endpoint| (endpoint.address, slice.ports.first()))
            })
            .collect();
        for (target, port) in targets.iter().take(SHOWN_ENDPOINTS) {
            let changes = if self.pod_with(*target).is_some() {
                "  (changes when the pod is replaced)"
            } else {
                ""
            };
            let shown = port.map_or(target.to_string(), |port| {
                std::net::SocketAddr::new(*target, port.port).to_string()
            });
            out.fact(
                "leads to",
                format!("{shown}  {}{changes}", self.describe(*target)),
            );
        }
        if targets.len() > SHOWN_ENDPOINTS {
            out.fact(
                "leads to",
                format!("and {} more", targets.len() - SHOWN_ENDPOINTS),
            );
        }
        out
    }

    /// Returns who hands out the addresses there, if it is a pod range.
    fn note_pod_range(&self, out: &mut Explanation, address: IpAddr) -> Option<IpamProvider> {
        if let Some(pool) = self.pools.iter().find(|pool| pool.cidr.contains(&address)) {
            out.range = Some(pool.cidr);
            out.fact(
                "range",
                format!(
                    "{}, the pod range: {}'s pool {}",
                    pool.cidr, self.ipam_provider, pool.name
                ),
            );
            for block in self
                .blocks
                .around(address.into())
                .filter(|block| block.is_routed())
            {
                out.fact(
                    "block",
                    format!(
                        "{}, {} node {}",
                        block.cidr,
                        if block.loan.is_some() {
                            "lent to"
                        } else {
                            "held by"
                        },
                        block.node
                    ),
                );
            }
            return Some(self.ipam_provider);
        }
        let (name, node, range) = self.nodes.iter().find_map(|(name, node)| {
            Some((
                name,
                node,
                *node
                    .pod_cidrs
                    .iter()
                    .find(|range| range.contains(&address))?,
            ))
        })?;
        out.range = Some(range);
        out.fact(
            "range",
            format!("{range}, the podCIDR that the controller manager gave node {name}"),
        );
        Some(if node.published.is_empty() {
            IpamProvider::OtherPlugin
        } else {
            IpamProvider::Marline
        })
    }

    pub(super) fn of_pod(&self, address: IpAddr) -> Option<Explanation> {
        let (name, pod) = self.pod_with(address)?;
        let mut out = Explanation::owned(
            "pod",
            name,
            format!("{address} is the address of pod {name}."),
        );
        let keeper = self
            .note_pod_range(&mut out, address)
            .unwrap_or(IpamProvider::OtherPlugin);
        let fixed = pod
            .ipam_request
            .as_ref()
            .is_some_and(|ipam_request| ipam_request.addresses.contains(&address));
        let changes = if fixed {
            "an annotation fixes it"
        } else {
            "it changes when the pod is replaced"
        };
        out.assigned(
            keeper,
            &format!(" on node {} when the pod started; {changes}", pod.node),
        );
        for (service, _) in self.catalog.iter().filter(|(_, entry)| {
            entry
                .endpoints()
                .any(|endpoint| endpoint.address == address)
        }) {
            out.fact("behind", format!("Service {service}"));
        }
        Some(out)
    }

    fn of_node(&self, address: IpAddr) -> Option<Explanation> {
        let on_host = self
            .inspections
            .iter()
            .find_map(|(name, seen)| Some((name.as_str(), seen.host.find(address)?)));
        let tunnel = on_host
            .filter(|(_, own)| is_cluster_link(&own.link))
            .map(|(name, _)| name);
        if let Some(name) = tunnel.or_else(|| {
            self.nodes
                .iter()
                .find(|(_, node)| node.tunnel_ips.contains(&address))
                .map(|(name, _)| name.as_str())
        }) {
            let mut out = Explanation::owned(
                "tunnel",
                name,
                format!(
                    "{address} is node {name}'s own address in the pod network, on its tunnel or \
                     bridge."
                ),
            );
            let keeper = self
                .note_pod_range(&mut out, address)
                .unwrap_or(IpamProvider::OtherPlugin);
            out.assigned(
                keeper,
                " when the node joined; it stays while the node does",
            );
            return Some(out);
        }
        let name = on_host
            .map(|(name, _)| name)
            .or_else(|| self.node_with(address))?;
        let node = self.nodes.get(name)?;
        let mut out = Explanation::owned(
            "node",
            name,
            format!("{address} is an address of node {name}."),
        );
        let published = node.published.iter().find(|net| net.addr() == address);
        out.range = on_host
            .map(|(_, own)| &own.net)
            .or(published)
            .map(ipnet::IpNet::trunc);
        if let Some(range) = out.range {
            out.fact(
                "range",
                format!(
                    "{range}, one of the host's networks{}",
                    on_host
                        .map(|(_, own)| format!(", on {}", own.link))
                        .unwrap_or_default()
                ),
            );
        }
        out.assigned(
            "the host's own network configuration",
            ", such as DHCP; Kubernetes only reports it",
        );
        let roles = [
            (
                node.internal_ips.contains(&address),
                "the InternalIP, and so status.hostIP",
            ),
            (node.external_ips.contains(&address), "the ExternalIP"),
            (published.is_some(), "the end of pod and tunnel traffic"),
        ];
        roles
            .iter()
            .filter(|(holds, _)| *holds)
            .for_each(|(_, role)| out.fact("used as", role));
        Some(out)
    }

    fn of_no_one(&self, address: IpAddr) -> Explanation {
        let mut out = Explanation::new("free", format!("{address} is free."));
        let reports = || {
            self.inspections
                .iter()
                .filter_map(|(node, seen)| Some((node, seen.report.as_ref()?)))
        };
        if reports().any(|(_, report)| {
            report
                .dns
                .as_ref()
                .is_some_and(|(server, _)| *server == address)
        }) {
            out = Explanation::new(
                "dns",
                format!(
                    "{address} is the cluster's DNS address. Each node answers its own pods there."
                ),
            );
            self.note_service_range(&mut out, address);
            out.assigned(
                "convention",
                ": it is the range's tenth address; it never changes",
            );
        } else if self
            .service_ranges
            .iter()
            .any(|range| range.contains(&address))
        {
            self.note_service_range(&mut out, address);
            out.fact(
                "assigned",
                "to no one; the API server may give it to a new Service",
            );
        } else if let Some(keeper) = self.note_pod_range(&mut out, address) {
            match reports().find_map(|(node, report)| {
                Some((
                    node,
                    report
                        .leases
                        .iter()
                        .find(|lease| lease.addresses.contains(&address))?,
                ))
            }) {
                Some((node, lease)) => {
                    (out.kind, out.owner) = ("pod", lease.pod.as_ref().map(Name::to_string));
                    out.summary = format!(
                        "{address} is leased to sandbox {}, though no Pod shows it.",
                        lease.attachment.container
                    );
                    out.assigned(keeper, &format!(" on node {node}"));
                }
                None => out.fact(
                    "assigned",
                    format!("to no pod; {keeper} may give it to a new one"),
                ),
            }
        } else {
            let summary = if self.service_ranges.is_empty() {
                format!(
                    "{address} belongs to no pod, Service or node. It is outside the cluster, \
                     unless it is free in the Service range, which is not known."
                )
            } else {
                format!(
                    "{address} is outside the cluster: it is in no pod or Service range, and no \
                     node reports it."
                )
            };
            out = Explanation::new("outside", summary);
            if let Some((node, route)) = self
                .here
                .as_ref()
                .and_then(|node| Some((node, self.inspections.get(node)?.host.route_to(address)?)))
            {
                out.fact("reached", format!("from {node} through {}", route.link));
            }
        }
        out
    }
}
