//! Follows a connection as far as the node that translates it.

use std::net::{IpAddr, SocketAddr};

use super::endpoints::patch_command;
use super::hop::Hop;
use super::{Client, Explanation, Snapshot};
use marline_model::finding::{Code, Finding};
use marline_model::net::Protocol;
use marline_model::objects::well_known::ZONE_LABEL;
use marline_model::objects::{Name, Service, ServicePort};
use marline_model::services::{
    Backends, Dispatch, Frontend, FrontendType, NodeView, Source, dispatches,
};
use marline_model::text::{count, join};

const SHOWN_BACKENDS: usize = 5;

impl Snapshot {
    /// Of the Services at the address, one that has the port, in the order in which the agent
    /// prefers them.
    pub fn service_for(
        &self,
        target: SocketAddr,
        protocol: Option<Protocol>,
    ) -> Option<(&Name, &Service)> {
        let has_port = |service: &Service| {
            (service.ports.iter()).any(|port| {
                port.port == target.port() && protocol.is_none_or(|own| own == port.protocol)
            })
        };
        let frontend_type = |service: &Service| match &service.exposure {
            _ if service.cluster_ips.contains(&target.ip()) => FrontendType::ClusterIp,
            Some(exposure) if exposure.load_balancer_ips.contains(&target.ip()) => {
                FrontendType::LoadBalancer
            }
            _ => FrontendType::ExternalIp,
        };
        self.services_at(target.ip()).min_by_key(|(name, service)| {
            (
                !has_port(service),
                frontend_type(service),
                service.created,
                *name,
            )
        })
    }

    pub fn view(&self, node: &str) -> NodeView {
        NodeView {
            name: node.to_owned(),
            zone: self
                .nodes
                .get(node)
                .and_then(|node| node.labels.get(ZONE_LABEL).cloned()),
            node_port_addresses: self.report(node).map_or_else(
                || self.addresses_of(node),
                |report| report.node_port_addresses.clone(),
            ),
        }
    }

