//! Hands each kind of question to the code that answers it.

use super::{address, cluster, pod, service};
use crate::diagnosis::client::Client;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::planners::Cluster;
use crate::diagnosis::{dns, node};
use crate::evidence::Snapshot;
use crate::question::{Origin, Question, QuestionError};

pub fn answer(
    snapshot: &Snapshot,
    question: &Question,
    origin: Option<&Origin>,
    progress: fn(&str),
) -> Result<Explanation, QuestionError> {
    let client = origin.map(|origin| Client::of(snapshot, origin));
    let client = client.transpose()?;
    let client = client.as_ref();
    let cluster = &Cluster::new(snapshot);
    let mut out = match question {
        Question::Cluster if client.is_some() => return Err(QuestionError::NoTarget),
        Question::Cluster => cluster::explain(snapshot, progress),
        Question::Address(address) => address::explain(cluster, *address, client),
        Question::Connection { target, protocol } => {
            address::explain_connection(cluster, *target, *protocol, client)
        }
        Question::Service { name, port } => service::explain(cluster, name, *port, client)?,
        Question::Pod { name, port } => pod::explain(cluster, name, *port, client)?,
        Question::Node(name) => {
            let name = name.as_ref().or(snapshot.here.as_ref());
            node::explain(snapshot, name.ok_or(QuestionError::NotOnANode)?)?
        }
        Question::DnsName { name, .. } => dns::explain_name(cluster, name, client),
    };
    for gap in &snapshot.gaps {
        out.not_inspected(gap);
    }
    // The sort is stable, so findings of one severity stay in the order of the packet's way.
    out.findings.sort_by_key(|finding| finding.severity);
    Ok(out)
}
