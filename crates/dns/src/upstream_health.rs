//! Which upstream servers are silent, and which forward queries back to this server.
//!
//! A server that leaves one name unanswered may be waiting for that name's own servers. It counts
//! as silent only if it answers nothing else either, a probe included. Otherwise any pod could
//! change the order in which the servers are asked.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hickory_proto::rr::{Name, RecordType};
use marline_model::finding::{Code, Finding, Topic};
use tokio::time::timeout;

use crate::client::look_up;
use crate::lock;
use crate::telemetry::Telemetry;

/// A server that has not answered by then is probed, so that more is known when its turn ends.
pub const DOUBT_AFTER: Duration = Duration::from_millis(400);
const PROBE_TIMEOUT: Duration = Duration::from_millis(900);
/// After this, a server that was silent or looping gets another chance.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

pub struct UpstreamHealth {
    telemetry: Telemetry,
    servers: Mutex<HashMap<SocketAddr, Health>>,
}

#[derive(Default)]
struct Health {
    last_answer: Option<Instant>,
    /// When it last gave no answer at all, unless it has answered since.
    silent: Option<Instant>,
    /// When a probe last came back, unless a later one did not.
    looping: Option<Instant>,
    probe: Option<Probe>,
}

/// A query for a name that no one else would ask for. If it arrives here, the server loops.
struct Probe {
    name: String,
    /// The name is used again for a while, so that the server can answer from its cache.
    named: Instant,
    sent: Instant,
}

impl Health {
    fn code(&self) -> Option<Code> {
        let silent = self.silent.map(|_| Code::DnsUpstreamSilent);
        self.looping.map(|_| Code::DnsLoop).or(silent)
    }

    fn has_answered_since(&self, time: Instant) -> bool {
        self.last_answer >= Some(time)
    }

    /// Returns the name to ask for, unless a probe was sent within `pause`.
    fn begin_probe(&mut self, domain: &str, pause: Duration) -> Option<String> {
        let now = Instant::now();
        if self.probe.as_ref().is_some_and(|it| now < it.sent + pause) {
            return None;
        }
        self.probe.take_if(|it| now >= it.named + RECHECK_INTERVAL);
        let probe = self.probe.get_or_insert_with(|| {
            let name = format!("marline-loop-{:016x}.{domain}", fastrand::u64(..));
            Probe {
                name: name.trim_end_matches('.').to_owned(),
                named: now,
                sent: now,
            }
        });
        probe.sent = now;
        Some(probe.name.clone())
    }
}

impl UpstreamHealth {
    pub fn new(telemetry: Telemetry) -> Self {
        UpstreamHealth {
            telemetry,
            servers: Mutex::default(),
        }
    }

    /// Keeps the server's finding in step with what `edit` does.
    fn edit<T>(&self, server: SocketAddr, edit: impl FnOnce(&mut Health) -> T) -> T {
        let mut servers = lock(&self.servers);
        let health = servers.entry(server).or_default();
        let before = health.code();
        let result = edit(health);
        if health.code() != before {
            let finding = health.code().map(|code| match code {
                Code::DnsLoop => loop_finding(server),
                _ => silent_finding(server),
            });
            self.telemetry.report(Topic::DnsUpstream(server), finding);
        }
        result
    }

    /// Leaves out the servers that loop, and moves those that were silent just now to the end. They
    /// soon get their places back, since the first may be the only one that knows a site's names.
    pub fn in_order(
        self: &Arc<Self>,
        mut servers: Vec<SocketAddr>,
        domain: &str,
    ) -> Vec<SocketAddr> {
        servers.retain(|server| {
            let is_looping = self.edit(*server, |health| health.looping.is_some());
            if is_looping {
                self.check_for_loop(*server, domain);
            }
            !is_looping
        });
        servers.sort_by_cached_key(|server| {
            let since = self.edit(*server, |health| health.silent);
            since.is_some_and(|since| since.elapsed() < RECHECK_INTERVAL)
        });
        servers
    }

    /// For a server that is no longer in use.
    pub fn forget(&self, server: SocketAddr) {
        self.edit(server, |health| *health = Health::default());
        lock(&self.servers).remove(&server);
    }

    pub fn note_answer(&self, server: SocketAddr) {
        self.edit(server, |health| {
            (health.last_answer, health.silent) = (Some(Instant::now()), None);
        });
    }

    /// The server has not answered a query that began at `asked`.
    pub fn note_silence(&self, server: SocketAddr, asked: Instant) {
        self.edit(server, |health| {
            if !health.has_answered_since(asked) {
                health.silent = Some(Instant::now());
            }
        });
    }

    /// The server is slow to answer a query that began at `asked`.
    pub fn check_alive(self: &Arc<Self>, server: SocketAddr, domain: &str, asked: Instant) {
        if self.edit(server, |health| health.has_answered_since(asked)) {
            self.check_for_loop(server, domain);
        } else {
            self.probe(server, domain, DOUBT_AFTER);
        }
    }

    /// A forwarding loop looks like any other failure.
    pub fn check_for_loop(self: &Arc<Self>, server: SocketAddr, domain: &str) {
        self.probe(server, domain, RECHECK_INTERVAL);
    }

    fn probe(self: &Arc<Self>, server: SocketAddr, domain: &str, pause: Duration) {
        let name = self.edit(server, |health| health.begin_probe(domain, pause));
        let Some(Ok(name)) = name.map(|name| Name::from_ascii(format!("{name}."))) else {
            return;
        };
        let (this, sent) = (self.clone(), Instant::now());
        tokio::spawn(async move {
            let answer = timeout(PROBE_TIMEOUT, look_up(server, name, RecordType::HINFO)).await;
            if matches!(answer, Ok(Ok(_))) {
                this.note_answer(server);
            }
            // A probe that follows a catch at once may get the failure that the server has cached.
            let is_old = |caught: &mut Instant| *caught + RECHECK_INTERVAL / 2 < sent;
            this.edit(server, |health| health.looping.take_if(is_old));
        });
    }

    /// Whether a query for `name` is one of our own probes. If so, its server is marked as looping.
    pub fn catch_probe(&self, name: &str) -> bool {
        let has_probe = |health: &Health| health.probe.as_ref().is_some_and(|it| it.name == name);
        let probed = lock(&self.servers)
            .iter()
            .find_map(|(server, health)| has_probe(health).then_some(*server));
        if let Some(server) = probed {
            self.edit(server, |health| health.looping = Some(Instant::now()));
        }
        probed.is_some()
    }
}

fn loop_finding(server: SocketAddr) -> Finding {
    Finding::error(
        Code::DnsLoop,
        format!("the DNS upstream {server} sends queries back to the cluster's DNS"),
        "Name a real resolver with --dns-upstream.",
    )
}

fn silent_finding(server: SocketAddr) -> Finding {
    Finding::warning(
        Code::DnsUpstreamSilent,
        format!("the DNS upstream {server} does not answer"),
        "Check that it is up, that it does not forward to the cluster's DNS, or name another with \
         --dns-upstream.",
    )
}
