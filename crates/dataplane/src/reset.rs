//! Removes what marline put into the kernel.

use marline_model::net::{POD_LINK_PREFIX, ROUTE_OWNER, TUNNEL_LINK};
use marline_netlink::Error;
use marline_netlink::nftables::{Batch, Nftables};
use marline_netlink::route::Routing;

use crate::fast_path;
use crate::hooks::{SERVICES_TABLE, TABLES};

fn remove_tables(names: &[&str]) -> Result<Vec<String>, Error> {
    let (mut kernel, mut batch) = (Nftables::open()?, Batch::default());
    let mut tables = kernel.tables()?;
    tables.retain(|table| table.ip_family().is_some() && names.contains(&table.name.as_str()));
    tables.iter().for_each(|table| batch.delete_table(table));
    kernel.commit(batch)?;
    Ok(tables
        .iter()
        .map(|table| format!("nftables table {table}"))
        .collect())
}

/// Returns what was removed.
pub fn remove_services() -> Result<Vec<String>, Error> {
    remove_tables(&[SERVICES_TABLE])
}

/// Links go first, so that no pod is ever connected without its policy.
pub fn remove_everything() -> Result<Vec<String>, Error> {
    let (mut routing, mut removed) = (Routing::open()?, Vec::new());
    let is_pod_link = |name: &str| {
        name.strip_prefix(POD_LINK_PREFIX)
            .is_some_and(|id| id.len() == 12 && id.chars().all(|c| c.is_ascii_hexdigit()))
    };
    for link in routing
        .links()?
        .into_iter()
        .filter(|link| link.name == TUNNEL_LINK || is_pod_link(&link.name))
    {
        routing.delete_link(&link.name)?;
        removed.push(format!("link {}", link.name));
    }
    for link in fast_path::remove(&mut routing)? {
        removed.push(format!("eBPF programs on link {link}"));
    }
    for route in routing
        .routes()?
        .iter()
        .filter(|route| route.protocol == ROUTE_OWNER)
    {
        routing.delete_route(route)?;
        removed.push(format!("route to {}", route.destination));
    }
    for rule in routing
        .source_rules()?
        .iter()
        .filter(|rule| rule.protocol == ROUTE_OWNER)
    {
        routing.delete_source_rule(rule)?;
        removed.push(format!("routing rule for {}", rule.source));
    }
    removed.extend(remove_tables(&TABLES)?);
    Ok(removed)
}
