//! Writes the desired state to the kernel, and again when other software has changed it.

use std::fmt;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use marline_model::plan::PlanDelta;
use marline_netlink::Error;
use marline_netlink::nftables::{self, Batch, Nftables};
use marline_netlink::route::{self, Routing};

use crate::conntrack::{Cleaner, Job};
use crate::desired::DesiredState;
use crate::fast_path::FastPath;
use crate::monitor::{self, Observed};

/// The kernel builds a notification for each change while anyone listens. From this many bytes on,
/// not listening makes a batch markedly faster.
const LARGE_BATCH: usize = 128 << 10;

pub struct Dataplane {
    nftables: Nftables,
    routing: Routing,
    rule_monitor: nftables::Monitor,
    route_monitor: route::Monitor,
    desired: DesiredState,
    fast_path: FastPath,
    conntrack: Cleaner,
    /// Whether an `apply` has succeeded. What the first one writes is not a repair.
    started: bool,
    /// Other software may have changed them, so whatever the next resync writes is a repair.
    rules_disturbed: bool,
    routes_disturbed: bool,
}

/// What other software had changed, and is now put back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repaired {
    Rules,
    Routes,
}

impl Repaired {
    /// Its name in logs and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Repaired::Rules => "rules",
            Repaired::Routes => "routes",
        }
    }
}

impl fmt::Display for Repaired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label())
    }
}

#[derive(Debug, Default)]
pub struct Applied {
    pub kernel_time: Duration,
    pub repaired: Vec<Repaired>,
    pub route_failures: Vec<String>,
    /// Whether all routes were read back, which is slow in a large cluster.
    pub read_routes: bool,
}

impl Dataplane {
    /// `services` and `pods` say which parts this process is in charge of.
    pub fn open(services: bool, pods: bool) -> Result<Self, Error> {
        let mut nftables = Nftables::open()?;
        let routing = Routing::open()?;
        // A first request fails early if the process lacks the rights, or the kernel nftables.
        nftables.generation()?;
        Ok(Dataplane {
            rule_monitor: monitor::open_for_rules(&nftables)?,
            route_monitor: route::Monitor::open(&routing)?,
            nftables,
            routing,
            desired: DesiredState::new(services, pods),
            fast_path: FastPath::default(),
            conntrack: Cleaner::start()?,
            started: false,
            rules_disturbed: false,
            routes_disturbed: false,
        })
    }

    /// Puts the fast path on the links from the next `apply` on, or takes an earlier agent's off.
    /// `report` is told, on another thread, how many links have it.
    pub fn start_fast_path(&mut self, wanted: bool, report: impl Fn(usize) + Send + 'static) {
        self.fast_path.start(wanted, report);
    }

    /// Nothing reaches the kernel until [`Dataplane::apply`].
    pub fn record(&mut self, delta: &PlanDelta) {
        self.desired.record(delta);
        if let Some(network) = delta.node.as_ref().and_then(|node| node.network.as_ref()) {
            self.fast_path.configure(network);
        }
        for (link, addresses) in &delta.pods.links {
            self.fast_path.set_pod(link, addresses.is_some());
        }
        self.fast_path.update_policy(&delta.policy);
    }

    /// Calls `then`, on another thread, once all that is recorded so far has taken full effect.
    pub fn when_settled(&mut self, then: impl FnOnce() + Send + 'static) {
        self.desired
            .conntrack_jobs
            .push(Job::Notify(Box::new(then)));
    }

    /// Has the next `apply` delete the conntrack entries of addresses that have lost their pods.
    pub fn flush_conntrack(&mut self, addresses: &[IpAddr]) {
        self.desired.flush_conntrack(addresses);
    }

    /// Whether any Service may send new connections to this address of a local pod.
    pub fn sends_to(&self, address: IpAddr) -> bool {
        self.desired.sends_to(address)
    }

    /// Whether the kernel has taken the routes to the pod behind this link.
    pub fn routes_to(&self, pod_link: &str) -> bool {
        let network = self.desired.pod_network.as_ref();
        network.is_some_and(|network| network.routes.has_pod(pod_link))
    }

    /// When one of these is readable, call [`Dataplane::observe`].
    pub fn monitors(&self) -> [BorrowedFd<'_>; 2] {
        [self.rule_monitor.as_fd(), self.route_monitor.as_fd()]
    }

