//! Why the kubelet reported the address that it did.

use marline_model::node::address::kubelet::{Flags, choose};
use marline_model::objects::Node;

use crate::evidence::Inspection;

pub fn describe_choice(name: &str, node: &Node, inspection: Option<&Inspection>) -> String {
    let explained = inspection.and_then(|inspection| by_its_flags(name, node, inspection));
    explained.unwrap_or_else(|| match node.internal_ips.first() {
        Some(reported) => format!("reported {reported}; its flags were not inspected"),
        None => "has reported no address".to_owned(),
    })
}

/// Repeats the kubelet's choice on the inspected host. `None` if that explains nothing.
fn by_its_flags(name: &str, node: &Node, inspection: &Inspection) -> Option<String> {
    let kubelet = &inspection.kubelet;
    let flags = Flags {
        node_ip: &kubelet.node_ip,
        node_name: name,
        resolved: &kubelet.resolved,
    };
    let choice = choose(&inspection.host, &flags);
    if node.is_registered_by_marline {
        return Some(match choice {
            Ok((address, rule)) => format!("there is none; it would pick {address}: {rule}"),
            Err(error) => format!("there is none; otherwise {error}"),
        });
    }
    if kubelet.external_provider {
        let text = "leaves the addresses to others: it runs with --cloud-provider=external";
        return Some(text.to_owned());
    }
    let (address, rule) = choice.ok()?;
    let reported = *node.internal_ips.first()?;
    if address == reported {
        Some(format!("reported {reported}: {rule}"))
    } else if kubelet.running {
        Some(format!(
            "reported {reported}, but would now pick {address}: {rule}"
        ))
    } else {
        None
    }
}
