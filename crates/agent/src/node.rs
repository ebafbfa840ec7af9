//! This node's own addresses and ranges, and all in the data plane that follows from them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use marline_dataplane::ServiceSettings;
use marline_model::dns;
use marline_model::finding::{Code, Finding};
use marline_model::net::overlap;
use marline_model::node::address::{
    Choice, Evidence, History, Selector, carrying_mtu, choose_after, reachable_addresses,
};
use marline_model::node::host::{HostAddress, HostNetwork};
use marline_model::node::ranges;
use marline_model::node::{Hidden, Network};
use marline_model::objects::well_known::ZONE_LABEL;
use marline_model::routing::Site;
use marline_model::services::{NodeView, PodSources};

use crate::{Agent, State};
use marline_model::config::{NodePortAddresses, PodDetection, PodsConfig};
use marline_model::plan::Report;

#[derive(Default)]
pub struct Own {
    pub cluster: Option<Choice>,
    pub public: Option<Choice>,
    /// For each of the two. With no public network, the second is the default route's.
    histories: [History; 2],
    /// Another node has the address that this one would choose.
    pub contested: bool,
    /// The tunnel's address is on a link that leads nowhere.
    pub cannot_tunnel: bool,
    pub api_server: Vec<IpAddr>,
    /// What the `can-reach=` hosts of the two selectors resolve to.
    pub reach: [Vec<IpAddr>; 2],
    pub port_addresses: Vec<IpAddr>,
    pub mtu: u32,
    pub service_ranges: Vec<IpNet>,
    /// Where no pod may have an address.
    pub avoid: Vec<IpNet>,
    pub dns: Option<IpAddr>,
    pub pod_sources: PodSources,
}

impl Own {
    pub fn published(&self) -> Vec<IpNet> {
        self.cluster
            .iter()
            .flat_map(Choice::addresses)
            .map(|own| own.net)
            .collect()
    }

    /// With no public network named, the outside is where the default route leads.
    pub fn outside(&self, host: &HostNetwork) -> Option<Choice> {
        let by_default = || choose_after(&self.histories[1], host, None, &Evidence::default());
        self.public.clone().or_else(|| by_default().ok())
    }
}

/// Looks up the names that the choice of address depends on. Blocks, so it is called only at start,
/// once the API has answered: before that, DNS may not be up.
pub fn resolve_names(agent: &Agent, pods: &PodsConfig, state: &mut State) {
    let server = agent.client.server().host().unwrap_or_default();
    state.own.api_server = resolve(server);
    if state.own.api_server.is_empty() && pods.cluster_network.is_none() {
        tracing::warn!(
            "cannot resolve {server}, so the route to the API server plays no part in choosing \
             this node's address; --cluster-network names one"
        );
    }
    state.own.reach = [&pods.cluster_network, &pods.public_network].map(|selector| {
        let host = selector.as_ref().and_then(Selector::host_to_reach);
        host.map(resolve).unwrap_or_default()
    });
}

/// What a host name, an address or a URL's host stands for. Blocks.
pub fn resolve(host: &str) -> Vec<IpAddr> {
    let found = std::net::ToSocketAddrs::to_socket_addrs(&(host.trim_matches(['[', ']']), 0));
    found
        .into_iter()
        .flatten()
        .map(|socket| socket.ip())
        .collect()
}

/// A link that is down for a moment must not move the node to another network.
fn choose_again(
    state: &State,
    current: Option<&Choice>,
    history: &History,
    selector: Option<&Selector>,
    evidence: &Evidence,
) -> Result<Choice, String> {
    match current.filter(|current| {
        state
            .host
            .find(current.primary.address())
            .is_some_and(|own| own.down)
    }) {
        Some(current) => Ok(current.clone()),
        None => choose_after(history, &state.host, selector, evidence)
            .map_err(|error| error.to_string()),
    }
}

