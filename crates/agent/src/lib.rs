//! The node daemon.
//!
//! One thread watches the API, plans and writes to the kernel, so a change crosses no queue on its
//! way. Health checks, DNS and the sweeping of connections each have another, and never wait for
//! it.

mod events;
mod firewall;
mod health;
mod health_checks;
mod ipam;
mod main_loop;
mod memory;
mod metrics;
mod node;
mod peers;
mod publish;
mod socket;
mod state;
mod watches;

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use health::Status;
pub use ipam::file::{LEASE_FILE, LeaseFileError, load as load_leases};
use main_loop::MainLoop;
use marline_client::Client;
use marline_cni::protocol;
use marline_dataplane::{Dataplane, kube_proxy, requirements};
use marline_model::config::{Config, PodsConfig, Tuning};
use marline_model::net::Encapsulation;
use marline_netlink::nftables::Nftables;
use marline_netlink::{Errno, sysctl};
pub use node::resolve;
use state::{Agent, State};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::{LocalSet, spawn_local};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another marline process is in charge of this node's {0}; stop it first")]
    Running(&'static str),
    #[error("{0}; marline needs root, or try `marline lab`, which does not")]
    NotPermitted(marline_netlink::Error),
    #[error(
        "{0}; marline needs Linux 5.13 or later with nftables (nat, masq, reject, ct, numgen, \
         fib, socket, counter), connection tracking over netlink, veth and VXLAN"
    )]
    Unsupported(marline_netlink::Error),
    #[error(transparent)]
    Kernel(marline_netlink::Error),
    #[error("cannot listen on {address}: {cause}; choose another address with {flag}")]
    Listen {
        address: SocketAddr,
        flag: &'static str,
        cause: io::Error,
    },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot start: {0}")]
    Setup(io::Error),
    #[error("{0}")]
    NoAddress(String),
    #[error("{0}; choose another range with --pod-cidr")]
    Overlap(#[from] marline_model::node::ranges::Overlap),
    #[error(transparent)]
    Leases(#[from] LeaseFileError),
    #[error(transparent)]
    Install(#[from] marline_cni::install::InstallError),
    #[error(transparent)]
    Api(#[from] marline_client::ApiError),
}

impl From<marline_netlink::Error> for Error {
    fn from(error: marline_netlink::Error) -> Self {
        match error.errno {
            Errno::PERM => Error::NotPermitted(error),
            Errno::OPNOTSUPP | Errno::PROTONOSUPPORT | Errno::AFNOSUPPORT | Errno::NOENT => {
                Error::Unsupported(error)
            }
            _ => Error::Kernel(error),
        }
    }
}

/// Netfilter says EINVAL when it lacks a whole subsystem.
fn missing_feature(error: marline_netlink::Error) -> Error {
    match error.errno {
        Errno::INVAL => Error::Unsupported(error),
        _ => error.into(),
    }
}

/// Two processes in charge of one table would undo each other's work for ever. An abstract socket
/// belongs to the network namespace, as the tables do.
pub fn take_charge(services: bool, pods: bool) -> Result<Vec<UnixDatagram>, Error> {
    requirements::check_netfilter().map_err(missing_feature)?;
    let parts = [("Services", services), ("pods", pods)]
        .into_iter()
        .filter(|(_, wanted)| *wanted);
    let bind = |(part, _)| {
        let bound = std::os::unix::net::SocketAddr::from_abstract_name(format!("marline/{part}"))
            .and_then(|name| UnixDatagram::bind_addr(&name));
        bound.map_err(|error| {
            if error.kind() == io::ErrorKind::AddrInUse {
                Error::Running(part)
            } else {
                Error::Setup(error)
            }
        })
    };
    parts.map(bind).collect()
}

/// A runtime on a thread of its own, for as long as the process lives.
fn background(name: &str) -> Result<Handle, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::Setup)?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .map_err(Error::Setup)?;
    Ok(handle)
}

fn serve_status(config: &Config, status: &Arc<Status>) -> Result<Handle, Error> {
    let runtime = background("status")?;
    type Answer = fn(&Status, &str) -> health::Reply;
    let ports: [(_, _, Answer); 2] = [
        (
            config.health_address,
            "--healthz-bind-address",
            Status::answer_health,
        ),
        (
            config.metrics_address,
            "--metrics-bind-address",
            Status::answer_metrics,
        ),
    ];
    for (address, flag, answer) in ports
        .into_iter()
        .filter_map(|(address, flag, answer)| Some((address?, flag, answer)))
    {
        // As in kube-proxy, 0.0.0.0 stands for both families.
        let both = address
            .ip()
            .is_unspecified()
            .then(|| TcpListener::bind((std::net::Ipv6Addr::UNSPECIFIED, address.port())).ok())
            .flatten();
        let listener = both
            .map_or_else(|| TcpListener::bind(address), Ok)
            .map_err(|cause| Error::Listen {
                address,
                flag,
                cause,
            })?;
        let status = status.clone();
        runtime.spawn(health::serve(listener, move |path| answer(&status, path)));
    }
    Ok(runtime)
}

/// What the agent tells whoever started it: nothing until it is ready, then the node's address.
pub type Progress = watch::Sender<Option<IpAddr>>;

/// Runs until it fails to start or is dropped. Stopping removes nothing from the kernel.
pub async fn run(config: Config, client: Client, progress: Progress) -> Result<(), Error> {
    run_tuned(config, Tuning::default(), client, progress).await
}

/// As `run`.
pub async fn run_tuned(
    config: Config,
    tuning: Tuning,
    client: Client,
    progress: Progress,
) -> Result<(), Error> {
    let (services, pods) = (config.services.is_some(), config.pods.is_some());
    memory::map_large_buffers();
    let _charge = take_charge(services, pods)?;
    if let Some(pods) = &config.pods {
        requirements::check_for_pods(pods.encapsulation != Encapsulation::None)?;
    }
    let status = Arc::new(Status::new());
    let health_checks =
        health_checks::HealthChecks::new(status.clone(), serve_status(&config, &status)?);
    let dns = config
        .pods
        .as_ref()
        .and_then(|pods| pods.dns.clone())
        .map(|dns| {
            Ok::<_, Error>(marline_dns::Server::new(
                dns,
                status.dns_telemetry(),
                background("dns")?,
            ))
        })
        .transpose()?;
    // The monitors open first, so that no change to the host falls between them and the reading.
    let dataplane = Dataplane::open(services, pods)?;
    let agent = Rc::new(Agent::new(
        config,
        client,
        status,
        State::new(dataplane, marline_dataplane::host::read_host()?),
    ));
    let mut main_loop = MainLoop::new(agent.clone(), health_checks, dns);
    let tasks = LocalSet::new();
    tasks
        .run_until(async {
            start(&agent, &tuning, &mut main_loop).await?;
            spawn_local(report_address(agent.clone(), progress));
            main_loop.run().await
        })
        .await
}

/// Until the main loop runs, someone else has to pass changes on to those who wait for them.
async fn before_main_loop<T>(agent: &Agent, work: impl Future<Output = T>) -> T {
    let relay = async {
        loop {
            agent.edited.notified().await;
            agent.applied.notify_waiters();
        }
    };
    tokio::select! {
        done = work => done,
        never = relay => never,
    }
}

async fn await_watches(agent: &Agent) {
    before_main_loop(
        agent,
        agent.until(std::time::Duration::MAX, |state| {
            state.unsynced.is_empty().then_some(())
        }),
    )
    .await;
}

fn prepare_pods(agent: &Agent, pods: &PodsConfig) -> Result<(), Error> {
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&pods.state_dir)
        .map_err(|cause| Error::File {
            path: pods.state_dir.clone(),
            cause,
        })?;
    let leases = load_leases(&pods.state_dir)?;
    agent.with(|state| ipam::restore(agent, state, leases));
    Ok(())
}

