//! Which upstream servers are silent, and which forward queries back to this server.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RecordType};
use marline_model::finding::{Code, Finding, Topic};
use tokio::time::timeout;

use crate::client::exchange;
use crate::telemetry::Telemetry;

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

pub struct UpstreamHealth {
    telemetry: Telemetry,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest probe of each server that is failing.
    probes: HashMap<SocketAddr, LoopProbe>,
    looping: HashSet<SocketAddr>,
    /// When each server last gave no answer at all.
    silent: HashMap<SocketAddr, Instant>,
}

/// A query for a name that no one else would ask for. If it arrives here, the server loops.
struct LoopProbe {
    sent: Instant,
    name: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    /// No answer came.
    Silent,
    /// It answered SERVFAIL or REFUSED, or is known to loop.
    Unusable,
}

impl UpstreamHealth {
    pub fn new(telemetry: Telemetry) -> Self {
        UpstreamHealth {
            telemetry,
            state: Mutex::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn report(&self, server: SocketAddr, finding: Option<Finding>) {
        self.telemetry.report(Topic::DnsUpstream(server), finding);
    }

    /// Moves the servers that were silent just now to the end. They soon get their places back,
    /// since the first server may be the only one that knows a site's own names.
    pub fn put_silent_last(&self, servers: &mut [SocketAddr]) {
        let state = self.state();
        servers.sort_by_key(|server| {
            let since = state.silent.get(server);
            since.is_some_and(|since| since.elapsed() < PROBE_INTERVAL)
        });
    }

    pub fn is_looping(&self, server: SocketAddr) -> bool {
        self.state().looping.contains(&server)
    }

    pub fn note_success(&self, server: SocketAddr) {
        self.state().silent.remove(&server);
        if self.state().probes.remove(&server).is_some() {
            self.report(server, None);
        }
    }

    /// A forwarding loop looks like any other failure, so this also probes the server for one.
    pub fn note_failure(&self, server: SocketAddr, failure: Failure, domain: &str) {
        if failure == Failure::Silent {
            self.state().silent.insert(server, Instant::now());
        }
        let Some(name) = self.begin_probe(server, domain) else {
            return;
        };
        self.report(
            server,
            (failure == Failure::Silent).then(|| silent_finding(server)),
        );
        if let Ok(name) = Name::from_ascii(format!("{name}.")) {
            let question = Query::query(name, RecordType::HINFO);
            tokio::spawn(async move {
                timeout(PROBE_TIMEOUT, exchange(server, &question, false)).await
            });
        }
    }

    /// Returns the name to ask for, unless the last probe is too recent.
    fn begin_probe(&self, server: SocketAddr, domain: &str) -> Option<String> {
        let mut state = self.state();
        if let Some(last) = state.probes.get(&server)
            && last.sent.elapsed() < PROBE_INTERVAL
        {
            return None;
        }
        let name = format!("marline-loop-{:016x}.{domain}", fastrand::u64(..));
        let name = name.trim_end_matches('.').to_owned();
        let probe = LoopProbe {
            sent: Instant::now(),
            name: name.clone(),
        };
        state.looping.remove(&server);
        state.probes.insert(server, probe);
        Some(name)
    }

    /// Whether a query for `name` is one of our own probes. If so, its server is marked as looping.
    pub fn catch_probe(&self, name: &str) -> bool {
        let mut state = self.state();
        let Some((&server, _)) = state.probes.iter().find(|(_, probe)| probe.name == name) else {
            return false;
        };
        state.looping.insert(server);
        let finding = Finding::error(
            Code::DnsLoop,
            format!("the DNS upstream {server} sends queries back to the cluster's DNS"),
            "Name a real resolver with --dns-upstream.",
        );
        self.report(server, Some(finding));
        true
    }
}

fn silent_finding(server: SocketAddr) -> Finding {
    Finding::warning(
        Code::DnsUpstreamSilent,
        format!("the DNS upstream {server} does not answer"),
        "Check that it is up, that it does not forward to the cluster's DNS, or name another with \
         --dns-upstream.",
    )
}