    /// Reads the kernel's notifications. The next `apply` repairs what of marline's was touched.
    pub fn observe(&mut self) -> Observed {
        let mut seen = Observed::default();
        self.rules_disturbed |=
            monitor::drain_rules(&mut self.rule_monitor, &mut self.desired, &mut seen);
        let routes = self.desired.pod_network.as_mut().map(|it| &mut it.routes);
        if monitor::drain_routes(&mut self.route_monitor, routes, &mut seen) {
            self.resync_routes();
        }
        seen
    }

    /// Makes the next `apply` read all routes back, and repair those that differ.
    pub fn resync_routes(&mut self) {
        if let Some(network) = &mut self.desired.pod_network {
            network.routes.request_resync();
            self.routes_disturbed = true;
        }
    }

    /// After an error the kernel has its last good rules, and the next call starts by reading them.
    pub fn apply(&mut self) -> Result<Applied, Error> {
        let mut applied = Applied::default();
        if let Err(error) = self.apply_rules(&mut applied) {
            self.resync_rules();
            return Err(error);
        }
        self.apply_routes(&mut applied);
        self.fast_path.apply();
        self.send_conntrack_jobs(applied.repaired.contains(&Repaired::Rules));
        self.started = true;
        Ok(applied)
    }

    fn resync_rules(&mut self) {
        for table in self.desired.tables() {
            table.request_resync();
        }
    }

    fn pending_rules(&mut self) -> Result<Batch, Error> {
        let mut batch = Batch::default();
        for table in self.desired.tables() {
            table.resync_if_requested(&mut self.nftables, &mut batch)?;
            table.write(&mut batch);
        }
        self.desired.write_cleanup(&mut batch);
        Ok(batch)
    }

    fn apply_rules(&mut self, applied: &mut Applied) -> Result<(), Error> {
        let batch = self.pending_rules()?;
        let changed = !batch.is_empty();
        let start = Instant::now();
        if batch.size() < LARGE_BATCH {
            self.nftables.commit(batch)?;
        } else {
            self.commit_without_listening(batch)?;
        }
        applied.kernel_time += start.elapsed();
        if std::mem::take(&mut self.rules_disturbed) && changed && self.started {
            applied.repaired.push(Repaired::Rules);
        }
        Ok(())
    }

    /// If anyone else committed meanwhile, it is not known what they changed, so a resync follows.
    fn commit_without_listening(&mut self, batch: Batch) -> Result<(), Error> {
        let before = self.foreign_commits()?;
        self.rule_monitor.listen(false)?;
        let committed = self.nftables.commit(batch);
        self.rule_monitor.listen(true)?;
        committed?;
        if self.foreign_commits()? != before {
            self.resync_rules();
            let repairs = self.pending_rules()?;
            self.nftables.commit(repairs)?;
        }
        Ok(())
    }

    /// The ruleset's generation counts everyone's commits.
    fn foreign_commits(&mut self) -> Result<u32, Error> {
        Ok(self
            .nftables
            .generation()?
            .wrapping_sub(self.nftables.commits()))
    }

    fn apply_routes(&mut self, applied: &mut Applied) {
        let Some(network) = &mut self.desired.pod_network else {
            return;
        };
        let start = Instant::now();
        let outcome = network.routes.apply(&mut self.routing);
        applied.kernel_time += start.elapsed();
        applied.route_failures = outcome.failures;
        applied.read_routes = outcome.resynced;
        if std::mem::take(&mut self.routes_disturbed) && outcome.changed && self.started {
            applied.repaired.push(Repaired::Routes);
        }
    }

    /// Before the first `apply`, and while the rules were damaged, connections and affinity entries
    /// may have come to lead anywhere. At the start, every frontend has a job already.
    fn send_conntrack_jobs(&mut self, rules_repaired: bool) {
        if rules_repaired {
            self.desired.resync_conntrack();
        }
        if rules_repaired || !self.started && self.desired.has_services() {
            self.desired.conntrack_jobs.push(Job::ResyncAffinity);
        }
        if !self.desired.conntrack_jobs.is_empty() {
            self.conntrack
                .send(std::mem::take(&mut self.desired.conntrack_jobs));
        }
    }
}
