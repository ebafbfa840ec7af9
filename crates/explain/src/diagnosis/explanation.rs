//! The answer to a question. Its JSON is what `marline explain -o json` prints.

use std::fmt::Display;

use ipnet::IpNet;
use marline_model::finding::{Code, Finding, Severity};
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub summary: String,
    pub kind: Subject,
    pub owner: Option<String>,
    pub range: Option<IpNet>,
    pub assigned_by: Option<String>,
    pub facts: Vec<Fact>,
    /// The way of a connection, hop by hop.
    pub path: Vec<String>,
    /// The root cause first.
    pub findings: Vec<Finding>,
}

/// What the thing that was asked about turned out to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    #[default]
    Cluster,
    Node,
    /// A node's own address in the pod network.
    Tunnel,
    Pod,
    Service,
    LoadBalancer,
    ExternalIp,
    #[serde(rename = "dns")]
    DnsServer,
    #[serde(rename = "name")]
    DnsName,
    /// An unassigned address of a pod or Service range.
    Free,
    Outside,
}

#[derive(Debug, Serialize)]
pub struct Fact {
    pub label: &'static str,
    pub text: String,
}

impl Explanation {
    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    pub(super) fn new(kind: Subject, summary: String) -> Self {
        Explanation {
            kind,
            summary,
            ..Explanation::default()
        }
    }

    pub(super) fn owned_by(mut self, owner: impl Display) -> Self {
        self.owner = Some(owner.to_string());
        self
    }

    pub(super) fn fact(&mut self, label: &'static str, text: impl Display) {
        let text = text.to_string();
        self.facts.push(Fact { label, text });
    }

    /// `detail` continues the sentence, so it starts with a space or a punctuation mark.
    pub(super) fn assigned(&mut self, by: impl Display, detail: &str) {
        self.assigned_by = Some(by.to_string());
        self.fact("assigned", format!("by {by}{detail}"));
    }

    pub(super) fn hop(&mut self, text: String) {
        self.path.push(text);
    }

    pub(super) fn add(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    pub(super) fn error(&mut self, code: Code, message: impl Display, fix: impl Display) {
        self.add(Finding::error(code, message, fix));
    }

    pub(super) fn warning(&mut self, code: Code, message: impl Display, fix: impl Display) {
        self.add(Finding::warning(code, message, fix));
    }

    pub(super) fn not_inspected(&mut self, what: impl Display) {
        let message = format!("not inspected: {what}");
        self.add(Finding::info(Code::NotInspected, message, ""));
    }

    /// For faults that do not stop what was asked about.
    pub(super) fn downgrade_errors(&mut self) {
        for finding in &mut self.findings {
            if finding.is_error() {
                finding.severity = Severity::Warning;
            }
        }
    }
}
