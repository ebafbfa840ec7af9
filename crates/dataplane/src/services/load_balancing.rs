//! Picks one of a frontend's endpoints at random.
//!
//! A verdict map sends a frontend with N endpoints to the chain `pick-N`. That draws a slot number
//! below N, and looks up the frontend and the slot in the endpoint map.

use marline_netlink::nftables::Field::{self, Destination, Port, Random};
use marline_netlink::nftables::{Rule, Set, SetKind, Verdict};

use crate::nftables::Table;
use crate::nftables::keys::FRONTEND;
use crate::nftables::rules::goto;

const FRONTEND_AND_SLOT: &[Field] = &[Destination, Field::Protocol, Port, Random(1)];

/// The maps and chains that serve one kind of client.
pub struct EndpointMaps {
    pub verdicts: Set,
    pub endpoints: Set,
    chain_prefix: &'static str,
    /// The chains for up to this many endpoints always exist. The kernel walks the whole endpoint
    /// map when a new rule binds to it, so the common chains are made while the map is empty.
    pub permanent_chains: u32,
}

/// For every client that `EXTERNAL_MAPS` does not take.
pub static MAIN_MAPS: EndpointMaps = EndpointMaps {
    verdicts: Set::new("services", FRONTEND, SetKind::VerdictMap),
    endpoints: Set::new("endpoints", FRONTEND_AND_SLOT, SetKind::DnatMap),
    chain_prefix: "pick",
    permanent_chains: 16,
};

/// For clients outside the cluster, under `externalTrafficPolicy: Local`.
pub static EXTERNAL_MAPS: EndpointMaps = EndpointMaps {
    verdicts: Set::new("outside-services", FRONTEND, SetKind::VerdictMap),
    endpoints: Set::new("outside-endpoints", FRONTEND_AND_SLOT, SetKind::DnatMap),
    chain_prefix: "outside-pick",
    permanent_chains: 1,
};

impl EndpointMaps {
    pub fn add_to(&self, table: &mut Table) {
        table.add_set(&self.verdicts);
        table.add_set(&self.endpoints);
        for count in 1..=self.permanent_chains {
            table.set_chain(&self.pick_chain(count), None, self.pick_rules(table, count));
        }
    }

    pub fn pick_chain(&self, endpoints: u32) -> String {
        format!("{}-{endpoints}", self.chain_prefix)
    }

    /// A packet can read its verdict just before a commit shrinks the frontend, and then draw a
    /// slot that is gone. The second rule sends it to the first slot, which goes last.
    pub fn pick_rules(&self, table: &Table, endpoints: u32) -> Vec<Rule> {
        let key = [Destination, Field::Protocol, Port, Random(endpoints)];
        let fallback = if endpoints == 1 {
            Verdict::Drop
        } else {
            goto(&self.pick_chain(1))
        };
        vec![
            table.rule().dnat_from(&key, &self.endpoints),
            table.rule().then(fallback),
        ]
    }
}