    /// With no client, the connection starts on the node where the question is asked, if any.
    pub(super) fn trace(
        &self,
        out: &mut Explanation,
        client: Option<&Client>,
        target: SocketAddr,
        protocol: Option<Protocol>,
    ) {
        let source = client.map_or(Source::ThisNode, |client| client.source);
        let (owner, node) = (
            self.service_for(target, protocol),
            self.node_with(target.ip()),
        );
        // A balancer sends only to the nodes that pass its health check.
        let balanced = owner
            .filter(|(_, service)| source == Source::Outside && service.external_local)
            .and_then(|(name, _)| {
                self.catalog
                    .get(name)?
                    .endpoints()
                    .find(|endpoint| endpoint.ready)?
                    .node
                    .as_deref()
            });
        let node_or_balanced = node.or(balanced);
        if let Some((serving, here)) = balanced
            .zip(self.here.as_deref())
            .filter(|(serving, here)| node.is_none() && serving != here)
        {
            let lacks = owner
                .and_then(|(name, _)| self.catalog.get(name))
                .is_some_and(|entry| {
                    !entry
                        .endpoints()
                        .any(|endpoint| endpoint.ready && endpoint.is_on(here))
                });
            let message = format!(
                "under externalTrafficPolicy: Local, {here} drops what reaches it for {}, since \
                 it has no ready endpoint; this follows the way through {serving}",
                target.ip()
            );
            lacks.then(|| {
                out.find(Finding::warning(
                    Code::NoLocalEndpoint,
                    message,
                    "Make the balancer use the Service's healthCheckNodePort.",
                ))
            });
        }
        let entry = node_or_balanced
            .or(client.and_then(|client| client.node.as_deref()))
            .or(self.here.as_deref());
        // At another node's port, every client comes from outside that node.
        let source = if source == Source::ThisNode
            && entry != client.map_or(self.here.as_deref(), |client| client.node.as_deref())
        {
            Source::Outside
        } else {
            source
        };
        let label = client
            .map(|client| client.label.clone())
            .or(self.here.as_ref().map(|node| format!("node {node}")));
        out.hop(format!(
            "from {} to {target}{}",
            label.as_deref().unwrap_or("inside the cluster"),
            protocol
                .map(|protocol| format!("/{protocol}"))
                .unwrap_or_default()
        ));

        let view = self.view(entry.unwrap_or_default());
        let by_node_port = node
            .iter()
            .flat_map(|_| self.all_services())
            .filter(|(_, service)| {
                service
                    .ports
                    .iter()
                    .any(|port| port.node_port == Some(target.port()))
            });
        let is_target = |frontend: &Frontend| {
            frontend.address == target.ip()
                && frontend.port == target.port()
                && protocol.is_none_or(|protocol| protocol == frontend.protocol)
        };
        let found = owner
            .into_iter()
            .chain(by_node_port)
            .find_map(|(name, service)| {
                let (frontend, dispatch) = dispatches(name, self.catalog.get(name)?, &view)
                    .into_iter()
                    .find(|(frontend, _)| is_target(frontend))?;
                let number = |port: &ServicePort| {
                    if dispatch.frontend_type == FrontendType::NodePort {
                        port.node_port
                    } else {
                        Some(port.port)
                    }
                };
                Some((
                    frontend,
                    name,
                    service.ports.iter().find(|port| {
                        port.protocol == frontend.protocol && number(port) == Some(frontend.port)
                    })?,
                    dispatch,
                ))
            });
        if let Some((name, service)) = owner.filter(|(_, service)| {
            source == Source::Outside && service.cluster_ips.contains(&target.ip())
        }) {
            let port = service
                .ports
                .iter()
                .find(|port| port.port == target.port() || port.node_port == Some(target.port()))
                .or(service.ports.first());
            let fix = match port.and_then(|port| self.public_address(name, service, port)) {
                Some(address) => format!("Connect to {address} instead."),
                None => format!(
                    "Give the Service a node port: {}",
                    patch_command(name, "type", "replace", "\"NodePort\"")
                ),
            };
            out.find(Finding::error(
                Code::ClusterIpFromOutside,
                format!(
                    "{} is internal: only nodes translate it, and a host outside has no route \
                     that takes it to one",
                    target.ip()
                ),
                fix,
            ));
        }
        let leg = Hop {
            client,
            source,
            entry,
            masqueraded: false,
            protocol: protocol.unwrap_or_default(),
            via: None,
            untranslated: client
                .and_then(|client| client.node.as_deref().zip(node))
                .is_some_and(|(own, dialled)| own != dialled && owner.is_none())
                .then_some(target),
        };
        let built_in_dns = entry.and_then(|node| self.report(node)?.dns.as_ref());
        let asks_built_in_dns = target.port() == 53
            && (built_in_dns.is_some_and(|(server, _)| *server == target.ip())
                && source != Source::Outside
                || owner.is_none() && out.kind == "dns");
        match (found, owner) {
            _ if out
                .findings
                .last()
                .is_some_and(|finding| finding.code == Code::ClusterIpFromOutside)
                && owner.is_some_and(|(_, service)| {
                    service.ports.iter().any(|port| port.port == target.port())
                }) => {}
            _ if asks_built_in_dns => {
                out.hop("  the client's own node answers it");
                if let Some(own) = client.and_then(|client| client.address_like(target.ip())) {
                    self.check_dns_access(out, own, target.ip());
                }
            }
            (Some((frontend, name, port, dispatch)), _) => self.follow_dispatch(
                out,
                Hop {
                    protocol: frontend.protocol,
                    via: Some((name, port)),
                    ..leg
                },
                &frontend,
                &dispatch,
            ),
            (None, Some((name, service))) if service.foreign => out.not_inspected(format!(
                "the rules for Service {name}, which is labelled for another proxy"
            )),
            (None, Some((name, service))) => out.find(self.wrong_port(name, service, target)),
            (None, None)
                if self
                    .service_ranges
                    .iter()
                    .any(|range| range.contains(&target.ip())) =>
            {
                out.find(Finding::error(
                    Code::NoSuchService,
                    format!(
                        "no Service has {}, so packets to it are dropped",
                        target.ip()
                    ),
                    "A Service that was made anew has a new address; use its DNS name.",
                ));
            }
            (None, None)
                if let Some((node, finding)) = node.and_then(|node| {
                    Some((
                        node,
                        self.missed_node_port(node, target, &view.node_port_addresses)?,
                    ))
                }) =>
            {
                out.hop(format!("  node {node} translates nothing there"));
                out.find(finding);
            }
            (None, None) => {
                let entry = client.and_then(|client| client.node.as_deref()).or(entry);
                self.follow_leg(
                    out,
                    &Hop { entry, ..leg },
                    self.host_port(node, target).unwrap_or(target),
                    true,
                );
            }
        }
    }