/// Writes nothing until every watch has listed its kind: half a picture would delete good rules.
async fn start(agent: &Rc<Agent>, tuning: &Tuning, main_loop: &mut MainLoop) -> Result<(), Error> {
    agent
        .pods()
        .map(|pods| prepare_pods(agent, pods))
        .transpose()?;
    watches::start(agent);
    await_watches(agent).await;
    if let Some(pods) = agent.pods() {
        if !pods.register_node && !agent.state().nodes.contains_key(agent.name()) {
            tracing::info!(
                "waiting for Node {} to exist; --node-name sets the name",
                agent.name()
            );
            before_main_loop(
                agent,
                agent.until(std::time::Duration::MAX, |state| {
                    state.nodes.get(agent.name()).map(drop)
                }),
            )
            .await;
        }
        agent.with(|state| node::resolve_names(agent, pods, state));
        if let Err(cause) = agent.with(|state| node::choose_addresses(agent, pods, state)) {
            publish::withdraw_lost_address(agent).await;
            return Err(Error::NoAddress(cause));
        }
        if !pods.node_cidr {
            before_main_loop(agent, ipam::create_default_pools(agent, pods)).await?;
        }
    }
    main_loop.plan();
    // Policies may have called for the pods of other nodes.
    await_watches(agent).await;
    agent.with(|state| ipam::forget_released(agent, state));
    let started = Instant::now();
    main_loop.plan();
    main_loop.apply(started)?;
    if agent.config.services.is_some() {
        take_over_services();
    }
    if let Some(pods) = agent.pods() {
        start_fast_path(agent, tuning);
        spawn_local(publish::keep_published(agent.clone()));
        spawn_local(ipam::keep_up(agent.clone()));
        before_main_loop(
            agent,
            agent.until(std::time::Duration::MAX, |state| {
                state.nodes.get(agent.name()).map(drop)
            }),
        )
        .await;
        let listener = socket::bind(&pods.state_dir).map_err(|cause| Error::File {
            path: pods.state_dir.join(protocol::SOCKET),
            cause,
        })?;
        spawn_local(socket::serve(agent.clone(), listener));
        marline_cni::install::install(pods)?;
    }
    memory::release();
    tracing::info!("node {} is ready", agent.name());
    agent.edited.notify_one();
    Ok(())
}

