//! Asks upstream servers for the names that are not the cluster's.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::{Query, ResponseCode};
use marline_model::config::Upstream;
use marline_seats::{Seats, descriptor_limit};
use tokio::time::{timeout, timeout_at};

use crate::cache::{Cache, Key};
use crate::exchange::exchange;
use crate::packet::Packet;
use crate::request::Request;
use crate::telemetry::Telemetry;
use crate::upstream_health::{DOUBT_AFTER, UpstreamHealth};
use crate::wire::{Transport, text_of};
use crate::{SEAT_GRACE, lock, resolv_conf};

/// Each query in flight takes a socket for each server. The limits are for each domain, so that one
/// dead upstream does not starve the others.
const MAX_IN_FLIGHT: usize = 1024;
const MAX_IN_FLIGHT_EACH: usize = 256;
/// Where descriptors are scarce, there is one query in flight for so many of them.
const DESCRIPTORS_PART: usize = 16;
/// The servers' turns begin within this time.
const ROUND: Duration = Duration::from_millis(1800);
/// For all upstreams together, so that a pod hears of a failure before its own 5 s run out.
const TIMEOUT: Duration = Duration::from_secs(4);
/// The same once a server has answered with a failure, which the others will most likely repeat.
const TIMEOUT_AFTER_FAILURE: Duration = Duration::from_millis(2500);
/// How long the host's resolv.conf and the indexes of its links are taken to stay the same.
const SERVERS_MAX_AGE: Duration = Duration::from_secs(5);

pub struct Forwarder {
    /// By domain. The empty one stands for all other names.
    routes: HashMap<String, Route>,
    telemetry: Telemetry,
    health: Arc<UpstreamHealth>,
    cache: Mutex<Cache>,
}

/// Where the names under one domain go.
struct Route {
    domain: String,
    /// With none, the host's nameservers.
    upstreams: Vec<Upstream>,
    servers: Mutex<Option<Servers>>,
    in_flight: Seats,
}

struct Servers {
    read: Instant,
    addresses: Vec<SocketAddr>,
}

/// One query on its way to the servers of a route.
#[derive(Clone, Copy)]
struct Errand<'a> {
    route: &'a Route,
    query: &'a Packet,
    transport: Transport,
    started: Instant,
}

/// Whether there is no point in asking another server.
fn is_final(answer: &Packet) -> bool {
    use ResponseCode::{FormErr, NotImp, Refused, ServFail};
    !matches!(
        answer.response_code(),
        ServFail | Refused | FormErr | NotImp
    )
}

impl Route {
    fn new(domain: &str) -> Self {
        Route {
            domain: domain.to_owned(),
            upstreams: Vec::new(),
            servers: Mutex::default(),
            in_flight: Seats::new(MAX_IN_FLIGHT.min(descriptor_limit() / DESCRIPTORS_PART)),
        }
    }

    fn servers(&self, health: &UpstreamHealth) -> Vec<SocketAddr> {
        let mut known = lock(&self.servers);
        let stale = known.take_if(|known| known.read.elapsed() > SERVERS_MAX_AGE);
        let servers = known.get_or_insert_with(|| Servers {
            read: Instant::now(),
            addresses: self.read_servers(),
        });
        for old in stale.into_iter().flat_map(|stale| stale.addresses) {
            if !servers.addresses.contains(&old) {
                health.forget(old);
            }
        }
        servers.addresses.clone()
    }

    fn read_servers(&self) -> Vec<SocketAddr> {
        if self.upstreams.is_empty() {
            return resolv_conf::nameservers();
        }
        self.upstreams.iter().map(resolv_conf::address_of).collect()
    }
}

impl Forwarder {
    pub fn new(upstreams: Vec<Upstream>, telemetry: Telemetry) -> Self {
        let mut routes = HashMap::from([(String::new(), Route::new(""))]);
        for upstream in upstreams {
            let route = routes.entry(upstream.domain.clone());
            let route = route.or_insert_with_key(|domain| Route::new(domain));
            route.upstreams.push(upstream);
        }
        Forwarder {
            routes,
            health: Arc::new(UpstreamHealth::new(telemetry.clone())),
            telemetry,
            cache: Mutex::default(),
        }
    }