    fn host_port(&self, node: Option<&str>, target: SocketAddr) -> Option<SocketAddr> {
        self.report(node?)?.leases.iter().find_map(|lease| {
            Some(
                (
                    *lease.addresses.first()?,
                    lease
                        .host_ports
                        .iter()
                        .find(|mapping| mapping.port == target.port())?
                        .target,
                )
                    .into(),
            )
        })
    }

    fn missed_node_port(
        &self,
        node: &str,
        target: SocketAddr,
        answering: &[IpAddr],
    ) -> Option<Finding> {
        let listens = self
            .inspections
            .get(node)
            .and_then(|seen| seen.listeners.get(&target.ip()))
            .is_none_or(|sockets| {
                sockets
                    .iter()
                    .any(|(_, socket)| socket.port() == target.port())
            });
        self.all_services()
            .flat_map(|(name, service)| service.ports.iter().map(move |port| (name, port)))
            .find_map(|(name, port)| match port.node_port? {
                number if number == target.port() => Some(Finding::error(
                    Code::WrongPort,
                    format!(
                        "node {node} answers node ports on {}, not on {}",
                        join(answering, ", "),
                        target.ip()
                    ),
                    "Use one of those addresses, or change --public-network.",
                )),
                number
                    if port.port == target.port()
                        && !listens
                        && self.host_port(Some(node), target).is_none() =>
                {
                    Some(Finding::error(
                        Code::WrongPort,
                        format!(
                            "{} is the port of Service {name} on its ClusterIP; on a node it has \
                             {number}",
                            port.port
                        ),
                        format!(
                            "Connect to {} instead.",
                            SocketAddr::new(target.ip(), number)
                        ),
                    ))
                }
                _ => None,
            })
    }

    fn wrong_port(&self, name: &Name, service: &Service, target: SocketAddr) -> Finding {
        let targets = self
            .services
            .get(name)
            .map_or(&[][..], |record| &record.target_ports);
        let as_node_port = service
            .ports
            .iter()
            .find(|port| port.node_port == Some(target.port()))
            .map(|port| {
                (
                    port,
                    "; that is its node port, which works only on a node's address",
                )
            });
        let as_target = service
            .ports
            .iter()
            .zip(targets)
            .find(|(_, own)| **own == crate::evidence::TargetPort::Number(target.port()))
            .map(|(port, _)| {
                (
                    port,
                    "; that is its targetPort, which works only on a pod's address",
                )
            });
        let meant = as_node_port
            .or(as_target)
            .or(service.ports.first().map(|port| (port, "")));
        let message = format!(
            "Service {name} has no port {} for this protocol{}. It has {}",
            target.port(),
            meant.map_or("", |(_, hint)| hint),
            join(&service.ports, ", ")
        );
        Finding::error(
            Code::WrongPort,
            message,
            meant
                .map(|(port, _)| {
                    format!(
                        "Inside the cluster, connect to {} instead.",
                        SocketAddr::new(target.ip(), port.port)
                    )
                })
                .unwrap_or_default(),
        )
    }

