//! Works out the path to each peer whose Node or blocks have changed.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::path::{Path, Site, path};
use super::peer::Peer;
use super::public_link::{OffLinkRange, off_link_range};
use crate::finding::{Code, Finding, Findings, Topic};
use crate::ipam::{self, Ipam};
use crate::net::{Encapsulation, IpFamily};
use crate::node::{Network, NodePlan};
use crate::objects::Nodes;

#[derive(Debug, Default)]
pub struct Update {
    /// By the node's name.
    pub peers: Vec<(String, Option<Peer>)>,
    /// The whole list, if it has changed.
    pub off_link_ranges: Option<Vec<OffLinkRange>>,
}

/// What about this node bears on the path to every peer.
#[derive(Default, PartialEq)]
struct Origin {
    addresses: Vec<IpNet>,
    reserved: Vec<IpNet>,
    cannot_tunnel: bool,
}

pub struct Planner {
    own_name: String,
    encapsulation: Encapsulation,
    origin: Origin,
    dirty_peers: BTreeSet<String>,
    /// The peers whose pods are left to the host's own routes.
    underlay_peers: HashSet<String>,
    /// As they would be if marline routed every block itself.
    possible_off_link_ranges: Vec<OffLinkRange>,
    off_link_ranges: Vec<OffLinkRange>,
}

impl Planner {
    pub fn new(own_name: &str, encapsulation: Encapsulation) -> Self {
        Planner {
            own_name: own_name.to_owned(),
            encapsulation,
            origin: Origin::default(),
            dirty_peers: BTreeSet::new(),
            underlay_peers: HashSet::new(),
            possible_off_link_ranges: Vec::new(),
            off_link_ranges: Vec::new(),
        }
    }

    pub fn observe(&mut self, nodes: &BTreeSet<String>, ipam: &ipam::Changes) {
        self.dirty_peers
            .extend(nodes.union(&ipam.blocks_of).cloned());
    }

    pub fn follow_node(&mut self, node: &NodePlan, nodes: &Nodes, ipam: &Ipam) {
        let origin = Origin {
            addresses: node.addresses.published(),
            reserved: node.reserved.clone(),
            cannot_tunnel: node.network.as_ref().is_some_and(Network::cannot_tunnel),
        };
        if self.origin != origin {
            self.origin = origin;
            self.dirty_peers.extend(nodes.names().cloned());
        }
        let ranges = ipam
            .pools()
            .iter()
            .filter_map(|it| off_link_range(node, it));
        self.possible_off_link_ranges = ranges.collect();
    }

    /// `None` if there is no such Node.
    pub fn peer(&self, name: &str, own: &NodePlan, nodes: &Nodes, ipam: &Ipam) -> Option<Peer> {
        let node = nodes.get(name)?;
        let here = Site {
            addresses: &self.origin.addresses,
            encapsulation: self.encapsulation,
        };
        let there = Site {
            addresses: &node.published,
            encapsulation: node.encapsulation,
        };
        let path_to = |address: IpAddr| path(here, there, IpFamily::of(address));
        let addresses = node.published.iter().map(IpNet::addr);
        let blocks = ipam.blocks().of_node(name);
        let blocks = blocks.filter(|block| block.is_routed() && !own.is_reserved(block.cidr));
        Some(Peer {
            addresses: addresses.map(|it| (it, path_to(it))).collect(),
            blocks: blocks
                .map(|it| (it.cidr, path_to(it.cidr.addr())))
                .collect(),
        })
    }

    pub fn take_update(
        &mut self,
        own: &NodePlan,
        nodes: &Nodes,
        ipam: &Ipam,
        findings: &mut Findings,
    ) -> Update {
        let mut peers = Vec::new();
        self.dirty_peers.remove(&self.own_name);
        for name in std::mem::take(&mut self.dirty_peers) {
            let peer = self.peer(&name, own, nodes, ipam);
            let mut paths = peer.iter().flat_map(|peer| &peer.blocks).map(|(_, it)| it);
            let finding = paths.clone().find_map(|path| self.unreachable(&name, path));
            findings.set(Topic::Peer(name.clone()), finding);
            if paths.any(|path| *path == Path::Underlay) {
                self.underlay_peers.insert(name.clone());
            } else {
                self.underlay_peers.remove(&name);
            }
            peers.push((name, peer));
        }
        Update {
            peers,
            off_link_ranges: self.take_off_link_ranges(),
        }
    }

    fn unreachable(&self, peer: &str, path: &Path) -> Option<Finding> {
        let why = match path {
            Path::Unreachable(why) => why,
            Path::Tunnel { .. } if self.origin.cannot_tunnel => {
                "the tunnel needs the address of a link that leads there; name one with \
                 --cluster-network, or use --encapsulation none"
            }
            _ => return None,
        };
        Some(Finding::error(
            Code::PeerUnreachable,
            format!("the pods of node {peer} cannot be reached: {why}"),
            format!("See `marline explain node` on {peer}."),
        ))
    }

    /// Where the host's own routes lead to some pods, they may do so through the public link.
    fn take_off_link_ranges(&mut self) -> Option<Vec<OffLinkRange>> {
        let routes_all =
            self.encapsulation != Encapsulation::None && self.underlay_peers.is_empty();
        let wanted: &[_] = if routes_all {
            &self.possible_off_link_ranges
        } else {
            &[]
        };
        if self.off_link_ranges == wanted {
            return None;
        }
        self.off_link_ranges = wanted.to_vec();
        Some(wanted.to_vec())
    }
}