/// On an error the addresses stay what they were.
pub fn choose_addresses(agent: &Agent, pods: &PodsConfig, state: &mut State) -> Result<(), String> {
    let node = state.nodes.get(agent.name());
    // An InternalIP that this agent wrote shows nobody's choice, but keeps the address steady.
    let internal_ips = node
        .map(|node| node.internal_ips.clone())
        .unwrap_or_default();
    let addresses = |choice: &Choice| choice.addresses().map(HostAddress::address).collect();
    let published = || {
        node.iter()
            .flat_map(|node| &node.published)
            .map(IpNet::addr)
            .collect()
    };
    let inside: Vec<_> = state.own.cluster.as_ref().map_or_else(published, addresses);
    let external = node.iter().flat_map(|node| &node.external_ips);
    let on_record = || external.chain(&inside).copied().collect();
    let outside = state.own.public.as_ref().map_or_else(on_record, addresses);
    for (history, in_use) in state.own.histories.iter_mut().zip([inside, outside]) {
        history.note(&state.host, in_use, internal_ips.first().copied());
    }
    let evidence = |index: usize| Evidence {
        internal_ips: internal_ips.clone(),
        api_server: state.own.api_server.clone(),
        reach: state.own.reach[index].clone(),
    };
    let cluster = choose_again(
        state,
        state.own.cluster.as_ref(),
        &state.own.histories[0],
        pods.cluster_network.as_ref(),
        &evidence(0),
    )
    .map_err(|cause| format!("--cluster-network: {cause}"))?;
    let public = pods.public_network.as_ref().map(|selector| {
        choose_again(
            state,
            state.own.public.as_ref(),
            &state.own.histories[1],
            Some(selector),
            &evidence(1),
        )
    });
    let public = public
        .transpose()
        .map_err(|cause| format!("--public-network: {cause}"))?;

    let address = cluster.primary.address();
    let claims = |node: &marline_model::objects::Node| {
        node.published.iter().any(|net| net.addr() == address)
    };
    let rival = if node.is_some_and(claims) {
        None
    } else {
        state.nodes.iter().find(|(_, node)| claims(node))
    };
    state.own.contested = rival.is_some();
    if let Some((rival, _)) = rival {
        return Err(format!(
            "node {rival} already has the address {address}; choose another with \
             --cluster-network, or delete that Node if it is gone"
        ));
    }
    if state.own.published() != cluster.addresses().map(|own| own.net).collect::<Vec<_>>() {
        tracing::info!(
            "cluster traffic uses {} on {}: {}",
            cluster.primary.net,
            cluster.primary.link,
            cluster.reason
        );
        state.dirty_peers.extend(state.nodes.keys().cloned());
    }
    (state.own.cluster, state.own.public) = (Some(cluster), public);
    Ok(())
}

fn port_addresses(agent: &Agent, state: &State) -> (Vec<IpAddr>, Vec<Hidden>) {
    let all = reachable_addresses(&state.host);
    let cluster = || {
        state
            .own
            .cluster
            .iter()
            .flat_map(Choice::addresses)
            .map(HostAddress::address)
    };
    let mut addresses = match (
        agent
            .config
            .services
            .as_ref()
            .map(|services| &services.node_ports),
        &state.own.public,
    ) {
        (Some(NodePortAddresses::Primary), _) => state
            .nodes
            .get(agent.name())
            .map(|node| node.internal_ips.clone())
            .unwrap_or_default(),
        (Some(NodePortAddresses::Within(ranges)), _) => {
            let usable = state
                .host
                .addresses
                .iter()
                .filter(|own| !own.scoped && own.link != "kube-ipvs0")
                .map(HostAddress::address);
            usable
                .filter(|address| ranges.iter().any(|range| range.contains(address)))
                .collect()
        }
        (_, Some(public)) => {
            let selector = agent.pods().and_then(|pods| pods.public_network.as_ref());
            let whole_link = selector.is_some_and(Selector::names_links);
            let is_public = |other: &&HostAddress| {
                whole_link && other.link == public.primary.link
                    || public
                        .addresses()
                        .any(|own| own.net.contains(&other.address()))
            };
            let named = all.filter(is_public).chain(public.addresses());
            named.map(HostAddress::address).chain(cluster()).collect()
        }
        (_, None) => all.map(HostAddress::address).chain(cluster()).collect(),
    };
    addresses.sort();
    addresses.dedup();
    let hidden = state.own.public.iter().flat_map(|public| {
        let each = state.own.cluster.iter().flat_map(Choice::addresses);
        each.flat_map(|own| {
            let links = [&public.primary, public.carrier(own.family())].map(|it| &it.link);
            let others = BTreeSet::from(links)
                .into_iter()
                .filter(|link| **link != own.link);
            others.map(|link| Hidden {
                link: link.clone(),
                address: own.address(),
            })
        })
    });
    (addresses, hidden.collect())
}

/// Leaves out a Service range that would cut the host off from one of its networks.
fn settle_ranges(agent: &Agent, state: &mut State, pools: &[IpNet]) {
    let mut stated: Vec<_> = state.service_ranges.iter().collect();
    stated.sort_by_key(|(name, _)| name.name() != "kubernetes");
    let mut services: Vec<_> = stated
        .into_iter()
        .flat_map(|(_, ranges)| ranges)
        .copied()
        .collect();
    if services.is_empty() {
        services = agent
            .pods()
            .map(|pods| pods.service_ranges.clone())
            .unwrap_or_default();
    }
    let networks: Vec<_> = state
        .host
        .networks()
        .into_iter()
        .map(|(network, _)| network)
        .collect();
    let fix = "No pod gets an address there, and the host's routes are left alone. Move one of \
               the two ranges.";
    let findings = ranges::overlaps(pools, &services, &state.host)
        .into_iter()
        .map(|overlap| Finding::error(Code::RangesOverlap, overlap, fix));
    let shadowed = ranges::shadowed_routes(pools, &services, &state.host)
        .into_iter()
        .filter(|_| agent.pods().is_some());
    agent.status.set_findings(
        "ranges",
        findings.chain(shadowed.map(|overlap| {
            Finding::warning(
                Code::RangesOverlap,
                overlap,
                "Hosts in the smaller range can no longer be reached that way.",
            )
        })),
    );
    let avoid = [&services[..], &networks].concat();
    if std::mem::replace(&mut state.own.avoid, avoid) != state.own.avoid {
        state.dirty_peers.extend(state.nodes.keys().cloned());
    }
    let serves_dns = agent.pods().is_some_and(|pods| pods.dns.is_some());
    state.own.dns = services
        .first()
        .and_then(|range| dns::server_address(*range))
        .filter(|address| serves_dns && !networks.iter().any(|network| network.contains(address)));
    services.retain(|range| !networks.iter().any(|network| overlap(*network, *range)));
    state.own.service_ranges = services;
}

