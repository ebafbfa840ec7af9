//! Tries the kernel's features that would otherwise be missed only when the first pod needs them.

use std::net::Ipv4Addr;

use marline_model::net::TUNNEL_PORT;
use marline_netlink::conntrack::Conntrack;
use marline_netlink::namespace::NetNamespace;
use marline_netlink::nftables::{Batch, Nftables, Rule, TableId};
use marline_netlink::route::{Routing, Vxlan};
use marline_netlink::{Error, Family};

use marline_model::net::TUNNEL_ID;

/// What every role needs. The rest of nftables is tried by the first commit.
pub fn check_netfilter() -> Result<(), Error> {
    Nftables::open()?.generation()?;
    Conntrack::open()?.check()
}

/// Works in a namespace of its own, and passes if the process may not make one.
pub fn check_for_pods(tunnel: bool) -> Result<(), Error> {
    let Ok(scratch) = NetNamespace::create() else {
        return Ok(());
    };
    let attempt = || {
        let (mut routing, table) = (Routing::open()?, TableId::new(Family::V4, "trial"));
        let parent = routing.add_veth("near", None, "far", &scratch)?.index;
        if tunnel {
            let local = Ipv4Addr::new(192, 0, 2, 1).into();
            let vxlan = Vxlan {
                id: TUNNEL_ID,
                port: TUNNEL_PORT,
                local,
                parent,
            };
            routing.add_vxlan("tunnel", [2; 6], vxlan)?;
        }
        let mut batch = Batch::default();
        batch.add_table(&table);
        batch.add_chain(&table, "counter", None);
        batch.add_rule(&table, "counter", &Rule::new(Family::V4).counter());
        Nftables::open()?.commit(batch)
    };
    scratch.run(attempt).unwrap_or(Ok(()))
}
