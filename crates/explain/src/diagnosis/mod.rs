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
mod targets;
mod trace;
mod whole;

use crate::evidence::{Inspection, Snapshot};
use crate::question::{Origin, Question, QuestionError};
use ipnet::IpNet;
use serde::Serialize;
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
    fn finish(mut self, snapshot: &Snapshot) -> Self {
        snapshot.gaps.iter().for_each(|gap| self.not_inspected(gap));
        self.findings.sort_by_key(|finding| finding.severity);
        self
    }
}

pub fn answer(
    snapshot: &Snapshot,
    question: &Question,
    origin: Option<&Origin>,
    progress: fn(&str),
) -> Result<Explanation, QuestionError> {
    let client = origin
        .map(|origin| Client::of(snapshot, origin))
        .transpose()?;
    let client = client.as_ref();
    let explanation = match question {
        Question::Cluster if client.is_some() => return Err(QuestionError::NoTarget),
        Question::Cluster => snapshot.explain_cluster(|done| {
            if done % 200 == 0 {
                progress(&format!(
                    "checking Services: {done} of {}",
                    snapshot.services.len()
                ))
            }
        }),
        Question::Address(address) => snapshot.explain_address(*address, client),
        Question::Connection { target, protocol } => {
            snapshot.explain_connection(*target, *protocol, client)
        }
        Question::Service { name, port } => snapshot.explain_service(name, *port, client)?,
        Question::Pod { name, port } => snapshot.explain_pod(name, *port, client)?,
        Question::Node(name) => snapshot.explain_node(
            name.as_ref()
                .or(snapshot.here.as_ref())
                .ok_or(QuestionError::NotOnANode)?,
        )?,
        Question::DnsName { name, .. } => snapshot.explain_name(name, client),
    };
    Ok(explanation.finish(snapshot))
}
