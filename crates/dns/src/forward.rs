//! Asks upstream servers for the names that are not the cluster's.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hickory_proto::op::{Edns, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use marline_model::dns::DnsAnswer;
use marline_model::finding::{Code, Finding, Topic};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{timeout, timeout_at};

use super::answer::{EDNS_BYTES, text_of};
use super::cache::Cache;
use super::{read_framed, write_framed};
use crate::telemetry::Telemetry;
use marline_model::config::Upstream;

/// For each domain, so that one dead upstream does not starve the rest. Each takes a socket for
/// each server.
const MAX_IN_FLIGHT: usize = 256;
/// For all upstreams together, so that a pod hears of a failure before its own timer runs out.
const PATIENCE: Duration = Duration::from_millis(1800);
const PROBE_TIME: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const REREAD_AFTER: Duration = Duration::from_secs(5);

pub struct Forwarder {
    upstreams: Vec<Upstream>,
    telemetry: Telemetry,
    places: HashMap<String, Semaphore>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    cache: Cache,
    host_resolvers: Option<(Instant, Vec<SocketAddr>)>,
    /// When each failing server was last probed for a loop, and with what name.
    probes: HashMap<SocketAddr, (Instant, String)>,
    looping: HashSet<SocketAddr>,
    /// When each server last gave no answer at all.
    silent: HashMap<SocketAddr, Instant>,
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

fn host_resolvers() -> Vec<SocketAddr> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let addresses = text.lines().filter_map(|line| {
        line.strip_prefix("nameserver")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    });
    addresses
        .map(|address| SocketAddr::new(address, 53))
        .collect()
}

