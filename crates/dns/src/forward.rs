//! Asks upstream servers for the names that are not the cluster's.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, Query, ResponseCode};
use marline_model::config::Upstream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout_at;

use crate::cache::{Cache, Key};
use crate::client::exchange;
use crate::resolv_conf;
use crate::telemetry::Telemetry;
use crate::upstream_health::{Failure, UpstreamHealth};
use crate::wire::{REPLACEMENT, text_of};

/// Each query in flight takes a socket for each server. The limit is for each domain, so that one
/// dead upstream does not starve the others.
const MAX_IN_FLIGHT: usize = 256;
/// For all upstreams together, so that a pod hears of a failure before its own timer runs out.
const TIMEOUT: Duration = Duration::from_millis(1800);
const RESOLV_CONF_MAX_AGE: Duration = Duration::from_secs(5);

pub struct Forwarder {
    upstreams: Vec<Upstream>,
    telemetry: Telemetry,
    health: UpstreamHealth,
    /// By domain. The empty one stands for all other names.
    in_flight: HashMap<String, Semaphore>,
    cache: Mutex<Cache>,
    host_nameservers: Mutex<Option<HostNameservers>>,
}

struct HostNameservers {
    read: Instant,
    servers: Vec<SocketAddr>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_within(name: &str, domain: &str) -> bool {
    let below = name.strip_suffix(domain);
    domain.is_empty() || below.is_some_and(|below| below.is_empty() || below.ends_with('.'))
}

/// Whether there is no point in asking another server.
fn is_final(answer: &Message) -> bool {
    !matches!(
        answer.metadata.response_code,
        ResponseCode::ServFail | ResponseCode::Refused
    )
}

impl Forwarder {
    pub fn new(upstreams: Vec<Upstream>, telemetry: Telemetry) -> Self {
        let in_flight = upstreams
            .iter()
            .map(|upstream| upstream.domain.clone())
            .chain([String::new()])
            .map(|domain| (domain, Semaphore::new(MAX_IN_FLIGHT)))
            .collect();
        Forwarder {
            upstreams,
            health: UpstreamHealth::new(telemetry.clone()),
            telemetry,
            in_flight,
            cache: Mutex::default(),
            host_nameservers: Mutex::default(),
        }
    }

    /// Returns `None` if no server answered.
    pub async fn resolve(&self, question: Query, dnssec_ok: bool) -> Option<Message> {
        let key = Key {
            name: text_of(question.name()),
            record_type: question.query_type(),
            dnssec_ok,
        };
        if self.health.catch_probe(&key.name) {
            return None;
        }
        if let Some(answer) = lock(&self.cache).get(&key, Instant::now()) {
            self.telemetry.answered_from("cache").inc();
            return Some(answer);
        }
        let domain = self.longest_domain_of(&key.name);
        let Some(answer) = self.ask_in_turn(domain, &question, dnssec_ok).await else {
            self.telemetry.answered_from("failure").inc();
            return None;
        };
        self.telemetry.answered_from("upstream").inc();
        // Names that differ only in replaced bytes would share a key.
        if !key.name.contains(REPLACEMENT) {
            lock(&self.cache).put(key, &answer, Instant::now());
        }
        Some(answer)
    }

    /// Of the domains that have an upstream, the longest that holds the name.
    fn longest_domain_of(&self, name: &str) -> Option<&str> {
        self.upstreams
            .iter()
            .map(|upstream| upstream.domain.as_str())
            .filter(|domain| is_within(name, domain))
            .max_by_key(|domain| domain.len())
    }

    /// The servers of a domain, or with none the host's, in the order in which to ask them.
    fn servers_for(&self, domain: Option<&str>) -> Vec<SocketAddr> {
        let mut servers = match domain {
            Some(domain) => self
                .upstreams
                .iter()
                .filter(|upstream| upstream.domain == domain)
                .map(|upstream| upstream.server)
                .collect(),
            None => self.host_nameservers(),
        };
        self.health.put_silent_last(&mut servers);
        servers
    }

    fn host_nameservers(&self) -> Vec<SocketAddr> {
        let mut known = lock(&self.host_nameservers);
        known.take_if(|known| known.read.elapsed() > RESOLV_CONF_MAX_AGE);
        let read = || HostNameservers {
            read: Instant::now(),
            servers: resolv_conf::nameservers(),
        };
        known.get_or_insert_with(read).servers.clone()
    }

    /// Asks the next server when the last has failed or is slow. A slow one's answer still counts.
    async fn ask_in_turn(
        &self,
        domain: Option<&str>,
        question: &Query,
        dnssec_ok: bool,
    ) -> Option<Message> {
        let servers = self.servers_for(domain);
        let domain = domain.unwrap_or_default();
        let _permit = self.in_flight.get(domain)?.try_acquire().ok()?;
        let deadline = tokio::time::Instant::now() + TIMEOUT;
        let mut exchanges = JoinSet::new();
        let mut unasked = servers.iter().copied();
        let mut unanswered = Vec::new();
        let mut best = None;
        while unasked.len() > 0 || !exchanges.is_empty() {
            if let Some(server) = unasked.next() {
                if self.health.is_looping(server) {
                    self.health.note_failure(server, Failure::Unusable, domain);
                    continue;
                }
                let question = question.clone();
                unanswered.push(server);
                exchanges
                    .spawn(async move { (server, exchange(server, &question, dnssec_ok).await) });
            }
            let until = if unasked.len() > 0 {
                deadline.min(tokio::time::Instant::now() + TIMEOUT / servers.len() as u32)
            } else {
                deadline
            };
            let (server, outcome) = match timeout_at(until, exchanges.join_next()).await {
                Ok(Some(Ok(finished))) => finished,
                Err(_) if until == deadline => break,
                _ => continue,
            };
            let failure = match outcome {
                Ok(answer) if is_final(&answer) => {
                    self.health.note_success(server);
                    // The servers that were asked after it have had too little time to be judged.
                    for slower in unanswered.into_iter().take_while(|other| *other != server) {
                        self.health.note_failure(slower, Failure::Silent, domain);
                    }
                    return Some(answer);
                }
                Ok(answer) => {
                    best = Some(answer);
                    Failure::Unusable
                }
                Err(_) => Failure::Silent,
            };
            unanswered.retain(|other| *other != server);
            self.health.note_failure(server, failure, domain);
        }
        for server in unanswered {
            self.health.note_failure(server, Failure::Silent, domain);
        }
        best
    }
}
