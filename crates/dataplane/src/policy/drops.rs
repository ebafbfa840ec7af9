//! Reads how many packets NetworkPolicy has dropped.

use marline_model::net::{IpFamily, POLICY_TABLE};
use marline_model::policy::Direction;
use marline_netlink::Error;
use marline_netlink::nftables::{Nftables, TableId};

use super::base_chains::denied_chain;
use crate::nftables::kernel_family;

#[derive(Debug, Default)]
pub struct Drops {
    ingress: u64,
    egress: u64,
}

impl Drops {
    pub fn of(&self, direction: Direction) -> u64 {
        match direction {
            Direction::Ingress => self.ingress,
            Direction::Egress => self.egress,
        }
    }
}

/// The counters start again whenever a resync writes the table's rules anew.
pub fn read_drops(kernel: &mut Nftables) -> Result<Drops, Error> {
    let (ingress, egress) = (
        denied_chain(Direction::Ingress),
        denied_chain(Direction::Egress),
    );
    let mut drops = Drops::default();
    for family in IpFamily::BOTH.map(kernel_family) {
        for rule in kernel.rules(&TableId::new(family, POLICY_TABLE))? {
            if rule.chain == ingress {
                drops.ingress += rule.packets;
            } else if rule.chain == egress {
                drops.egress += rule.packets;
            }
        }
    }
    Ok(drops)
}
