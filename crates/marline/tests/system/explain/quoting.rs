//! Names that other software chose, in printed commands and on a terminal.

use marline_testbed::cluster::Cluster;
use marline_testbed::{Run, World, eventually};
use serde_json::json;

use super::case::command_in;

tests! {
    "" => [
        the_fix_for_an_oddly_named_firewall_does_only_what_it_says,
        control_characters_in_a_name_never_reach_a_terminal,
    ],
}

const CODE: &str = "foreign-firewall-drop";

/// Makes chains that drop all that is forwarded, and the pods' DNS queries.
fn build_wall(cluster: &Cluster, table: &str, chain: &str) {
    let base = |name: &str, hook, policy| {
        json!({"add": {"chain": {
            "family": "inet", "table": table, "name": name,
            "type": "filter", "hook": hook, "prio": 10, "policy": policy,
        }}})
    };
    let port = json!({"payload": {"protocol": "udp", "field": "dport"}});
    let script = json!({"nftables": [
        {"add": {"table": {"family": "inet", "name": table}}},
        base(chain, "forward", "drop"),
        base("in", "input", "accept"),
        {"add": {"rule": {"family": "inet", "table": table, "chain": "in", "expr": [
            {"match": {"left": port, "op": "==", "right": 53}},
            {"drop": null},
        ]}}},
    ]});
    let file = cluster.world.write("wall.json", script.to_string());
    cluster.sh(0, &format!("nft -j -f {file}"));
}

fn the_fix_for_an_oddly_named_firewall_does_only_what_it_says(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let _pod = cluster.pod(0, "client", "");
    cluster.sh(0, "nft add table inet bystander");
    for (table, chain) in [
        ("t$(touch ran)", "pass"),
        ("wall", "pass accept; delete table inet bystander #"),
        ("a'b`touch ran`\\", "\"\u{1b}[2J\n\u{9b}"),
    ] {
        build_wall(&cluster, table, chain);
        eventually(true, || cluster.errors(0).iter().any(|code| code == CODE));
        let status = cluster.status(0);
        let findings = status["findings"].as_array().unwrap().iter();
        for finding in findings.filter(|finding| finding["code"] == CODE) {
            let fixed = cluster.on(0, command_in(finding)).finished();
            assert!(!world.path("ran").exists(), "{finding}");
            assert_eq!(fixed.code, 0, "{finding}: {fixed:?}");
        }
        cluster.sh(0, "nft list table inet bystander");
        eventually([""; 0], || cluster.errors(0));
    }
}

fn control_characters_in_a_name_never_reach_a_terminal(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let _pod = cluster.pod(0, "client", "");
    build_wall(&cluster, "t\u{1b}[2J\r\u{9b}\u{7f}\u{202e}\nforged", "pass");
    eventually(true, || cluster.errors(0).iter().any(|code| code == CODE));
    let print = |flags| {
        cluster
            .on(0, &format!("marline status {flags}"))
            .finished()
            .stdout
    };
    let log = cluster.nodes[0].log();
    for text in [print(""), print("-o json"), print("-o yaml"), log] {
        let acts = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
        assert!(text.contains("forged"), "{text:?}");
        assert!(
            !text.contains(acts) && !text.contains("\nforged"),
            "{text:?}"
        );
    }
}
