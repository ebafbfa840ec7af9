//! Another node, as this one routes to it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::path::Path;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Peer {
    pub addresses: Vec<(IpAddr, Path)>,
    pub blocks: Vec<(IpNet, Path)>,
}

impl Peer {
    pub fn tunnel_end(&self) -> Option<IpAddr> {
        let mut paths = self
            .addresses
            .iter()
            .map(|(_, path)| path)
            .chain(self.blocks.iter().map(|(_, path)| path));
        paths.find_map(|path| {
            if let Path::Tunnel { remote } = path {
                Some(*remote)
            } else {
                None
            }
        })
    }
}
