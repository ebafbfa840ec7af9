//! The result of ADD.

use std::net::IpAddr;

use ipnet::IpNet;
use marline_netlink::route::Link;
use serde_json::{Value, json};

use super::config::Config;
use super::spec::Version;
use crate::veth::default_route;

/// What earlier plugins of the chain reported, with ours added.
pub struct AddResult {
    json: Value,
    version: Version,
}

impl AddResult {
    pub fn new(config: &Config, version: Version) -> Self {
        let json = config.prev_result.clone().unwrap_or_default().into();
        AddResult { json, version }
    }

    pub fn into_json(self) -> Value {
        self.json
    }

    /// Returns the item's index.
    fn push(&mut self, list: &str, item: Value) -> usize {
        let mut items = self.json[list].as_array().cloned().unwrap_or_default();
        items.push(item);
        let index = items.len() - 1;
        self.json[list] = items.into();
        index
    }

    /// Returns the index by which an address refers to the interface.
    pub fn add_interface(&mut self, link: &Link, mtu: u32, sandbox: Option<&str>) -> usize {
        let mut interface = json!({
            "name": link.name,
            "mac": link.mac.unwrap_or_default().map(|byte| format!("{byte:02x}")).join(":"),
        });
        if let Some(sandbox) = sandbox {
            interface["sandbox"] = sandbox.into();
        }
        if self.version >= Version::V1_1_0 {
            interface["mtu"] = mtu.into();
        }
        self.push("interfaces", interface)
    }

    pub fn add_address(&mut self, address: IpNet, gateway: Option<IpAddr>, interface: usize) {
        let mut entry = json!({"address": address, "interface": interface});
        if let Some(gateway) = gateway {
            entry["gateway"] = json!(gateway);
            let route = json!({"dst": default_route(gateway), "gw": gateway});
            self.push("routes", route);
        }
        if self.version < Version::V1_0_0 {
            entry["version"] = if address.addr().is_ipv4() { "4" } else { "6" }.into();
        }
        self.push("ips", entry);
    }
}
