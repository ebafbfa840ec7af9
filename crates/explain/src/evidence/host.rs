//! Reads what this machine's kernel, agent and processes show.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use marline_dataplane::{host, kube_proxy, read_frontends};
use marline_model::net::Protocol;
use marline_netlink::Error;
use marline_netlink::nftables::Nftables;

use super::inspection::Inspection;
use super::{kubelet, sockets};

pub fn inspect_host(state_dir: &Path, host_name: &str) -> Result<Inspection, Error> {
    let mut inspection = Inspection {
        report: marline_cni::protocol::report(state_dir).ok(),
        host: host::read_host()?,
        routes: host::read_routes()?,
        not_forwarded: host::not_forwarded(),
        kubelet: kubelet::read(host_name),
        listeners: read_listeners(),
        ..Inspection::default()
    };
    // Only root may read the ruleset.
    if let Ok(mut kernel) = Nftables::open()
        && let Ok(frontends) = read_service_rules(&mut kernel)
    {
        inspection.frontends = Some(frontends);
        inspection.has_kube_proxy = kube_proxy::is_present(&mut kernel)?;
        inspection.firewalls = marline_firewall::read(&mut kernel)?;
    }
    Ok(inspection)
}

fn read_service_rules(kernel: &mut Nftables) -> Result<BTreeMap<String, Vec<SocketAddr>>, Error> {
    let mut rules = BTreeMap::new();
    for (frontend, endpoints) in read_frontends(kernel)? {
        let in_order = BTreeSet::from_iter(endpoints);
        rules.insert(frontend.to_string(), Vec::from_iter(in_order));
    }
    Ok(rules)
}

fn read_listeners() -> HashMap<IpAddr, Vec<(Protocol, SocketAddr)>> {
    let mut by_address = HashMap::new();
    for net in sockets::namespaces() {
        let mut listeners = Vec::new();
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let bound = sockets::listeners(&net, protocol);
            listeners.extend(bound.into_iter().map(|socket| (protocol, socket)));
        }
        for address in sockets::local_addresses(&net) {
            by_address.insert(address, listeners.clone());
        }
    }
    by_address
}
