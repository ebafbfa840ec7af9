//! What every long-running command needs from its process: logs, a runtime, and a clean stop.

use std::fmt;
use std::io::IsTerminal;
use std::pin::{Pin, pin};
use std::process::ExitCode;

use anyhow::Context;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::Level;
use tracing::field::Field;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::layer::SubscriberExt;

use crate::output::inert_lines;

/// Messages quote what other software has named. Their further lines are indented, so that none
/// can pass for an entry of its own.
fn write_field(out: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(out, "{field}=")?;
    }
    out.write_str(&inert_lines(format_args!("{value:?}")).replace('\n', "\n  "))
}

pub fn start_logging(level: Level) {
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let filter = tracing_subscriber::filter::Targets::new().with_target("marline", level);
    let format = tracing_subscriber::fmt::layer()
        .fmt_fields(debug_fn(write_field).delimited(" "))
        .with_writer(std::io::stderr)
        .with_ansi(colour)
        .with_target(false)
        .log_internal_errors(false);
    let subscriber = tracing_subscriber::registry().with(format).with(filter);
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Runs `work` on a runtime with this one thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    block_on_with(&runtime, work)
}

/// Hides the future's type from tokio, whose schedulers are otherwise compiled for each command.
pub fn block_on_with<T>(
    runtime: &Runtime,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let mut outcome = None;
    {
        let work: Pin<&mut dyn Future<Output = ()>> = pin!(async { outcome = Some(work.await) });
        runtime.block_on(work);
    }
    outcome.context("the command did not finish")?
}

/// The signals that ask a process to end.
pub struct Stop {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Option<Signal>,
}

/// Whether SIGHUP is ignored, as under `nohup`. Listening for the signal would undo that.
fn ignores_hang_ups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 << (libc::SIGHUP - 1) != 0)
}

impl Stop {
    pub fn listen() -> std::io::Result<Stop> {
        let hang_up = if ignores_hang_ups() {
            None
        } else {
            Some(signal(SignalKind::hangup())?)
        };
        Ok(Stop {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up,
        })
    }

    pub async fn requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => {}
        }
    }
}

type Daemon<'a> = Pin<Box<dyn Future<Output = anyhow::Result<()>> + 'a>>;

/// Runs a daemon until it fails or is told to stop.
pub fn until_stopped<'a>(
    daemon: impl Future<Output = anyhow::Result<()>> + 'a,
) -> impl Future<Output = anyhow::Result<ExitCode>> {
    supervise(Box::pin(daemon))
}

async fn supervise(daemon: Daemon<'_>) -> anyhow::Result<ExitCode> {
    // Every pod's connection to the agent, and every client's to the API, takes a descriptor.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    let mut stop = Stop::listen()?;
    tokio::select! {
        outcome = daemon => outcome?,
        () = stop.requested() => tracing::info!("stopping; what is in place stays"),
    }
    Ok(ExitCode::SUCCESS)
}

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .trim()
        .to_lowercase()
}
