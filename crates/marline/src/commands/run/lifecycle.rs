//! What a kubelet would do for the pod: report its readiness, and end it gracefully.

use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use marline_cni::protocol::{Attached, Connection, Request};
use marline_explain::evidence::sockets;
use marline_model::net::{Protocol, accepts};
use marline_netlink::namespace::NetNamespace;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::args::Args;
use super::record::Record;
use super::sandbox::Sandbox;
use crate::process::Stop;

/// How long the API or the agent may be away, as during a restart, before it counts as gone.
const OUTAGE: Duration = Duration::from_secs(15);
/// Other nodes have caught up when nothing new has arrived for this long.
const QUIET: Duration = Duration::from_millis(300);
const LONGEST_DRAIN: Duration = Duration::from_secs(6);
/// A connection that is still open after this is a long one, for the command to close.
const SHORT_CONNECTION: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Pod<'a> {
    pub args: &'a Args,
    pub namespace: &'a NetNamespace,
    pub attached: &'a Attached,
    pub record: &'a Record,
}

impl Pod<'_> {
    /// Reads the pod's sockets.
    fn inside<T: Send + Default>(&self, look: impl FnOnce(&Path) -> T + Send) -> T {
        self.namespace
            .run(|| look(Path::new(sockets::OWN)))
            .unwrap_or_default()
    }

    /// Runs the command. On a signal or the Pod's deletion, it takes the pod out of its Services,
    /// lets connections drain, and only then sends SIGTERM.
    pub async fn run(&self, stop: &mut Stop) -> anyhow::Result<ExitCode> {
        let mut sandbox = Sandbox::start(self.args, self.namespace, self.attached)?;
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
    fn is_listening_on(&self, ports: &[u16]) -> bool {
        let listeners = self.inside(|net| sockets::listeners(net, Protocol::Tcp));
        let is_open = |target| listeners.iter().any(|listener| accepts(*listener, target));
        ports.iter().all(|port| {
            let mut addresses = self.attached.addresses.iter();
            addresses.any(|address| is_open(SocketAddr::new(*address, *port)))
        })
    }

    /// Never returns.
    async fn report_readiness(&self) {
        let ports = self.args.tcp_ports();
        if ports.is_empty() {
            return std::future::pending().await;
        }
        let started = Instant::now();
        let mut reported_ready = false;
        loop {
            let ready = self.is_listening_on(&ports);
            if ready != reported_ready && self.record.set_ready(ready).await.is_ok() {
                reported_ready = ready;
            }
            // A pod that has just started is looked at often, so that it is ready soon.
            let shortest = Duration::from_millis(if reported_ready { 500 } else { 10 });
            sleep((started.elapsed() / 10).clamp(shortest, Duration::from_secs(1))).await;
        }
    }

    /// Marks the Pod as terminating, and waits until this node's Services have dropped it.
    async fn withdraw(&self) {
        let steps = async {
            let grace = self.args.grace_period;
            while self.record.begin_deletion(grace).await.is_err() {
                sleep(RETRY_PAUSE).await;
            }
            self.await_withdrawal().await;
        };
        if timeout(OUTAGE, steps).await.is_err() {
            eprintln!(
                "marline: the API or the agent is away, so Services may still point to this pod"
            );
        }
    }

    async fn await_withdrawal(&self) {
        loop {
            let state_dir = self.args.state.state_dir.clone();
            let request = Request::AwaitWithdrawal(self.attached.addresses.clone());
            let ask = move || Connection::open(&state_dir)?.ask::<()>(&request, OUTAGE);
            match tokio::task::spawn_blocking(ask).await {
                Ok(Err(failure)) if failure.transient => sleep(RETRY_PAUSE).await,
                _ => return,
            }
        }
    }

    /// Waits until other nodes have stopped sending new connections, and short ones have ended.
    async fn drain(&self) {
        let started = Instant::now();
        const STEP: Duration = Duration::from_millis(20);
        // Quiet is counted in steps, not by the clock. If the whole machine stalls, its clients
        // stall too, and that time must not pass for quiet.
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
