//! `marline explain`

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use marline_explain::diagnosis::{Explanation, Subject};
use marline_explain::{Origin, Question};
use marline_model::net::Protocol;
use marline_model::objects::Name;

use super::survey;
use crate::output::{self, Format, say, table};
use crate::process;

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
    from: Option<Source>,
    /// For a NAME that is not written NAMESPACE/NAME [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    survey: survey::Options,
}

/// A question as it was typed. Its names lack a namespace until the kubeconfig has been read.
#[derive(Clone)]
enum Target {
    Address(IpAddr),
    Connection(SocketAddr, Option<Protocol>),
    Service(NameAndPort),
    Pod(NameAndPort),
    Node(Option<String>),
    DnsName(String),
}

#[derive(Clone)]
struct NameAndPort {
    name: String,
    port: Option<u16>,
}

#[derive(Clone)]
enum Source {
    Address(IpAddr),
    Pod(String),
    Node(String),
}

fn name_and_port(text: &str) -> Result<NameAndPort, String> {
    let parse = |port: &str| port.parse().map_err(|_| format!("{port:?} is not a port"));
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (name, Some(parse(port)?)),
        None => (text, None),
    };
    let name = name.to_owned();
    Ok(NameAndPort { name, port })
}

fn is_dns_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.contains(|c: char| c.is_ascii_alphabetic()) && text.chars().all(is_allowed)
}

fn target(text: &str) -> Result<Target, String> {
    const USAGE: &str = "use ADDRESS, ADDRESS:PORT, svc/NAME, pod/NAME, node/NAME or a DNS name";
    Ok(match text.split_once('/') {
        Some(("svc" | "service" | "services", rest)) => Target::Service(name_and_port(rest)?),
        Some(("po" | "pod" | "pods", rest)) => Target::Pod(name_and_port(rest)?),
        Some(("no" | "node" | "nodes", name)) => Target::Node(Some(name.to_owned())),
        Some((socket, protocol)) if let Ok(socket) = socket.parse() => {
            let protocol = protocol.parse().map_err(|error| format!("{error}"))?;
            Target::Connection(socket, Some(protocol))
        }
        None if text == "node" => Target::Node(None),
        None if let Ok(address) = text.parse::<IpAddr>() => Target::Address(address.to_canonical()),
        None if let Ok(socket) = text.parse() => Target::Connection(socket, None),
        None if is_dns_name(text) => Target::DnsName(text.to_ascii_lowercase()),
        _ => return Err(USAGE.to_owned()),
    })
}

fn source(text: &str) -> Result<Source, &'static str> {
    match target(text) {
        Ok(Target::Address(address)) => Ok(Source::Address(address)),
        Ok(Target::Pod(NameAndPort { name, port: None })) => Ok(Source::Pod(name)),
        Ok(Target::Node(Some(name))) => Ok(Source::Node(name)),
        _ => Err("use pod/NAME, node/NAME or an address"),
    }
}

fn qualified(name: &str, default_namespace: &str) -> Name {
    let (namespace, name) = name.split_once('/').unwrap_or((default_namespace, name));
    Name::new(namespace, name)
}

fn question(target: Option<Target>, namespace: &str) -> Question {
    match target {
        None => Question::Cluster,
        Some(Target::Address(address)) => Question::Address(address),
        Some(Target::Connection(target, protocol)) => Question::Connection { target, protocol },
        Some(Target::Service(NameAndPort { name, port })) => {
            let name = qualified(&name, namespace);
            Question::Service { name, port }
        }
        Some(Target::Pod(NameAndPort { name, port })) => {
            let name = qualified(&name, namespace);
            Question::Pod { name, port }
        }
        Some(Target::Node(name)) => Question::Node(name),
        Some(Target::DnsName(name)) => {
            let namespace = namespace.to_owned();
            Question::DnsName { name, namespace }
        }
    }
}

fn origin(source: Source, namespace: &str) -> Origin {
    match source {
        Source::Address(address) => Origin::Address(address),
        Source::Pod(name) => Origin::Pod(qualified(&name, namespace)),
        Source::Node(name) => Origin::Node(name),
    }
}

async fn explain(args: &Args) -> anyhow::Result<Explanation> {
    let mut survey = args.survey.start().await?;
    let namespace = args.namespace.as_deref();
    let namespace = namespace.unwrap_or(survey.default_namespace());
    let question = question(args.target.clone(), namespace);
    let origin = args.from.clone().map(|source| origin(source, namespace));
    Ok(marline_explain::explain(&mut survey, &question, origin.as_ref()).await?)
}

fn print_facts(explanation: &Explanation) {
    let mut rows = Vec::new();
    let mut last_label = None;
    for fact in &explanation.facts {
        let is_repeated = last_label.replace(fact.label) == Some(fact.label);
        let label = if is_repeated { "" } else { fact.label };
        rows.push(vec![label.to_owned(), fact.text.clone()]);
    }
    table("  ", &rows);
}

fn print(explanation: &Explanation, format: Format) {
    say(&explanation.summary);
    print_facts(explanation);
    if !explanation.path.is_empty() {
        say(format_args!("\n{}", explanation.path.join("\n")));
    }
    let findings = &explanation.findings;
    if format == Format::Wide || findings.len() <= SHORT_LIST {
        output::findings(findings);
    } else {
        output::findings(&findings[..SHORT_LIST]);
        let more = findings.len() - SHORT_LIST;
        say(format_args!("\nand {more} more; -o wide shows all"));
    }
    let looked_for_faults = !explanation.path.is_empty() || explanation.kind == Subject::Cluster;
    if looked_for_faults && !explanation.has_errors() {
        say("\nNo fault found.");
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let explanation = process::block_on(explain(&args));
    survey::progress("");
    let (explanation, format) = (explanation?, args.output);
    format.print(&explanation, || print(&explanation, format))?;
    Ok(output::verdict(&explanation.findings))
}
