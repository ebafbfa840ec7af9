//! `marline explain`

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::{Context, bail};
use marline_explain::diagnosis::{Client, Explanation, Snapshot};
use marline_model::dns;
use marline_model::net::Protocol;
use marline_model::objects::Name;

use crate::output::{self, Format, say, table};
use crate::process;
use crate::survey::{self, Survey, progress};

/// More findings than this need `-o wide`.
const SHORT_LIST: usize = 25;

#[derive(clap::Args)]
pub struct Args {
    /// ADDRESS, ADDRESS:PORT[/udp], svc/NAME[:PORT], pod/NAME[:PORT], node[/NAME], or a DNS name
    /// [default: the whole cluster]
    #[arg(value_parser = target)]
    target: Option<Target>,
    /// The client: pod/NAME, node/NAME or an address [default: this node]
    #[arg(long, value_name = "SOURCE", value_parser = source)]
    from: Option<Target>,
    /// For a NAME that is not written NAMESPACE/NAME [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    survey: survey::Options,
}

#[derive(Clone)]
enum Target {
    Address(IpAddr),
    Connection(SocketAddr, Option<Protocol>),
    Service(String, Option<u16>),
    Pod(String, Option<u16>),
    Node(Option<String>),
    Name(String),
}

fn target(text: &str) -> Result<Target, String> {
    let with_port = |rest: &str| match rest.split_once(':') {
        Some((name, port)) => Ok((
            name.to_owned(),
            Some(
                port.parse()
                    .map_err(|_| format!("{port:?} is not a port"))?,
            ),
        )),
        None => Ok::<_, String>((rest.to_owned(), None)),
    };
    let is_name = text.contains(|c: char| c.is_ascii_alphabetic())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    Ok(match text.split_once('/') {
        Some(("svc" | "service" | "services", rest)) => {
            with_port(rest).map(|(name, port)| Target::Service(name, port))?
        }
        Some(("po" | "pod" | "pods", rest)) => {
            with_port(rest).map(|(name, port)| Target::Pod(name, port))?
        }
        Some(("no" | "node" | "nodes", name)) => Target::Node(Some(name.to_owned())),
        Some((socket, protocol)) if let Ok(socket) = socket.parse() => Target::Connection(
            socket,
            Some(protocol.parse().map_err(|error| format!("{error}"))?),
        ),
        None if text == "node" => Target::Node(None),
        None if let Ok(address) = text.parse::<IpAddr>() => Target::Address(address.to_canonical()),
        None if let Ok(socket) = text.parse() => Target::Connection(socket, None),
        None if is_name => Target::Name(text.to_ascii_lowercase()),
        _ => {
            return Err(
                "use ADDRESS, ADDRESS:PORT, svc/NAME, pod/NAME, node/NAME or a DNS name".to_owned(),
            );
        }
    })
}

fn source(text: &str) -> Result<Target, &'static str> {
    target(text)
        .ok()
        .filter(|target| {
            matches!(
                target,
                Target::Address(_) | Target::Pod(_, None) | Target::Node(Some(_))
            )
        })
        .ok_or("use pod/NAME, node/NAME or an address")
}

fn qualified(name: &str, namespace: &str) -> Name {
    name.split_once('/').map_or_else(
        || Name::new(namespace, name),
        |(namespace, name)| Name::new(namespace, name),
    )
}

/// The nodes on which the answer depends.
fn nodes_involved(snapshot: &Snapshot, target: Option<&Target>, namespace: &str) -> Vec<String> {
    let of_service = |name: &Name| -> Vec<String> {
        let endpoints = snapshot
            .catalog
            .get(name)
            .into_iter()
            .flat_map(|entry| entry.endpoints());
        endpoints
            .filter_map(|endpoint| snapshot.node_of(endpoint.address))
            .map(str::to_owned)
            .collect()
    };
    let at = |address: IpAddr, port: Option<u16>| {
        let by_node_port = snapshot.all_services().filter(|(_, service)| {
            port.is_some() && service.ports.iter().any(|own| own.node_port == port)
        });
        snapshot
            .services_at(address)
            .chain(by_node_port)
            .flat_map(|(name, _)| of_service(name))
            .chain(snapshot.node_of(address).map(str::to_owned))
            .collect()
    };
    match target {
        None => snapshot.nodes.keys().cloned().collect(),
        Some(Target::Address(address)) => at(*address, None),
        Some(Target::Connection(socket, _)) => at(socket.ip(), Some(socket.port())),
        Some(Target::Service(name, _)) => of_service(&qualified(name, namespace)),
        Some(Target::Pod(name, _)) => snapshot
            .pods
            .get(&qualified(name, namespace))
            .map(|pod| pod.node.clone())
            .into_iter()
            .collect(),
        Some(Target::Node(name)) => name.iter().cloned().collect(),
        Some(Target::Name(_)) => Vec::new(),
    }
}