    fn follow_dispatch(
        &self,
        out: &mut Explanation,
        leg: Hop,
        frontend: &Frontend,
        dispatch: &Dispatch,
    ) {
        let (name, node) = (&dispatch.service, leg.entry.unwrap_or("the client's node"));
        if let Some(address) = leg
            .client
            .and_then(|client| client.address_like(frontend.address))
            .filter(|address| !dispatch.admits(*address))
        {
            let message = format!(
                "{address} is not within the loadBalancerSourceRanges of Service {name} ({}), so \
                 its packets are dropped",
                join(dispatch.allowed_sources.iter().flatten(), ", ")
            );
            let fix = patch_command(
                name,
                "loadBalancerSourceRanges/-",
                "add",
                format_args!("\"{}\"", ipnet::IpNet::from(address)),
            );
            out.find(Finding::error(
                Code::SourceNotAllowed,
                message,
                format!("If it should pass: {fix}"),
            ));
        }
        let targets = match dispatch.backends_for(leg.source) {
            Backends::To(targets) => targets.in_order(),
            Backends::Refuse => {
                out.hop(format!(
                    "  {node} refuses it: Service {name} has no ready endpoint"
                ));
                return out.find(self.why_no_endpoints(name, leg.via.map(|(_, port)| port)));
            }
            Backends::Drop if leg.entry.is_none() => {
                return out.not_inspected(format!(
                    "Service {name}, which answers only on the nodes of its endpoints; name a \
                     client with --from"
                ));
            }
            Backends::Drop => {
                let policy = if dispatch.frontend_type == FrontendType::ClusterIp {
                    "internalTrafficPolicy"
                } else {
                    "externalTrafficPolicy"
                };
                let nodes: std::collections::BTreeSet<_> = self
                    .catalog
                    .get(name)
                    .into_iter()
                    .flat_map(|entry| entry.endpoints())
                    .filter_map(|endpoint| endpoint.node.as_deref())
                    .collect();
                out.hop(format!("  {node} drops it"));
                let message = format!(
                    "Service {name} has {policy}: Local and no ready endpoint on {node}; its \
                     endpoints are on {}",
                    join(nodes, ", ")
                );
                return out.find(Finding::error(
                    Code::NoLocalEndpoint,
                    message,
                    format!(
                        "Go through one of those nodes, or let every node forward: {}",
                        patch_command(name, policy, "replace", "\"Cluster\"")
                    ),
                ));
            }
        };
        let masquerades_all = leg
            .entry
            .and_then(|node| self.report(node))
            .is_some_and(|report| report.masquerades_all);
        let masqueraded = dispatch.masquerades(leg.source)
            || masquerades_all && dispatch.frontend_type == FrontendType::ClusterIp;
        let source = if masqueraded {
            "the source becomes the node's address"
        } else {
            "the source is kept"
        };
        out.hop(format!(
            "  {node} translates it for Service {name} to {}{}; {source}",
            if targets.len() > 1 { "one of " } else { "" },
            count(targets.len(), "endpoint")
        ));
        self.check_rules(out, leg.entry, frontend, dispatch);
        let leg = Hop { masqueraded, ..leg };
        targets.iter().enumerate().for_each(|(index, target)| {
            self.follow_leg(out, &leg, *target, index < SHOWN_BACKENDS)
        });
    }

    fn check_rules(
        &self,
        out: &mut Explanation,
        node: Option<&str>,
        frontend: &Frontend,
        dispatch: &Dispatch,
    ) {
        let Some((node, seen)) = node.and_then(|node| {
            Some((
                node,
                self.inspections
                    .get(node)
                    .filter(|seen| seen.frontends.is_some())?,
            ))
        }) else {
            return out.not_inspected(format!(
                "the kernel's rules on {}",
                node.unwrap_or("the client's node")
            ));
        };
        let ours = seen.frontends.as_ref().is_some_and(|all| !all.is_empty())
            || !seen.has_kube_proxy
                && self
                    .nodes
                    .get(node)
                    .is_some_and(|node| !node.published.is_empty());
        let fix = format!("Start marline on {node}; it writes the rules again at once.");
        match seen.endpoints_of(frontend) {
            _ if !ours => out.not_inspected(format!(
                "the Service rules on {node}, which are not marline's"
            )),
            None => out.find(Finding::error(
                Code::RulesMissing,
                format!("the kernel of {node} has no rule for {frontend}"),
                fix,
            )),
            Some(found) if found[..] != *dispatch.backends.targets().in_order() => {
                out.find(Finding::error(
                    Code::RulesMissing,
                    format!(
                        "the kernel of {node} sends {frontend} to [{}], which is out of date",
                        join(found.iter().take(SHOWN_BACKENDS), ", ")
                    ),
                    fix,
                ));
            }
            Some(_) => {}
        }
    }
}