    /// Returns `None` if no server answered, or the client has too many queries in flight.
    pub async fn resolve(
        &self,
        request: &Request,
        question: &Query,
        client: IpAddr,
    ) -> Option<Packet> {
        let name = text_of(question.name());
        if self.health.catch_probe(&name) {
            return None;
        }
        let query = request.for_upstream(question)?;
        let key = Key::of(&query);
        if let Some(answer) = lock(&self.cache).get(&key, Instant::now()) {
            self.telemetry.answered_from("cache").inc();
            return Some(answer);
        }
        let errand = Errand {
            route: self.route_for(&name)?,
            query: &query,
            transport: request.transport,
            started: Instant::now(),
        };
        let Some(answer) = self.ask_within_share(errand, client).await else {
            self.telemetry.answered_from("failure").inc();
            return None;
        };
        self.telemetry.answered_from("upstream").inc();
        if !request.is_signed() {
            lock(&self.cache).put(key, &answer, client, Instant::now());
        }
        Some(answer)
    }

    /// That of the longest domain that holds the name.
    fn route_for(&self, name: &str) -> Option<&Route> {
        let parents = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
        let mut domains = [name].into_iter().chain(parents).chain([""]);
        domains.find_map(|domain| self.routes.get(domain))
    }

    async fn ask_within_share(&self, errand: Errand<'_>, client: IpAddr) -> Option<Packet> {
        let seats = &errand.route.in_flight;
        let seat = seats.try_take_up_to(client, MAX_IN_FLIGHT_EACH, SEAT_GRACE)?;
        // A query that lost its seat to this one closes its sockets first.
        tokio::task::yield_now().await;
        seat.hold(self.ask_in_turn(errand)).await?
    }

    /// Asks the next server when the last has failed or is slow. A slow one's answer still counts.
    async fn ask_in_turn(&self, errand: Errand<'_>) -> Option<Packet> {
        let Errand { route, started, .. } = errand;
        let servers = route.servers(&self.health);
        let mut unasked = self.health.in_order(servers, &route.domain).into_iter();
        let turn = ROUND / unasked.len().max(1) as u32;
        let mut deadline = started + TIMEOUT;
        let mut exchanges = FuturesUnordered::new();
        let (mut unanswered, mut failure) = (Vec::new(), None);
        while unasked.len() > 0 || !exchanges.is_empty() {
            if let Some(server) = unasked.next() {
                unanswered.push(server);
                exchanges.push(Box::pin(
                    async move { (server, self.ask(server, errand).await) },
                ));
            }
            let until = match unasked.len() {
                0 => deadline,
                _ => deadline.min(Instant::now() + turn),
            };
            let (server, outcome) = match timeout_at(until.into(), exchanges.next()).await {
                Ok(Some(finished)) => finished,
                Err(_) if until == deadline => break,
                _ => continue,
            };
            match outcome {
                Ok(answer) if is_final(&answer) => {
                    // The servers that were asked after it have had too little time to be judged.
                    for slower in unanswered.into_iter().take_while(|other| *other != server) {
                        self.health.note_silence(slower, started);
                    }
                    return Some(answer);
                }
                Ok(answer) => {
                    self.health.check_for_loop(server, &route.domain);
                    (failure, deadline) = (Some(answer), started + TIMEOUT_AFTER_FAILURE);
                }
                Err(_) => self.health.note_silence(server, started),
            }
            unanswered.retain(|other| *other != server);
        }
        for server in unanswered {
            self.health.note_silence(server, started);
        }
        failure
    }

    async fn ask(&self, server: SocketAddr, errand: Errand<'_>) -> io::Result<Packet> {
        let mut asking = pin!(exchange(server, errand.query, errand.transport));
        let answer = match timeout(DOUBT_AFTER, &mut asking).await {
            Ok(outcome) => outcome?,
            Err(_) => {
                let domain = &errand.route.domain;
                self.health.check_alive(server, domain, errand.started);
                asking.await?
            }
        };
        self.health.note_answer(server);
        Ok(answer)
    }
}
