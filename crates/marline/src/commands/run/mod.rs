//! `marline run`

mod record;
mod sandbox;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use marline_cni::attach::{attach, detach};
use marline_cni::protocol::{Attached, Connection, Request};
use marline_explain::evidence::sockets;
use marline_model::net::{Protocol, accepts};
use marline_model::objects::Name;
use marline_model::pods::leases::{Attachment, Lease};
use marline_netlink::namespace::NetNamespace;
use record::Record;
use rustix::process::Signal;
use sandbox::Sandbox;
pub use sandbox::{INIT_COMMAND, InitArgs, init};
use tokio::time::{sleep, timeout};

use crate::options::{Cluster, StateDir, duration};
use crate::process::{self, Stop};

/// How long the API or the agent may be away, as during a restart, before it counts as gone.
const OUTAGE: Duration = Duration::from_secs(15);
/// Other nodes have caught up when nothing new has arrived for this long.
const QUIET: Duration = Duration::from_millis(300);
const LONGEST_DRAIN: Duration = Duration::from_secs(6);
/// A connection that is still open after this is a long one, for the command to close.
const SHORT_CONNECTION: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
struct Port {
    name: Option<String>,
    number: u16,
    protocol: Protocol,
}

fn port(text: &str) -> Result<Port, String> {
    let (name, rest) = text
        .split_once('=')
        .map_or((None, text), |(name, rest)| (Some(name.to_owned()), rest));
    let (number, protocol) = rest.split_once('/').unwrap_or((rest, "tcp"));
    let number = number
        .parse()
        .ok()
        .filter(|number| *number > 0)
        .ok_or(format!("{number:?} is not a port from 1 to 65535"))?;
    Ok(Port {
        name,
        number,
        protocol: protocol.parse().map_err(|error| format!("{error}"))?,
    })
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("a label is KEY=VALUE")
}

#[derive(clap::Args)]
pub struct Args {
    /// The pod's name, and its host name
    name: String,
    /// The pod's namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// A label for the pod
    #[arg(short, long = "label", alias = "labels", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    labels: Vec<(String, String)>,
    /// A port of the command's. The pod is ready while all its TCP ports accept
    #[arg(long = "port", value_name = "[NAME=]PORT[/udp]", value_parser = port)]
    ports: Vec<Port>,
    /// The headless Service under which the pod has its name in DNS
    #[arg(long, value_name = "SERVICE")]
    subdomain: Option<String>,
    /// How long the command has to end after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    grace_period: Duration,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    cluster: Cluster,
    /// The command
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

struct Pod<'a> {
    args: &'a Args,
    namespace: &'a NetNamespace,
    attached: Attached,
    record: Record,
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    // The pod belongs to this node's cluster, wherever KUBECONFIG points.
    let own: PathBuf = args.state.state_dir.join("kubeconfig");
    args.cluster.kubeconfig = args
        .cluster
        .kubeconfig
        .take()
        .or(own.exists().then_some(own));
    process::block_on(async {
        let mut stop = Stop::listen()?;
        let state_dir = &args.state.state_dir;
        let attachment = Attachment {
            container: format!("run-{:016x}", fastrand::u64(..)),
            interface: "eth0".to_owned(),
        };
        let name = Name::new(&args.namespace, &args.name);
        let lease = Lease {
            attachment: attachment.clone(),
            pod: Some(name.clone()),
            labels: args.labels.iter().cloned().collect(),
            standalone: true,
            ..Lease::default()
        };
        let namespace = NetNamespace::create()
            .context("`marline run` needs root, or a `marline lab` around it")?;
        let attached = attach_patiently(state_dir, lease, &namespace).await?;
        let outcome = async {
            let record = Record::create(
                args.cluster.client(state_dir).await?,
                name,
                &args,
                &attachment.container,
                &attached,
            )
            .await?;
            let pod = Pod {
                args: &args,
                namespace: &namespace,
                attached,
                record,
            };
            let outcome = pod.live(&mut stop).await;
            pod.record.delete().await;
            outcome
        };
        let outcome = outcome.await;
        detach(state_dir, &attachment.link())?;
        outcome
    })
}

