//! The rules that kube-proxy left behind.

use marline_netlink::Error;
use marline_netlink::nftables::{Batch, Nftables, RuleInfo, TableId, Verdict};

/// The kubelet's own chains have the same prefix.
fn is_kube_proxy_chain(name: &str) -> bool {
    let whole = [
        "SERVICES",
        "EXTERNAL-SERVICES",
        "NODEPORTS",
        "POSTROUTING",
        "FORWARD",
        "MARK-MASQ",
        "PROXY-FIREWALL",
        "PROXY-CANARY",
    ];
    name.strip_prefix("KUBE-").is_some_and(|rest| {
        whole.contains(&rest)
            || ["SVC-", "SVL-", "SEP-", "EXT-", "FW-", "XLB-"]
                .iter()
                .any(|prefix| rest.starts_with(prefix))
    })
}

pub fn is_present(kernel: &mut Nftables) -> Result<bool, Error> {
    let mut found = !legacy_cleanup_commands().is_empty();
    for table in kernel.tables()? {
        found |= table.name == "kube-proxy"
            || table.name == "nat"
                && kernel
                    .chains(&table)?
                    .iter()
                    .any(|chain| is_kube_proxy_chain(&chain.name));
    }
    Ok(found)
}

/// Removes what kube-proxy's nftables and iptables-nft modes wrote. Returns the tables touched.
pub fn remove_rules(kernel: &mut Nftables) -> Result<Vec<TableId>, Error> {
    let mut touched = Vec::new();
    for table in kernel
        .tables()?
        .into_iter()
        .filter(|table| table.ip_family().is_some())
    {
        let mut batch = Batch::default();
        if table.name == "kube-proxy" {
            batch.delete_table(&table);
        } else if matches!(table.name.as_str(), "nat" | "filter" | "mangle") {
            let chains: Vec<_> = kernel
                .chains(&table)?
                .into_iter()
                .map(|chain| chain.name)
                .filter(|name| is_kube_proxy_chain(name))
                .collect();
            let enters = |rule: &RuleInfo| {
                !is_kube_proxy_chain(&rule.chain)
                    && rule
                        .verdict
                        .as_ref()
                        .and_then(Verdict::chain)
                        .is_some_and(|next| is_kube_proxy_chain(next))
            };
            let rules = if chains.is_empty() {
                Vec::new()
            } else {
                kernel.rules(&table)?
            };
            // The hostPort plugin jumps to KUBE-MARK-MASQ, and then needs it and what acts on the
            // mark.
            let shared = rules
                .iter()
                .any(|rule| enters(rule) && rule.chain.starts_with("CNI-"));
            let stays =
                |name: &str| shared && matches!(name, "KUBE-MARK-MASQ" | "KUBE-POSTROUTING");
            for rule in rules.iter().filter(|rule| {
                enters(rule)
                    && !rule
                        .verdict
                        .as_ref()
                        .and_then(Verdict::chain)
                        .is_some_and(|next| stays(next))
            }) {
                batch.delete_rule(&table, &rule.chain, rule.handle);
            }
            for step in [Batch::flush_chain, Batch::delete_chain] {
                for chain in chains.iter().filter(|chain| !stays(chain)) {
                    step(&mut batch, &table, chain);
                    batch.may_split();
                }
            }
        }
        if !batch.is_empty() {
            kernel.commit(batch)?;
            touched.push(table);
        }
    }
    Ok(touched)
}

/// The commands that remove kube-proxy's iptables-legacy rules, if that back end has a NAT table.
/// Those rules cannot be read or changed over netlink.
pub fn legacy_cleanup_commands() -> Vec<String> {
    let in_use = |file: &str| {
        std::fs::read_to_string(format!("/proc/thread-self/net/{file}"))
            .is_ok_and(|names| names.lines().any(|name| name == "nat"))
    };
    let tools = [
        ("ip_tables_names", "iptables-legacy"),
        ("ip6_tables_names", "ip6tables-legacy"),
    ];
    let own = "SERVICES|EXTERNAL-|NODEPORTS|FORWARD|PROXY-|SV[CL]-|SEP-|EXT-|FW-";
    // As in `remove_rules`, two chains stay while the hostPort plugin uses them.
    let command = |tool: &str| {
        let shared = format!(
            "$({tool}-save | grep -q '^-A CNI-.*KUBE-MARK-MASQ' || echo '|MARK-MASQ|POSTROUTING')"
        );
        format!("{tool}-save | grep -Ev \"KUBE-({own}{shared})\" | {tool}-restore")
    };
    tools
        .into_iter()
        .filter(|(file, _)| in_use(file))
        .map(|(_, tool)| command(tool))
        .collect()
}
