//! Turns the plan into kernel objects, and keeps them there.
//!
//! [`Dataplane::record`] takes a delta. [`Dataplane::apply`] writes what differs, and is the only thing that
//! does.

mod fast_path;
mod hooks;
pub mod host;
pub mod kube_proxy;
mod pods;
mod policy;
pub mod requirements;
pub mod reset;
mod routes;
mod services;
mod sweeper;
mod table;
mod watch;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fast_path::FastPath;
use hooks::slot;
use marline_model::net::IpFamily;
use marline_model::node::Network;
use marline_model::plan::PlanDelta;
use marline_model::pods::HostPortChange;
use marline_model::routing::Peer;
use marline_model::services::{Backends, Dispatch, Frontend, FrontendType};
pub use marline_netlink::Error;
use marline_netlink::nftables::{self, Batch, Nftables};
use marline_netlink::route::{self, Routing};
use pods::PodTable;
use policy::PolicyTable;
pub use policy::read_drops;
use routes::Routes;
use services::ServiceTable;
pub use services::read_frontends;
use sweeper::Job;
use table::Table;
pub use watch::Observed;

/// From this size on, not listening for changes makes a batch markedly faster.
const LARGE_BATCH: usize = 128 << 10;

/// Only the parts that this process is in charge of.
struct Tables {
    services: Vec<ServiceTable>,
    pods: Vec<PodTable>,
    policy: Vec<PolicyTable>,
}

impl Tables {
    /// Policy first: a cut batch must not connect what it has yet to guard.
    fn each(&mut self) -> impl Iterator<Item = &mut Table> {
        let policy = self.policy.iter_mut().map(|part| &mut part.table);
        policy
            .chain(self.pods.iter_mut().map(|part| &mut part.table))
            .chain(self.services.iter_mut().map(|part| &mut part.table))
    }

    fn pending(&mut self, kernel: &mut Nftables) -> Result<Batch, Error> {
        let mut batch = Batch::default();
        self.each()
            .try_for_each(|table| table.write(kernel, &mut batch))?;
        for part in &mut self.services {
            if part.drop_unused_rules() {
                part.table.write(kernel, &mut batch)?;
            }
        }
        Ok(batch)
    }
}

pub struct Dataplane {
    nftables: Nftables,
    routing: Routing,
    rule_monitor: nftables::Monitor,
    route_monitor: route::Monitor,
    tables: Tables,
    routes: Routes,
    fast_path: FastPath,
    sweeper: sweeper::Queue,
    /// Held back until the rules that they depend on are in the kernel.
    sweeps: Vec<Job>,
    started: bool,
    rules_disturbed: bool,
    routes_disturbed: bool,
}

#[derive(Debug, Default)]
pub struct Applied {
    pub kernel_time: Duration,
    /// What other software had changed and is now put back.
    pub repaired: Vec<&'static str>,
    pub route_failures: Vec<String>,
    /// Whether all routes were read back, which is dear in a large cluster.
    pub read_routes: bool,
}

impl Dataplane {
    pub fn open(services: bool, pods: bool) -> Result<Self, Error> {
        let (mut nftables, routing) = (Nftables::open()?, Routing::open()?);
        nftables.generation()?;
        let families = |wanted: bool| IpFamily::BOTH.into_iter().filter(move |_| wanted);
        Ok(Dataplane {
            rule_monitor: nftables::Monitor::open(&nftables)?,
            route_monitor: route::Monitor::open(&routing)?,
            tables: Tables {
                services: families(services).map(ServiceTable::new).collect(),
                pods: families(pods).map(PodTable::new).collect(),
                policy: families(pods).map(PolicyTable::new).collect(),
            },
            nftables,
            routing,
            routes: Routes::default(),
            fast_path: FastPath::default(),
            sweeper: sweeper::Queue::start()?,
            sweeps: Vec::new(),
            started: false,
            rules_disturbed: false,
            routes_disturbed: false,
        })
    }

    /// When one of these is readable, call `observe`.
    pub fn monitors(&self) -> [BorrowedFd<'_>; 2] {
        [self.rule_monitor.as_fd(), self.route_monitor.as_fd()]
    }

    /// Puts the fast path on the links from the next `apply` on, or takes an earlier agent's off.
    /// `report` is told, on another thread, how many links have it.
    pub fn start_fast_path(&mut self, wanted: bool, report: impl Fn(usize) + Send + 'static) {
        self.fast_path.start(wanted, report);
    }

    /// Takes the data plane's parts of a delta. The next `apply` writes them.
    pub fn record(&mut self, delta: &PlanDelta) {
        if let Some(network) = delta.node.as_ref().and_then(|it| it.network.as_ref()) {
            self.configure_network(network);
        }
        if let Some(settings) = &delta.services.settings {
            for table in &mut self.tables.services {
                table.configure(settings);
            }
        }
        for (frontend, dispatch) in &delta.services.frontends {
            self.set_frontend(*frontend, dispatch);
        }
        for (name, peer) in &delta.routing.peers {
            self.set_peer(name, peer.clone());
        }
        if let Some(ranges) = &delta.routing.off_link_ranges {
            for table in &mut self.tables.pods {
                table.keep_off_links(ranges);
            }
        }
        for (link, addresses) in &delta.pods.links {
            self.fast_path.set_pod(link, addresses.is_some());
            self.routes.set_pod(link, addresses.clone());
        }
        for change in &delta.pods.host_ports {
            self.set_host_port(change);
        }
        self.fast_path.update_policy(&delta.policy);
        for table in &mut self.tables.policy {
            table.update(&delta.policy);
        }
        self.forget([&delta.pods.released[..], &delta.policy.departed].concat());
    }