async fn attach_patiently(
    state_dir: &Path,
    lease: Lease,
    namespace: &NetNamespace,
) -> anyhow::Result<Attached> {
    let started = Instant::now();
    loop {
        match attach(state_dir, lease.clone(), namespace) {
            Ok((_, attached)) => return Ok(attached),
            Err(failure)
                if failure.transient
                    && state_dir.join(marline_cni::protocol::SOCKET).exists()
                    && started.elapsed() < OUTAGE / 3 =>
            {
                sleep(Duration::from_millis(100)).await
            }
            Err(failure) => bail!(failure),
        }
    }
}

impl Pod<'_> {
    fn inside<T: Send + Default>(&self, look: impl FnOnce(&Path) -> T + Send) -> T {
        self.namespace
            .run(|| look(Path::new(sockets::OWN)))
            .unwrap_or_default()
    }

    async fn live(&self, stop: &mut Stop) -> anyhow::Result<ExitCode> {
        let mut sandbox = Sandbox::start(self.args, self.namespace, &self.attached)?;
        tokio::select! {
            ended = sandbox.ended() => return ended,
            never = self.report_readiness() => never,
            () = stop.requested() => {}
            () = self.record.deleted() => {}
        }
        // A second signal skips the waiting.
        tokio::select! {
            ended = sandbox.ended() => return ended,
            () = async { self.withdraw().await; self.drain().await } => {}
            () = stop.requested() => {}
        }
        sandbox.signal(Signal::TERM);
        tokio::select! {
            ended = sandbox.ended() => return ended,
            () = sleep(self.args.grace_period) => {}
            () = stop.requested() => {}
        }
        sandbox.signal(Signal::KILL);
        sandbox.ended().await
    }

    /// Looks at the sockets instead of connecting, which some servers would take for a client.
    async fn report_readiness(&self) {
        let ports: Vec<_> = self
            .args
            .ports
            .iter()
            .filter(|port| port.protocol == Protocol::Tcp)
            .map(|port| port.number)
            .collect();
        let (mut reported, started) = (ports.is_empty(), Instant::now());
        while !ports.is_empty() {
            let listeners = self.inside(|net| sockets::listeners(net, Protocol::Tcp));
            let is_open = |port: &u16| {
                self.attached.addresses.iter().any(|address| {
                    listeners
                        .iter()
                        .any(|listener| accepts(*listener, SocketAddr::new(*address, *port)))
                })
            };
            let ready = ports.iter().all(is_open);
            if ready != reported && self.record.set_ready(ready).await.is_ok() {
                reported = ready;
            }
            sleep((started.elapsed() / 10).clamp(
                Duration::from_millis(if reported { 500 } else { 10 }),
                Duration::from_secs(1),
            ))
            .await;
        }
        std::future::pending().await
    }

    async fn withdraw(&self) {
        let steps = async {
            while self
                .record
                .begin_deletion(self.args.grace_period)
                .await
                .is_err()
            {
                sleep(Duration::from_millis(100)).await;
            }
            loop {
                let (state_dir, request) = (
                    self.args.state.state_dir.clone(),
                    Request::AwaitWithdrawal(self.attached.addresses.clone()),
                );
                match tokio::task::spawn_blocking(move || {
                    Connection::open(&state_dir)?.ask::<()>(&request, OUTAGE)
                })
                .await
                {
                    Ok(Err(failure)) if failure.transient => {
                        sleep(Duration::from_millis(100)).await
                    }
                    _ => break,
                }
            }
        };
        if timeout(OUTAGE, steps).await.is_err() {
            eprintln!(
                "marline: the API or the agent is away, so Services may still point to this pod"
            );
        }
    }

    async fn drain(&self) {
        let started = Instant::now();
        const STEP: Duration = Duration::from_millis(20);
        // Counted in steps and not by the clock: while the machine stands still, so do the clients.
        let (mut count, mut quiet) = (self.inside(sockets::arrivals), Duration::ZERO);
        while started.elapsed() < LONGEST_DRAIN {
            sleep(STEP).await;
            quiet += STEP;
            let now = self.inside(sockets::arrivals);
            if std::mem::replace(&mut count, now) != now {
                quiet = Duration::ZERO;
            }
            if quiet >= SHORT_CONNECTION
                || quiet >= QUIET && self.inside(sockets::open_connections) == 0
            {
                return;
            }
        }
    }
}
