//! Applies what was recorded, at once, together with whatever else has arrived meanwhile.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use marline_client::{Backoff, kinds};
use marline_dataplane::host::read_host;
use marline_model::finding::{Code, Finding};
use tokio::io::unix::AsyncFd;
use tokio::task::JoinHandle;

use crate::health_checks::HealthChecks;
use crate::{Agent, Error, State, events, firewall, ipam, node, peers, watches};
use marline_dns::Server;

/// Changes to the host come in bursts, and each look at it reads all its routes.
const HOST_DELAY: Duration = Duration::from_millis(50);
const FIREWALL_DELAY: Duration = Duration::from_millis(500);
const SAVE_PAUSE: Duration = Duration::from_secs(1);
/// Listing a large cluster's pods is dear, so the watch outlasts short gaps in the need for it.
const REMOTE_PODS_LINGER: Duration = Duration::from_secs(300);

pub struct MainLoop {
    agent: Rc<Agent>,
    health_checks: HealthChecks,
    dns: Option<Server>,
    remote_pods: Option<(JoinHandle<()>, Instant)>,
    backoff: Backoff,
    /// Nothing is written before this, after a failed commit.
    paused_until: Option<Instant>,
    retry_at: Option<Instant>,
}

impl MainLoop {
    pub fn new(agent: Rc<Agent>, health_checks: HealthChecks, dns: Option<Server>) -> Self {
        MainLoop {
            agent,
            health_checks,
            dns,
            remote_pods: None,
            backoff: Backoff::default(),
            paused_until: None,
            retry_at: None,
        }
    }

    /// Works out what follows from the recorded changes, and writes nothing.
    pub fn plan(&mut self) {
        let agent = self.agent.clone();
        agent.with(|state| {
            let node_changed = std::mem::take(&mut state.node_dirty);
            if node_changed {
                node::plan(&agent, state);
                agent.node_planned.notify_waiters();
            }
            self.plan_services(state);
            if let Some(dns) = self.dns.as_mut().filter(|_| node_changed) {
                let pools = state.pools.iter().map(|pool| pool.cidr);
                dns.configure(
                    state.own.dns,
                    pools.chain(state.own.service_ranges.clone()).collect(),
                );
            }
            if let Some(pods) = agent.pods() {
                peers::plan(&agent, pods, state, node_changed);
                let update = state.policy.take_updates();
                state.dataplane.update_policy(&update);
            }
        });
        let (needed, possible) =
            agent.with(|state| (state.policy.needs_all_pods(), state.policy.has_policies()));
        if needed {
            self.remote_pods
                .get_or_insert_with(|| (watches::start_remote_pods(&agent), Instant::now()))
                .1 = Instant::now();
        } else if let Some((watch, _)) = self
            .remote_pods
            .take_if(|(_, last)| !possible || last.elapsed() > REMOTE_PODS_LINGER)
        {
            watch.abort();
            agent
                .status
                .set_findings(&format!("watch {}", watches::REMOTE_PODS), None);
            agent.with(|state| {
                state.unsynced.remove(watches::REMOTE_PODS);
                state.policy.forget_remote_pods();
            });
        }
        agent
            .status
            .metrics
            .watches_all_pods
            .set(self.remote_pods.is_some().into());
    }

    fn plan_services(&mut self, state: &mut State) {
        let update = state.services.take_updates();
        if let Some(dns) = &self.dns {
            for (name, _) in &update.services {
                dns.set(name, state.services.catalog().get(name).cloned());
            }
        }
        if self.agent.config.services.is_some() {
            self.health_checks.update(&update.services);
        }
        update
            .frontends
            .into_iter()
            .for_each(|(frontend, dispatch)| state.dataplane.set_frontend(frontend, dispatch));
        for (loser, frontend, winner) in update.conflicts {
            events::warn::<kinds::Service>(
                &self.agent,
                &loser,
                "",
                "AddressInUse",
                &format!("{frontend} belongs to Service {winner}"),
            );
        }
    }

