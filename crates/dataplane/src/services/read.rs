//! Reads back what the Service table in the kernel does.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use marline_model::net::{IpFamily, SERVICES_TABLE};
use marline_model::services::Frontend;
use marline_netlink::Error;
use marline_netlink::nftables::{Nftables, TableId, Value};

use super::dnat::DISPATCH;
use super::load_balancing::MAIN_MAPS;
use crate::nftables::kernel_family;
use crate::nftables::keys::read_frontend;

/// The frontends that the kernel has a verdict for, each with the endpoints that it picks from.
pub fn read_frontends(
    kernel: &mut Nftables,
) -> Result<HashMap<Frontend, HashSet<SocketAddr>>, Error> {
    let tables = kernel.tables()?;
    let mut found = HashMap::new();
    for family in IpFamily::BOTH.map(kernel_family) {
        let table = TableId::new(family, SERVICES_TABLE);
        if !tables.contains(&table) || !has_dispatch_rules(kernel, &table)? {
            continue;
        }
        for (key, _) in kernel.elements(&table, &MAIN_MAPS.verdicts.name)? {
            if let Some(frontend) = read_frontend(key.reader(family)) {
                found.insert(frontend, HashSet::new());
            }
        }
        for (key, value) in kernel.elements(&table, &MAIN_MAPS.endpoints.name)? {
            let frontend = read_frontend(key.reader(family));
            let endpoints = frontend.and_then(|frontend| found.get_mut(&frontend));
            let endpoint = match value {
                Value::Data(data) => data.reader(family).target(),
                _ => None,
            };
            if let (Some(endpoints), Some(endpoint)) = (endpoints, endpoint) {
                endpoints.insert(endpoint);
            }
        }
    }
    Ok(found)
}

/// `nft flush table` removes the rules and leaves the maps, which then serve no one.
fn has_dispatch_rules(kernel: &mut Nftables, table: &TableId) -> Result<bool, Error> {
    let rules = kernel.rules(table)?;
    Ok(rules.iter().any(|rule| rule.chain == DISPATCH))
}