impl Forwarder {
    pub fn new(upstreams: Vec<Upstream>, telemetry: Telemetry) -> Self {
        let domains = upstreams.iter().map(|upstream| upstream.domain.clone());
        let places = |domain| (domain, Semaphore::new(MAX_IN_FLIGHT));
        Forwarder {
            places: domains.chain([String::new()]).map(places).collect(),
            upstreams,
            telemetry,
            inner: Mutex::default(),
        }
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those of the longest domain that holds the name, the ones that have just been silent last.
    /// The order soon returns, since only the first may know a site's own names.
    fn servers_for(&self, name: &str) -> (Vec<SocketAddr>, &str) {
        let holds = |domain: &str| {
            domain.is_empty()
                || name
                    .strip_suffix(domain)
                    .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let domain = self
            .upstreams
            .iter()
            .map(|upstream| upstream.domain.as_str())
            .filter(|domain| holds(domain))
            .max_by_key(|domain| domain.len());
        let mut inner = self.inner();
        let mut servers: Vec<_> = self
            .upstreams
            .iter()
            .filter(|upstream| Some(upstream.domain.as_str()) == domain)
            .map(|upstream| upstream.server)
            .collect();
        if domain.is_none() {
            inner
                .host_resolvers
                .take_if(|(read, _)| read.elapsed() > REREAD_AFTER);
            servers.clone_from(
                &inner
                    .host_resolvers
                    .get_or_insert_with(|| (Instant::now(), host_resolvers()))
                    .1,
            );
        }
        servers.sort_by_key(|server| {
            let since = inner.silent.get(server);
            since.is_some_and(|since| since.elapsed() < PROBE_INTERVAL)
        });
        (servers, domain.unwrap_or_default())
    }

    pub async fn resolve(&self, question: Query, dnssec: bool) -> Option<Message> {
        let key = (text_of(question.name()), question.query_type(), dnssec);
        let count = |source| {
            self.telemetry
                .queries
                .get_or_create(&[("source", source)])
                .inc()
        };
        if self.notice_own_probe(&key.0) {
            return None;
        }
        if let Some(answer) = self.inner().cache.get(&key, Instant::now()) {
            count("cache");
            return Some(answer);
        }
        let (servers, domain) = self.servers_for(&key.0);
        let best = self.ask_in_turn(&servers, domain, &question, dnssec).await;
        count(if best.is_some() {
            "upstream"
        } else {
            "failure"
        });
        // Different names with odd bytes can share a key.
        best.inspect(|answer| {
            if !key.0.contains('?') {
                self.inner().cache.put(key, answer, Instant::now())
            }
        })
    }

    /// Asks the next server when the last has failed or is slow. A slow one's answer still counts.
    async fn ask_in_turn(
        &self,
        servers: &[SocketAddr],
        domain: &str,
        question: &Query,
        dnssec: bool,
    ) -> Option<Message> {
        let _place = self.places.get(domain)?.try_acquire().ok()?;
        let end = tokio::time::Instant::now() + PATIENCE;
        let (mut exchanges, mut awaited, mut best) = (JoinSet::new(), Vec::new(), None);
        let mut waiting = servers.iter().copied();
        while waiting.len() > 0 || !exchanges.is_empty() {
            if let Some(server) = waiting.next() {
                if self.inner().looping.contains(&server) {
                    self.note_failure(server, false, domain);
                    continue;
                }
                let question = question.clone();
                awaited.push(server);
                exchanges
                    .spawn(async move { (server, exchange(server, &question, dnssec).await.ok()) });
            }
            let turn = PATIENCE / servers.len() as u32;
            let until = if waiting.len() > 0 {
                end.min(tokio::time::Instant::now() + turn)
            } else {
                end
            };
            let (server, answer) = match timeout_at(until, exchanges.join_next()).await {
                Ok(Some(Ok(outcome))) => outcome,
                Err(_) if until == end => break,
                _ => continue,
            };
            let code = answer.as_ref().map(|answer| answer.metadata.response_code);
            best = answer.or(best);
            if !matches!(
                code,
                None | Some(ResponseCode::ServFail | ResponseCode::Refused)
            ) {
                self.note_working(server);
                // Those asked after it have had too little time to be judged.
                awaited = awaited
                    .into_iter()
                    .take_while(|other| *other != server)
                    .collect();
                break;
            }
            awaited.retain(|other| *other != server);
            self.note_failure(server, code.is_none(), domain);
        }
        for server in awaited {
            self.note_failure(server, true, domain);
        }
        best
    }

    fn report(&self, server: SocketAddr, finding: Option<Finding>) {
        self.telemetry.report(Topic::DnsUpstream(server), finding);
    }

    fn note_working(&self, server: SocketAddr) {
        self.inner().silent.remove(&server);
        if self.inner().probes.remove(&server).is_some() {
            self.report(server, None);
        }
    }

    /// Sends a name that no one else would ask for. If it comes back here, the server loops.
    fn note_failure(&self, server: SocketAddr, silent: bool, domain: &str) {
        let name = format!("marline-loop-{:016x}.{domain}", fastrand::u64(..))
            .trim_end_matches('.')
            .to_owned();
        {
            let mut inner = self.inner();
            if silent {
                inner.silent.insert(server, Instant::now());
            }
            if inner
                .probes
                .get(&server)
                .is_some_and(|(sent, _)| sent.elapsed() < PROBE_INTERVAL)
            {
                return;
            }
            inner.looping.remove(&server);
            inner.probes.insert(server, (Instant::now(), name.clone()));
        }
        let fix = "Check that it is up, that it does not forward to the cluster's DNS, or name \
                   another with --dns-upstream.";
        self.report(
            server,
            silent.then(|| {
                Finding::warning(
                    Code::DnsUpstreamSilent,
                    format!("the DNS upstream {server} does not answer"),
                    fix,
                )
            }),
        );
        if let Ok(name) = Name::from_ascii(format!("{name}.")) {
            tokio::spawn(async move {
                timeout(
                    PROBE_TIME,
                    exchange(server, &Query::query(name, RecordType::HINFO), false),
                )
                .await
            });
        }
    }

    fn notice_own_probe(&self, name: &str) -> bool {
        let mut inner = self.inner();
        let Some(server) = inner
            .probes
            .iter()
            .find(|(_, (_, probe))| probe == name)
            .map(|(server, _)| *server)
        else {
            return false;
        };
        inner.looping.insert(server);
        self.report(
            server,
            Some(Finding::error(
                Code::DnsLoop,
                format!("the DNS upstream {server} sends queries back to the cluster's DNS"),
                "Name a real resolver with --dns-upstream.",
            )),
        );
        true
    }
}

/// Asks one server for a name's IPv4 addresses, or if it has none, its IPv6 ones.
pub async fn ask(server: IpAddr, name: &str) -> DnsAnswer {
    match ask_for(server, name, RecordType::A).await {
        DnsAnswer::Found(none) if none.is_empty() => ask_for(server, name, RecordType::AAAA).await,
        heard => heard,
    }
}

async fn ask_for(server: IpAddr, name: &str, kind: RecordType) -> DnsAnswer {
    let Ok(name) = Name::from_ascii(format!("{name}.")) else {
        return DnsAnswer::Missing;
    };
    let answer = timeout(
        2 * PATIENCE,
        exchange(
            SocketAddr::new(server, 53),
            &Query::query(name, kind),
            false,
        ),
    )
    .await;
    match answer
        .ok()
        .and_then(Result::ok)
        .map(|answer| (answer.metadata.response_code, answer.answers))
    {
        Some((ResponseCode::NoError, records)) => DnsAnswer::Found(
            records
                .iter()
                .filter_map(|record| record.data.ip_addr())
                .collect(),
        ),
        Some((ResponseCode::NXDomain, _)) => DnsAnswer::Missing,
        _ => DnsAnswer::Failure,
    }
}

/// A socket of its own gives each query a random port, and `connect` shuts out other senders.
async fn exchange(server: SocketAddr, question: &Query, dnssec: bool) -> io::Result<Message> {
    let mut query = Message::query();
    query.metadata.id = u16::from_ne_bytes(random()?);
    query.metadata.recursion_desired = true;
    let mut edns = Edns::new();
    edns.set_max_payload(EDNS_BYTES).set_dnssec_ok(dnssec);
    query.add_query(question.clone()).set_edns(edns);
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let parse = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|answer| {
            answer.metadata.id == query.metadata.id
                && answer.metadata.message_type == MessageType::Response
                && answer.queries == query.queries
        })
    };

    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut buffer = vec![0; 4096];
    loop {
        let length = socket.recv(&mut buffer).await?;
        match parse(&buffer[..length]) {
            Some(answer) if answer.metadata.truncation => break,
            Some(answer) => return Ok(answer),
            None => {}
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, &bytes).await?;
    parse(&read_framed(&mut stream, u16::MAX.into()).await?)
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}
