//! Explains addresses, nodes and connections from a [`Snapshot`] of the cluster.
//!
//! The decisions are the data path's own functions. What they call for is then held against what
//! was read back from the nodes, and what could not be read is said.

mod address;
mod endpoints;
mod firewalls;
mod hop;
mod names;
mod node;
mod policy;
mod snapshot;
mod targets;
mod trace;
mod whole;

use ipnet::IpNet;
use serde::Serialize;
pub use snapshot::{Inspection, Kubelet, ServiceRecord, Snapshot};
pub use targets::Client;

use marline_model::finding::{Code, Finding, Severity};

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub summary: String,
    pub kind: &'static str,
    pub owner: Option<String>,
    pub range: Option<IpNet>,
    pub assigned_by: Option<String>,
    pub facts: Vec<Fact>,
    /// The way of a connection, hop by hop.
    pub path: Vec<String>,
    /// The root cause first.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Fact {
    pub label: &'static str,
    pub text: String,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no {0} {1}; `marline status` lists what exists")]
pub struct NotFound(&'static str, String);

impl Explanation {
    fn new(kind: &'static str, summary: impl ToString) -> Self {
        Explanation {
            kind,
            summary: summary.to_string(),
            ..Explanation::default()
        }
    }

    fn fact(&mut self, label: &'static str, text: impl ToString) {
        self.facts.push(Fact {
            label,
            text: text.to_string(),
        });
    }

    fn hop(&mut self, text: impl ToString) {
        self.path.push(text.to_string());
    }

    fn find(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    fn not_inspected(&mut self, what: impl std::fmt::Display) {
        self.find(Finding::info(
            Code::NotInspected,
            format!("not inspected: {what}"),
            "",
        ));
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    /// For faults that do not stop what was asked about.
    fn soften(&mut self) {
        self.findings
            .iter_mut()
            .filter(|finding| finding.is_error())
            .for_each(|finding| finding.severity = Severity::Warning);
    }

    /// Findings are made in the order of the packet's way, which the sort keeps.
    pub fn finish(mut self, snapshot: &Snapshot) -> Self {
        snapshot.gaps.iter().for_each(|gap| self.not_inspected(gap));
        self.findings.sort_by_key(|finding| finding.severity);
        self
    }
}