pub fn plan(agent: &Agent, state: &mut State) {
    if let Some(pods) = agent.pods() {
        let finding = |cause| {
            Finding::error(
                Code::NodeAddressMissing,
                cause,
                "The node keeps its last address meanwhile.",
            )
        };
        agent.status.set_findings(
            "address",
            choose_addresses(agent, pods, state).err().map(finding),
        );
    }
    let pools: Vec<_> = state.pools.iter().map(|pool| pool.cidr).collect();
    settle_ranges(agent, state, &pools);
    let (addresses, hidden) = port_addresses(agent, state);
    let node = state.nodes.get(agent.name());
    agent
        .status
        .set_leaving(node.is_some_and(|node| node.leaving));
    if let Some(services) = &agent.config.services {
        state.own.pod_sources = match &services.pod_detection {
            PodDetection::Pools => PodSources::Ranges(pools),
            PodDetection::NodeCidr => {
                PodSources::Ranges(node.map(|node| node.pod_cidrs.clone()).unwrap_or_default())
            }
            PodDetection::Given(sources) => sources.clone(),
        };
        state.dataplane.configure_services(&ServiceSettings {
            pod_sources: state.own.pod_sources.clone(),
            masquerade_all: services.masquerade_all,
            ranges: state.own.service_ranges.clone(),
            hidden: hidden.clone(),
        });
        let zone = node.and_then(|node| node.labels.get(ZONE_LABEL).cloned());
        state.services.set_node(NodeView {
            name: agent.name().to_owned(),
            zone,
            node_port_addresses: addresses.clone(),
        });
    }
    state.own.port_addresses = addresses;
    if let Some(pods) = agent.pods() {
        plan_network(agent, pods, state, hidden);
    }
}

fn plan_network(agent: &Agent, pods: &PodsConfig, state: &mut State, hidden: Vec<Hidden>) {
    let addresses: Vec<_> = state
        .own
        .cluster
        .iter()
        .flat_map(Choice::addresses)
        .cloned()
        .collect();
    let published = state.own.published();
    let site = Site {
        addresses: &published,
        encapsulation: pods.encapsulation,
    };
    let link_mtus = addresses.iter().map(|own| carrying_mtu(&state.host, own));
    state.own.mtu = (pods.mtu).unwrap_or_else(|| site.pod_mtu(link_mtus.min().unwrap_or(1500)));
    let cannot_tunnel = addresses
        .iter()
        .any(|own| Some(own.address()) == site.tunnel_end() && own.is_on_no_wire());
    if std::mem::replace(&mut state.own.cannot_tunnel, cannot_tunnel) != cannot_tunnel {
        state.dirty_peers.extend(state.nodes.keys().cloned());
    }
    let own_blocks = state
        .blocks
        .of_node(agent.name())
        .filter(|block| block.loan.is_none())
        .map(|block| block.cidr);
    state.policy.set_dns_address(state.own.dns);
    state.dataplane.configure_network(Network {
        node: agent.name().to_owned(),
        addresses,
        tunnel_end: site.tunnel_end(),
        tunnel_checksum_offload: pods.tunnel_checksum_offload,
        pod_mtu: state.own.mtu,
        pools: state
            .pools
            .iter()
            .map(|pool| (pool.cidr, pool.nat_outgoing))
            .collect(),
        own_blocks: own_blocks
            .filter(|block| !state.own.avoid.iter().any(|range| overlap(*range, *block)))
            .collect(),
        service_ranges: state.own.service_ranges.clone(),
        port_addresses: state.own.port_addresses.clone(),
        hidden,
        dns: state.own.dns,
    });
}

pub fn dns_of(agent: &Agent, state: &State) -> Option<(IpAddr, String)> {
    state
        .own
        .dns
        .zip(agent.pods()?.dns.as_ref().map(|dns| dns.domain.clone()))
}

pub fn report(agent: &Agent) -> Report {
    let state = agent.state();
    Report {
        node: agent.name().to_owned(),
        cluster_address: state.own.cluster.clone(),
        public_address: state.own.public.clone(),
        node_port_addresses: state.own.port_addresses.clone(),
        mtu: state.own.mtu,
        enforces_policy: agent.pods().is_some_and(|pods| pods.policy),
        masquerades_all: agent
            .config
            .services
            .as_ref()
            .is_some_and(|services| services.masquerade_all),
        commit_failed: !agent.status.is_alive(),
        dns: dns_of(agent, &state),
        leases: state
            .leases
            .iter()
            .map(|(_, lease)| lease.clone())
            .collect(),
        findings: agent.status.findings(),
    }
}
