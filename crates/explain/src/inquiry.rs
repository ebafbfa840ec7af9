//! Collects the evidence that one question needs, and then answers it.

use std::net::IpAddr;

use marline_model::objects::Name;

use crate::diagnosis::{self, Client, Explanation};
use crate::evidence::{Snapshot, Survey};
use crate::question::{Origin, Question, QuestionError};

pub async fn explain(
    survey: &mut Survey,
    question: &Question,
    origin: Option<&Origin>,
) -> Result<Explanation, QuestionError> {
    let client = origin.map(|origin| Client::of(&survey.snapshot, origin));
    let client = client.transpose()?;
    let mut nodes = nodes_involved(&survey.snapshot, question);
    if let Some(client) = &client {
        nodes.extend(client.node.clone());
        nodes.extend(nodes_claiming(&survey.snapshot, &client.addresses));
    }
    survey.inspect(nodes).await;

    if let Question::DnsName { name, namespace } = question {
        let pod = client.and_then(|client| client.pod);
        let namespace = pod.as_ref().map_or(namespace.as_str(), Name::namespace);
        survey.look_up(name, namespace).await;
    }
    diagnosis::answer(&survey.snapshot, question, origin, survey.progress())
}

/// The nodes on which the answer depends.
pub(crate) fn nodes_involved(snapshot: &Snapshot, question: &Question) -> Vec<String> {
    match question {
        Question::Cluster => snapshot.nodes.keys().cloned().collect(),
        Question::Address(address) => nodes_behind(snapshot, *address),
        Question::Connection { target, .. } => {
            let mut nodes = nodes_behind(snapshot, target.ip());
            for service in snapshot.services_with_node_port(target.port()) {
                nodes.extend(nodes_of_service(snapshot, service));
            }
            nodes
        }
        Question::Service { name, .. } => nodes_of_service(snapshot, name),
        Question::Pod { name, .. } => match snapshot.pods.get(name) {
            Some(pod) => {
                let mut nodes = nodes_claiming(snapshot, &pod.addresses);
                nodes.push(pod.node.clone());
                nodes
            }
            None => Vec::new(),
        },
        Question::Node(name) => Vec::from_iter(name.clone()),
        Question::DnsName { .. } => Vec::new(),
    }
}

fn nodes_behind(snapshot: &Snapshot, address: IpAddr) -> Vec<String> {
    let services = snapshot.services_at(address);
    services
        .flat_map(|(name, _)| nodes_of_service(snapshot, name))
        .chain(nodes_claiming(snapshot, &[address]))
        .collect()
}

fn nodes_claiming(snapshot: &Snapshot, addresses: &[IpAddr]) -> Vec<String> {
    let nodes = addresses.iter().flat_map(|it| snapshot.nodes_claiming(*it));
    nodes.map(str::to_owned).collect()
}

fn nodes_of_service(snapshot: &Snapshot, name: &Name) -> Vec<String> {
    snapshot
        .endpoints_of(name)
        .flat_map(|endpoint| snapshot.nodes_claiming(endpoint.address))
        .map(str::to_owned)
        .collect()
}
