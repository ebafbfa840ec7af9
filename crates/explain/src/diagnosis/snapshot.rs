//! All that a diagnosis is made from.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use marline_firewall::Firewall;
use marline_model::ipam::Blocks;
use marline_model::ipam::pool::Pool;
use marline_model::net::{IpFamily, Protocol};
use marline_model::node::host::{HostNetwork, SeenRoute};
use marline_model::objects::labels::Labels;
use marline_model::objects::well_known::ZONE_LABEL;
use marline_model::objects::{Name, Namespace, Node, Pod, Service};
use marline_model::plan::Report;
use marline_model::policy::Policy;
use marline_model::services::{Catalog, Entry, Frontend, FrontendType, NodeView};

#[derive(Default)]
pub struct Snapshot {
    pub nodes: BTreeMap<String, Node>,
    pub namespaces: HashMap<String, Namespace>,
    pub pods: BTreeMap<Name, Pod>,
    pub catalog: Catalog,
    pub services: BTreeMap<Name, ServiceRecord>,
    pub policies: BTreeMap<Name, Policy>,
    pub pools: Vec<Pool>,
    pub blocks: Blocks,
    /// Whose pools and blocks they are: marline's or Calico's.
    pub pool_keeper: &'static str,
    pub service_ranges: Vec<IpNet>,
    /// The node on which the question is asked, if it is asked on one.
    pub here: Option<String>,
    pub inspections: BTreeMap<String, Inspection>,
    /// What could not be read, and why.
    pub gaps: Vec<String>,
    pod_at: HashMap<IpAddr, Name>,
    /// Services may share an outside address. A ClusterIP's own comes first.
    service_at: HashMap<IpAddr, Vec<Name>>,
    node_at: HashMap<IpAddr, String>,
}

/// The parts of a Service that the data path has no use for.
#[derive(Default)]
pub struct ServiceRecord {
    pub selector: Labels,
    /// For each port, a number or a name.
    pub target_ports: Vec<String>,
    /// The tenant that it belongs to or stands for, and its counterpart in the other cluster.
    pub tenant: Option<String>,
    pub super_service: Option<String>,
    pub tenant_service: Option<String>,
}

/// What was read on one node.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Inspection {
    pub host: HostNetwork,
    pub report: Option<Report>,
    /// marline's Service rules. `None` if the ruleset could not be read.
    pub frontends: Option<BTreeMap<String, Vec<SocketAddr>>>,
    pub has_kube_proxy: bool,
    pub firewalls: Vec<Firewall>,
    pub not_forwarded: Vec<IpFamily>,
    /// Of two for one destination, the one in use comes last.
    pub routes: Vec<SeenRoute>,
    /// By each address of a network namespace.
    pub listeners: HashMap<IpAddr, Vec<(Protocol, SocketAddr)>>,
    /// The nodes that did not answer on the link when this one called.
    pub silent_peers: Vec<String>,
    /// Those that did.
    pub heard_peers: Vec<String>,
    pub kubelet: Kubelet,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Kubelet {
    pub running: bool,
    pub node_ip: String,
    pub external_provider: bool,
    /// What the node's name resolves to there.
    pub resolved: Vec<IpAddr>,
}

impl Inspection {
    pub fn targets_of(&self, frontend: &Frontend) -> Option<&Vec<SocketAddr>> {
        self.frontends.as_ref()?.get(&frontend.to_string())
    }

    fn any_route_to(&self, address: IpAddr) -> Option<&SeenRoute> {
        let covering = self
            .routes
            .iter()
            .filter(|route| route.destination.contains(&address));
        covering.max_by_key(|route| route.destination.prefix_len())
    }

    /// Other than the default route.
    pub fn route_to(&self, address: IpAddr) -> Option<&SeenRoute> {
        self.any_route_to(address)
            .filter(|route| route.destination.prefix_len() > 0)
    }

    pub fn link_to(&self, address: IpAddr) -> Option<String> {
        self.any_route_to(address).map(|route| route.link.clone())
    }
}

impl Snapshot {
    pub fn add_pod(&mut self, name: Name, pod: Pod) {
        for address in pod.addresses.iter().filter(|_| !pod.host_network) {
            if !pod.terminating || !self.pod_at.contains_key(address) {
                self.pod_at.insert(*address, name.clone());
            }
        }
        self.pods.insert(name, pod);
    }