async fn explain_name(
    snapshot: &Snapshot,
    name: &str,
    namespace: &str,
    client: Option<&Client>,
) -> Explanation {
    let (server, domain) = snapshot.dns();
    let pod = client.and_then(|client| snapshot.pod_with(*client.addresses.first()?));
    let of_host = snapshot
        .here
        .iter()
        .flat_map(|_| marline_dataplane::host::search_domains())
        .collect();
    let mut tried = Vec::new();
    for candidate in dns::names_tried(
        name,
        &dns::search_list(
            pod.map_or(namespace, |(name, _)| name.namespace()),
            &domain,
            of_host,
        ),
    ) {
        let heard = match server.filter(|_| snapshot.here.is_some()) {
            Some(server) => Some(marline_dns::ask(server, &candidate).await),
            None => None,
        };
        tried.push((candidate, heard));
    }
    snapshot.explain_name(name, &tried, client)
}

async fn explain(args: &Args) -> anyhow::Result<Explanation> {
    let mut survey = Survey::start(&args.survey).await?;
    let namespace = args
        .namespace
        .clone()
        .unwrap_or_else(|| survey.client.default_namespace().to_owned());
    let client = match &args.from {
        Some(Target::Address(address)) => Some(survey.snapshot.client_at(*address)),
        Some(Target::Pod(name, _)) => {
            Some(survey.snapshot.pod_client(&qualified(name, &namespace))?)
        }
        Some(Target::Node(Some(name))) => Some(survey.snapshot.node_client(name)?),
        _ => None,
    };
    let nodes = nodes_involved(&survey.snapshot, args.target.as_ref(), &namespace);
    survey
        .inspect(
            nodes
                .into_iter()
                .chain(client.iter().filter_map(|client| client.node.clone())),
        )
        .await;
    let (snapshot, client) = (&survey.snapshot, client.as_ref());
    let explanation = match &args.target {
        None if client.is_some() => bail!("--from needs a target"),
        None => snapshot.explain_cluster(|done| {
            if done % 200 == 0 {
                progress(format_args!(
                    "checking Services: {done} of {}",
                    snapshot.services.len()
                ))
            }
        }),
        Some(Target::Address(address)) => snapshot.explain_address(*address, client),
        Some(Target::Connection(socket, protocol)) => {
            snapshot.explain_connection(*socket, *protocol, client)
        }
        Some(Target::Service(name, port)) => {
            snapshot.explain_service(&qualified(name, &namespace), *port, client)?
        }
        Some(Target::Pod(name, port)) => {
            snapshot.explain_pod(&qualified(name, &namespace), *port, client)?
        }
        Some(Target::Node(name)) => {
            snapshot.explain_node(name.as_ref().or(snapshot.here.as_ref()).context(
                "this machine is not one of the cluster's nodes; name one as node/NAME",
            )?)?
        }
        Some(Target::Name(name)) => explain_name(snapshot, name, &namespace, client).await,
    };
    progress("");
    Ok(explanation.finish(snapshot))
}

fn print(explanation: &Explanation, limit: usize) {
    say(&explanation.summary);
    let labels = explanation.facts.iter().enumerate().map(|(index, fact)| {
        if index > 0 && explanation.facts[index - 1].label == fact.label {
            ""
        } else {
            fact.label
        }
    });
    table(
        "  ",
        &labels
            .zip(&explanation.facts)
            .map(|(label, fact)| vec![label.to_owned(), fact.text.clone()])
            .collect::<Vec<_>>(),
    );
    if !explanation.path.is_empty() {
        say(format_args!("\n{}", explanation.path.join("\n")));
    }
    let findings = &explanation.findings;
    output::findings(&findings[..findings.len().min(limit)]);
    if findings.len() > limit {
        say(format_args!(
            "\nand {} more; -o wide shows all",
            findings.len() - limit
        ));
    }
    if !explanation.has_errors() && (!explanation.path.is_empty() || explanation.kind == "cluster")
    {
        say("\nNo fault found.");
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let explanation = process::block_on(explain(&args)).inspect_err(|_| progress(""))?;
    args.output.print(&explanation, || {
        print(
            &explanation,
            if args.output == Format::Wide {
                usize::MAX
            } else {
                SHORT_LIST
            },
        )
    })?;
    Ok(output::verdict(&explanation.findings))
}