    pub fn apply(&mut self, started: Instant) -> Result<(), marline_dataplane::Error> {
        let (agent, metrics) = (&self.agent, &self.agent.status.metrics);
        metrics.note_queued();
        let outcome = agent.with(|state| state.dataplane.apply());
        let fix = "The last good rules stay, and the agent keeps trying.";
        agent.status.set_findings(
            "commit",
            outcome
                .as_ref()
                .err()
                .map(|error| Finding::error(Code::RulesMissing, error, fix)),
        );
        agent.status.note_commit(outcome.is_ok());
        let applied = outcome.inspect_err(|_| {
            self.paused_until = Some(Instant::now() + self.backoff.next_pause())
        })?;
        metrics.note_update(
            started.elapsed(),
            applied.kernel_time,
            agent.with(|state| std::mem::take(&mut state.triggers)),
        );
        metrics.route_readings.inc_by(applied.read_routes.into());
        for part in applied.repaired {
            tracing::warn!("repaired the {part} that other software had changed");
            metrics.repairs.get_or_create(&[("part", part)]).inc();
        }
        self.retry_at = (!applied.route_failures.is_empty())
            .then(|| Instant::now() + self.backoff.next_pause().min(Duration::from_secs(2)));
        if self.retry_at.is_none() {
            self.backoff = Backoff::default();
        }
        agent.status.set_findings(
            "routes",
            applied.route_failures.into_iter().take(5).map(|failure| {
                Finding::error(Code::RulesMissing, failure, "The agent keeps trying.")
            }),
        );
        // A failure shows in the status, and fails the ADD that depends on it.
        if agent.with(|state| ipam::save(agent, state)).is_err() {
            self.retry_at.get_or_insert(Instant::now() + SAVE_PAUSE);
        }
        Ok(())
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let agent = self.agent.clone();
        let watch = |index: usize| -> std::io::Result<AsyncFd<OwnedFd>> {
            let socket = agent.state().dataplane.monitors()[index].try_clone_to_owned()?;
            // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
            Ok(unsafe { AsyncFd::register_with_interest(socket, tokio::io::Interest::READABLE) }?)
        };
        let (rules, routes) = (
            watch(0).map_err(Error::Setup)?,
            watch(1).map_err(Error::Setup)?,
        );
        let (mut host_due, mut firewall_due) = (None, Some(Instant::now()));
        loop {
            let due = [host_due, firewall_due, self.paused_until, self.retry_at]
                .into_iter()
                .flatten()
                .min();
            let notice = tokio::select! {
                () = agent.edited.notified() => None,
                ready = rules.readable() => ready.ok(),
                ready = routes.readable() => ready.ok(),
                () = sleep_until(due) => None,
            };
            let started = Instant::now();
            let is_due = |time: &mut Instant| *time <= started;
            agent.status.note_busy(Some(started));
            if let Some(mut ready) = notice {
                ready.clear_ready();
                let seen = agent.with(|state| state.dataplane.observe());
                agent.with(|state| {
                    seen.removed_pod_links
                        .iter()
                        .for_each(|link| ipam::release_if_gone(&agent, state, link))
                });
                if seen.overrun {
                    agent.with(|state| ipam::release_all_gone(&agent, state));
                }
                host_due = host_due.or(seen.host.then(|| started + HOST_DELAY));
                firewall_due = firewall_due.or(seen.firewall.then(|| started + FIREWALL_DELAY));
            }
            if host_due.take_if(is_due).is_some() {
                match read_host() {
                    Ok(host) => agent.with(|state| state.set_host(host)),
                    Err(_) => host_due = Some(started + FIREWALL_DELAY),
                }
            }
            if firewall_due.take_if(is_due).is_some() {
                firewall::check(&agent);
            }
            self.paused_until.take_if(is_due);
            self.retry_at.take_if(is_due);
            self.plan();
            if self.paused_until.is_none() {
                let _ = self.apply(started);
            }
            agent.status.note_busy(None);
            agent.applied.notify_waiters();
        }
    }
}

async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}
