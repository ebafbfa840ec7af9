//! One row of a table, and how it is checked.

use marline_model::objects::Name;
use marline_model::text::join;

use super::setup::Setup;
use crate::diagnosis::answer;
use crate::{Origin, Question};

pub struct Row {
    /// How the cluster differs from `Setup::healthy`.
    pub change: fn(&mut Setup),
    /// As on the command line.
    pub ask: &'static str,
    /// The severity and code of each, in order.
    pub findings: &'static str,
    /// Words that the answer's JSON must hold.
    pub says: &'static str,
}

#[track_caller]
pub fn check(rows: &[Row]) {
    let mut failures = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let mut setup = Setup::healthy();
        (row.change)(&mut setup);
        let (target, from) = match row.ask.split_once(" --from ") {
            Some((target, from)) => (target, Some(origin(from))),
            None => (row.ask, None),
        };
        let explanation = answer(&setup.build(), &question(target), from.as_ref(), |_| {}).unwrap();
        let findings = explanation.findings.iter();
        let findings = findings.map(|finding| format!("{} {}", finding.severity, finding.code));
        let json = serde_json::to_string_pretty(&explanation).unwrap();
        if join(findings, ", ") != row.findings || !json.contains(row.says) {
            let Row {
                ask,
                findings,
                says,
                ..
            } = row;
            failures.push(format!(
                "row {index}, {ask}: wanted [{findings}] and {says:?} in {json}"
            ));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

fn question(text: &str) -> Question {
    let name_and_port = |text: &str| match text.split_once(':') {
        Some((name, port)) => (Name::new("default", name), port.parse().ok()),
        None => (Name::new("default", text), None),
    };
    match text.split_once('/') {
        Some(("svc", rest)) => {
            let (name, port) = name_and_port(rest);
            Question::Service { name, port }
        }
        Some(("pod", rest)) => {
            let (name, port) = name_and_port(rest);
            Question::Pod { name, port }
        }
        Some(("node", name)) => Question::Node(Some(name.to_owned())),
        Some((target, protocol)) => Question::Connection {
            target: target.parse().unwrap(),
            protocol: Some(protocol.parse().unwrap()),
        },
        None if text.is_empty() => Question::Cluster,
        None if let Ok(address) = text.parse() => Question::Address(address),
        None if let Ok(target) = text.parse() => Question::Connection {
            target,
            protocol: None,
        },
        None => Question::DnsName {
            name: text.to_owned(),
            namespace: "default".to_owned(),
        },
    }
}

fn origin(text: &str) -> Origin {
    match text.split_once('/') {
        Some(("pod", name)) => Origin::Pod(Name::new("default", name)),
        Some((_, node)) => Origin::Node(node.to_owned()),
        None => Origin::Address(text.parse().unwrap()),
    }
}
