//! Other nodes and their blocks, and the paths to them.

use std::time::Instant;

use ipnet::IpNet;
use marline_model::finding::{Code, Finding};
use marline_model::ipam::pool::{Block, Pool};
use marline_model::net::Encapsulation;
use marline_model::net::{IpFamily, overlap};
use marline_model::objects::Node;
use marline_model::routing::{Path, Peer, Site, path};

use crate::{Agent, State};
use marline_model::config::PodsConfig;

pub fn set_node(agent: &Agent, state: &mut State, name: &str, mut node: Option<Node>) {
    let is_own = name == agent.name();
    if let Some(peer) = node.as_mut().filter(|_| !is_own) {
        peer.labels.clear();
    }
    let old = state.nodes.remove(name);
    if old != node {
        state.node_dirty |= is_own || state.own.contested;
        state.dirty_peers.insert(name.to_owned());
        if let Some(pods) = agent.pods().filter(|pods| pods.node_cidr) {
            follow_pod_cidrs(agent, pods, state, name, old.as_ref(), node.as_ref());
        }
        if is_own {
            agent.chores.notify_one();
        }
    }
    state.nodes.extend(node.map(|node| (name.to_owned(), node)));
}

/// A Node's `podCIDRs` stand in for blocks. The pool is `--pod-cidr` if that holds them, and
/// otherwise the smallest range that does.
fn follow_pod_cidrs(
    agent: &Agent,
    pods: &PodsConfig,
    state: &mut State,
    name: &str,
    old: Option<&Node>,
    new: Option<&Node>,
) {
    for range in old.iter().flat_map(|node| &node.pod_cidrs) {
        // After a gap in the watch, the range's next owner comes before the last one's deletion.
        if state
            .blocks
            .get(*range)
            .is_some_and(|block| block.node == name)
        {
            set_block(agent, state, *range, None);
        }
    }
    for (node, range) in new
        .iter()
        .flat_map(|node| node.pod_cidrs.iter().map(move |range| (node, *range)))
    {
        let family = IpFamily::of(range.addr());
        let pool = format!("podCIDRs-{family}");
        let block = Block {
            cidr: range,
            pool: pool.clone(),
            node: name.to_owned(),
            node_uid: node.uid.clone(),
            loan: None,
            offer: None,
            uid: String::new(),
            version: String::new(),
        };
        set_block(agent, state, range, Some(block));
        let so_far = state
            .pools
            .iter()
            .map(|pool| pool.cidr)
            .chain(
                pods.pod_ranges
                    .iter()
                    .copied()
                    .filter(|given| given.contains(&range)),
            )
            .find(|known| family.holds(known.addr()));
        let whole = std::iter::successors(Some(so_far.unwrap_or(range)), IpNet::supernet)
            .find(|whole| whole.contains(&range))
            .unwrap_or(range);
        if !state.pools.iter().any(|pool| pool.cidr == whole) {
            state.pools.retain(|other| other.name != pool);
            state.pools.push(Pool::new(&pool, whole));
            state.node_dirty = true;
        }
    }
}

pub fn set_block(agent: &Agent, state: &mut State, range: IpNet, block: Option<Block>) {
    state.releasing.remove(&range);
    let old = state.blocks.set(range, block.clone());
    for block in old.into_iter().chain(block) {
        state.node_dirty |= block.node == agent.name();
        if block.node == agent.name() || block.loan.is_some() {
            agent.chores.notify_one();
        }
        state.dirty_peers.insert(block.node);
    }
}

/// A packet for a block that has no route would follow the default route out of the public link.
/// That is left alone wherever it may be the intended way.
fn guard_public_link(pods: &PodsConfig, state: &mut State) {
    let own = &state.own;
    let routes_all = pods.encapsulation != Encapsulation::None && state.underlay_peers.is_empty();
    let guard = |pool: &Pool| {
        let cluster = own.cluster.as_ref()?.carrier(pool.family());
        let link = &own.public.as_ref()?.carrier(pool.family()).link;
        let is_separate = cluster.link != *link && !cluster.is_on_no_wire();
        let holds_node = (own.port_addresses.iter()).any(|address| pool.cidr.contains(address));
        // A disabled pool may stand for another network, to which nothing is to be masqueraded.
        (routes_all && is_separate && !holds_node && !pool.disabled)
            .then_some((pool.cidr, link.as_str()))
    };
    let ranges: Vec<_> = state.pools.iter().filter_map(guard).collect();
    state.dataplane.keep_off_links(&ranges);
}

pub fn plan(agent: &Agent, pods: &PodsConfig, state: &mut State, node_changed: bool) {
    let had_underlay = !state.underlay_peers.is_empty();
    let addresses = state.own.published();
    let own = Site {
        addresses: &addresses,
        encapsulation: pods.encapsulation,
    };
    for name in std::mem::take(&mut state.dirty_peers)
        .into_iter()
        .filter(|name| name != agent.name())
    {
        let node = state.nodes.get(&name);
        if node.is_some() || state.blocks.of_node(&name).next().is_none() {
            state.absent.remove(&name);
        } else {
            // Each agent waits a different time, so that as a rule only one of them acts.
            state.absent.entry(name.clone()).or_insert_with(|| {
                Instant::now() + pods.block_grace.mul_f64(1.0 + fastrand::f64())
            });
            agent.chores.notify_one();
        }
        let peer = node.map(|node| {
            let way = |address| {
                path(
                    own,
                    Site {
                        addresses: &node.published,
                        encapsulation: node.encapsulation,
                    },
                    IpFamily::of(address),
                )
            };
            // A block that covers one of the host's networks would cut the host off from it.
            let harmless = |block: &&Block| {
                !state
                    .own
                    .avoid
                    .iter()
                    .any(|range| overlap(*range, block.cidr))
            };
            let blocks = state
                .blocks
                .of_node(&name)
                .filter(|block| block.is_routed())
                .filter(harmless);
            Peer {
                addresses: node
                    .published
                    .iter()
                    .map(|net| (net.addr(), way(net.addr())))
                    .collect(),
                blocks: blocks
                    .map(|block| (block.cidr, way(block.cidr.addr())))
                    .collect(),
            }
        });
        let trouble = peer
            .iter()
            .flat_map(|peer| &peer.blocks)
            .find_map(|(_, path)| match path {
                Path::Unreachable(why) => Some(*why),
                Path::Tunnel { .. } if state.own.cannot_tunnel => Some(
                    "the tunnel needs the address of a link that leads there; name one with \
                     --cluster-network, or use --encapsulation none",
                ),
                _ => None,
            });
        let finding = |why| {
            Finding::error(
                Code::PeerUnreachable,
                format!("the pods of node {name} cannot be reached: {why}"),
                format!("See `marline explain node` on {name}."),
            )
        };
        agent
            .status
            .set_findings(&format!("peer {name}"), trouble.map(finding));
        let mut paths = peer.iter().flat_map(|peer| &peer.blocks);
        if paths.any(|(_, path)| *path == Path::Underlay) {
            state.underlay_peers.insert(name.clone());
        } else {
            state.underlay_peers.remove(&name);
        }
        state.dataplane.set_peer(&name, peer);
    }
    let has_underlay = !state.underlay_peers.is_empty();
    if node_changed || has_underlay != had_underlay {
        guard_public_link(pods, state);
    }
}