    pub fn add_service(&mut self, name: Name, service: Service, record: ServiceRecord) {
        for address in service.exposure.iter().flat_map(|exposure| {
            exposure
                .load_balancer_ips
                .iter()
                .chain(&exposure.external_ips)
        }) {
            let names = self.service_at.entry(*address).or_default();
            if !names.contains(&name) && !service.cluster_ips.contains(address) {
                names.push(name.clone());
            }
        }
        for address in &service.cluster_ips {
            self.service_at
                .entry(*address)
                .or_default()
                .insert(0, name.clone());
        }
        self.catalog.set_service(&name, Some(service));
        self.services.insert(name, record);
    }

    pub fn add_node(&mut self, name: &str, node: Node) {
        self.nodes.insert(name.to_owned(), node);
        self.index_node(name);
    }

    pub fn add_inspection(&mut self, node: &str, inspection: Inspection) {
        self.inspections.insert(node.to_owned(), inspection);
        self.index_node(node);
    }

    fn index_node(&mut self, name: &str) {
        for address in self.addresses_of(name) {
            self.node_at
                .entry(address)
                .or_insert_with(|| name.to_owned());
        }
    }

    pub fn service_at(&self, address: IpAddr) -> Option<(&Name, &Service)> {
        self.services_at(address).next()
    }

    pub fn services_at(&self, address: IpAddr) -> impl Iterator<Item = (&Name, &Service)> {
        let names = self.service_at.get(&address).into_iter().flatten();
        names.filter_map(|name| Some((name, self.service(name)?.1)))
    }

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

    pub fn pod_with(&self, address: IpAddr) -> Option<(&Name, &Pod)> {
        self.pods.get_key_value(self.pod_at.get(&address)?)
    }

    pub fn pods_in<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a Name, &'a Pod)> + Clone {
        self.pods
            .range(Name::new(namespace, "")..)
            .take_while(move |(name, _)| name.namespace() == namespace)
    }

    pub fn service(&self, name: &Name) -> Option<(&Entry, &Service, &ServiceRecord)> {
        let entry = self.catalog.get(name)?;
        Some((entry, entry.service.as_ref()?, self.services.get(name)?))
    }

    pub fn all_services(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services
            .keys()
            .filter_map(|name| Some((name, self.service(name)?.1)))
    }

    pub fn report(&self, node: &str) -> Option<&Report> {
        self.inspections.get(node)?.report.as_ref()
    }

    pub fn addresses_of(&self, name: &str) -> Vec<IpAddr> {
        let stated = self.nodes.get(name).into_iter().flat_map(|node| {
            node.external_ips
                .iter()
                .chain(&node.internal_ips)
                .copied()
                .chain(node.published.iter().map(IpNet::addr))
        });
        stated
            .chain(
                self.inspections
                    .get(name)
                    .into_iter()
                    .flat_map(|seen| marline_model::node::address::reachable_addresses(&seen.host))
                    .map(|own| own.address()),
            )
            .collect()
    }

    pub fn node_with(&self, address: IpAddr) -> Option<&str> {
        self.node_at.get(&address).map(String::as_str)
    }

    /// The node on which an endpoint is.
    pub fn node_of(&self, address: IpAddr) -> Option<&str> {
        self.pod_with(address)
            .map(|(_, pod)| pod.node.as_str())
            .or_else(|| self.blocks.routed(address).map(|block| block.node.as_str()))
            .or_else(|| self.node_with(address))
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

    /// The pools, or where there are none, the nodes' own ranges.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        match &self.pools[..] {
            [] => IpNet::aggregate(
                &self
                    .nodes
                    .values()
                    .flat_map(|node| node.pod_cidrs.clone())
                    .collect(),
            ),
            pools => pools.iter().map(|pool| pool.cidr).collect(),
        }
    }

    /// "pod web on node-1", or less.
    pub fn describe(&self, address: IpAddr) -> String {
        match (self.pod_with(address), self.node_of(address)) {
            (Some((name, pod)), _) => format!("pod {} on {}", name.name(), pod.node),
            (None, Some(node)) => format!("on {node}"),
            (None, None) => "not a pod or node of this cluster".to_owned(),
        }
    }
}