fn start_fast_path(agent: &Agent, tuning: &Tuning) {
    let gauge = agent.status.metrics.fast_path_links.clone();
    let report = move |links| _ = gauge.set(links as i64);
    agent.with(|state| {
        state
            .dataplane
            .start_fast_path(!tuning.without_fast_path, report)
    });
}

fn take_over_services() {
    // A segment outside the window would otherwise skip the reverse translation and earn a reset.
    if let Err(error) = sysctl::ensure("net/netfilter/nf_conntrack_tcp_be_liberal", "1") {
        tracing::warn!("{error}");
    }
    match Nftables::open().and_then(|mut kernel| kube_proxy::remove_rules(&mut kernel)) {
        Ok(tables) => tables
            .iter()
            .for_each(|table| tracing::info!("removed kube-proxy's rules from table {table}")),
        Err(error) => tracing::warn!("kube-proxy's rules stay: {error}"),
    }
    for command in kube_proxy::legacy_cleanup_commands() {
        tracing::warn!(
            "iptables-legacy is in use; if kube-proxy left rules there, remove them with: \
             {command}"
        );
    }
}

async fn report_address(agent: Rc<Agent>, progress: Progress) {
    loop {
        let changed = agent.node_planned.notified();
        let address = agent
            .state()
            .own
            .cluster
            .as_ref()
            .map(|choice| choice.primary.address());
        progress.send_if_modified(|known| std::mem::replace(known, address) != address);
        changed.await;
    }
}
