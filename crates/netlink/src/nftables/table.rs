//! The identity of a table.

use crate::Family;
use crate::uapi::netfilter::*;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TableId {
    /// One of the kernel's `NFPROTO_*` numbers.
    pub(super) family: u8,
    pub name: String,
}

impl TableId {
    pub fn new(family: Family, name: &str) -> Self {
        Self {
            family: family as u8,
            name: name.into(),
        }
    }

    /// `None` for `inet`, `bridge` and the other families that are not one IP version.
    pub fn ip_family(&self) -> Option<Family> {
        Family::from_number(self.family)
    }

    /// Whether its chains see packets of `family`.
    pub fn covers(&self, family: Family) -> bool {
        self.family == NFPROTO_INET || self.family == family as u8
    }
}

impl std::fmt::Display for TableId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let family = match self.family {
            NFPROTO_INET => "inet",
            NFPROTO_IPV4 => "ip",
            NFPROTO_ARP => "arp",
            NFPROTO_NETDEV => "netdev",
            NFPROTO_BRIDGE => "bridge",
            NFPROTO_IPV6 => "ip6",
            _ => "unknown",
        };
        write!(f, "{family} {}", self.name)
    }
}