    fn configure_network(&mut self, network: &Network) {
        for table in &mut self.tables.pods {
            table.configure(network);
        }
        self.fast_path.configure(network);
        self.routes.configure(network.clone());
    }

    fn set_frontend(&mut self, frontend: Frontend, now: &Option<Arc<Dispatch>>) {
        if let Some(table) = self.tables.services.get_mut(slot(frontend.address)) {
            let before = table.set(frontend, now.clone());
            self.sweeps.push(Job::Frontend {
                frontend,
                now: now.clone(),
                before,
            });
        }
    }

    fn set_peer(&mut self, name: &str, peer: Option<Peer>) {
        let old = self.routes.set_peer(name, peer.clone());
        for (version, present) in [(old, false), (peer, true)] {
            for (address, _) in version.iter().flat_map(|peer| &peer.addresses) {
                if let Some(table) = self.tables.pods.get_mut(slot(*address)) {
                    table.mark_node(*address, present);
                }
            }
        }
    }

    fn set_host_port(&mut self, change: &HostPortChange) {
        let HostPortChange {
            frontend,
            before,
            now,
        } = *change;
        let Some(table) = self.tables.pods.get_mut(slot(frontend.address)) else {
            return;
        };
        if let Some(target) = before {
            table.mark_host_port(&frontend, target, false);
        }
        if let Some(target) = now {
            table.mark_host_port(&frontend, target, true);
        }
        // A UDP flow that began before the pod would otherwise keep missing it.
        let dispatch = |target| Dispatch {
            service: Default::default(),
            created: 0,
            frontend_type: FrontendType::NodePort,
            backends: Backends::To([target].into_iter().collect()),
            from_outside: None,
            affinity_seconds: None,
            allowed_sources: None,
            nearby: [].into(),
        };
        self.sweeps.push(Job::Frontend {
            frontend,
            now: now.map(dispatch).map(Arc::new),
            before: None,
        });
    }

    /// Whether any Service may send new connections to this address of a local pod.
    pub fn sends_to(&self, address: IpAddr) -> bool {
        self.tables
            .services
            .get(slot(address))
            .is_some_and(|table| table.sends_to(address))
    }

    pub fn routes_to(&self, pod_link: &str) -> bool {
        self.routes.has_pod(pod_link)
    }

    /// Drops the tracked connections of addresses that have lost their pods.
    pub fn forget(&mut self, addresses: Vec<IpAddr>) {
        if !addresses.is_empty() {
            self.sweeps.push(Job::Forget(addresses));
        }
    }

    /// Calls `then`, on another thread, once all that is recorded so far has taken full effect.
    pub fn when_settled(&mut self, then: impl FnOnce() + Send + 'static) {
        self.sweeps.push(Job::Then(Box::new(then)));
    }

    /// After an error the kernel has its last good rules, and the next call starts by reading them.
    pub fn apply(&mut self) -> Result<Applied, Error> {
        let mut applied = Applied::default();
        if let Err(error) = self.commit(&mut applied) {
            self.tables.each().for_each(Table::doubt);
            return Err(error);
        }
        if !self.tables.pods.is_empty() {
            let started = Instant::now();
            let outcome = self.routes.apply(&mut self.routing);
            applied.kernel_time += started.elapsed();
            applied.route_failures = outcome.failures;
            applied.read_routes = outcome.read_back;
            applied.repaired.extend(
                (std::mem::take(&mut self.routes_disturbed) && outcome.written > 0 && self.started)
                    .then_some("routes"),
            );
        }
        if !self.started && !self.tables.services.is_empty() || applied.repaired.contains(&"rules")
        {
            let all = self
                .tables
                .services
                .iter()
                .flat_map(ServiceTable::frontends)
                .filter(|_| self.started);
            self.sweeps
                .extend(all.map(|(frontend, dispatch)| Job::Frontend {
                    frontend: *frontend,
                    now: Some(dispatch.clone()),
                    before: None,
                }));
            self.sweeps.push(Job::AllAffinity);
        }
        self.started = true;
        self.fast_path.apply();
        if !self.sweeps.is_empty() {
            self.sweeper.send(std::mem::take(&mut self.sweeps));
        }
        Ok(applied)
    }

    fn commit(&mut self, applied: &mut Applied) -> Result<(), Error> {
        let batch = self.tables.pending(&mut self.nftables)?;
        let (started, written) = (Instant::now(), !batch.is_empty());
        if batch.size() < LARGE_BATCH {
            self.nftables.commit(batch)?;
        } else {
            // The generation tells whether anyone else wrote while we were not listening.
            let others = |kernel: &mut Nftables| {
                Ok::<_, Error>(kernel.generation()?.wrapping_sub(kernel.commits()))
            };
            let before = others(&mut self.nftables)?;
            self.rule_monitor.listen(false)?;
            let committed = self.nftables.commit(batch);
            self.rule_monitor.listen(true)?;
            committed?;
            if others(&mut self.nftables)? != before {
                self.tables.each().for_each(Table::doubt);
                let again = self.tables.pending(&mut self.nftables)?;
                self.nftables.commit(again)?;
            }
        }
        applied.kernel_time += started.elapsed();
        applied.repaired.extend(
            (std::mem::take(&mut self.rules_disturbed) && written && self.started)
                .then_some("rules"),
        );
        Ok(())
    }
}
