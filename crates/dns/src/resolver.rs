//! From a query's bytes to a reply's.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RecordType};
use marline_model::config::DnsConfig;
use marline_model::dns::Zone;
use prometheus_client::metrics::counter::Counter;

use crate::authority::Authority;
use crate::forward::Forwarder;
use crate::telemetry::Telemetry;
use crate::wire::{EDNS_BYTES, PLAIN_UDP_BYTES, edns, encode};

const HEADER_BYTES: usize = 12;
/// In the header's third byte. It is set in a response.
const QR_BIT: u8 = 0x80;

pub struct Resolver {
    zone: RwLock<Zone>,
    /// Rises with each change of the zone, so that cached responses can be checked without a lock.
    zone_version: AtomicU64,
    authority: Authority,
    forwarder: Forwarder,
    pub telemetry: Telemetry,
    pub answered_locally: Counter,
}

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

pub enum Outcome {
    Ignore,
    Reply(Vec<u8>),
    Forward(Box<Pending>),
}

/// A reply that waits for an upstream's answer to `question`.
pub struct Pending {
    pub reply: Message,
    pub question: Query,
    max_bytes: usize,
}

impl Resolver {
    pub fn new(config: DnsConfig, telemetry: Telemetry) -> Self {
        let zone = Zone::new(&config.domain);
        Resolver {
            authority: Authority::new(&zone.domain, telemetry.started as u32),
            zone: RwLock::new(zone),
            zone_version: AtomicU64::new(0),
            forwarder: Forwarder::new(config.upstreams, telemetry.clone()),
            answered_locally: telemetry.answered_from("cluster"),
            telemetry,
        }
    }

    pub fn edit_zone(&self) -> RwLockWriteGuard<'_, Zone> {
        let zone = self.zone.write().unwrap_or_else(PoisonError::into_inner);
        // The version rises under the lock, so whoever sees the new one also reads the new zone.
        self.zone_version.fetch_add(1, Ordering::SeqCst);
        zone
    }

    pub fn zone_version(&self) -> u64 {
        self.zone_version.load(Ordering::SeqCst)
    }

    /// Does all that needs no upstream.
    pub fn answer(&self, bytes: &[u8], transport: Transport) -> Outcome {
        let query = match Message::from_vec(bytes) {
            Ok(query) if query.metadata.message_type == MessageType::Query => query,
            // Two servers that answered responses could keep each other busy for ever.
            Ok(_) => return Outcome::Ignore,
            Err(_) => return answer_malformed(bytes),
        };
        let max_bytes = usize::from(match transport {
            Transport::Udp => query.max_payload().clamp(PLAIN_UDP_BYTES, EDNS_BYTES),
            Transport::Tcp => u16::MAX,
        });
        let refusal = refusal(&query);
        let mut reply = empty_reply(query);
        if let Some(code) = refusal {
            reply.metadata.response_code = code;
        } else {
            let zone = self.zone.read().unwrap_or_else(PoisonError::into_inner);
            if let Some(question) = self.authority.answer(&zone, &mut reply) {
                return Outcome::Forward(Box::new(Pending {
                    reply,
                    question,
                    max_bytes,
                }));
            }
        }
        self.answered_locally.inc();
        Outcome::Reply(encode(reply, max_bytes))
    }

    pub async fn forward(&self, pending: Pending) -> Vec<u8> {
        let Pending {
            mut reply,
            question,
            max_bytes,
        } = pending;
        let dnssec_ok = reply
            .edns
            .as_ref()
            .is_some_and(|edns| edns.flags().dnssec_ok);
        match self.forwarder.resolve(question, dnssec_ok).await {
            Some(mut answer) => {
                reply.metadata.response_code = answer.metadata.response_code;
                // The reply may hold the CNAMEs that led out of the zone.
                reply.answers.append(&mut answer.answers);
                reply.authorities = answer.authorities;
                reply.additionals = answer.additionals;
            }
            None => reply.metadata.response_code = ResponseCode::ServFail,
        }
        encode(reply, max_bytes)
    }
}

/// Only what has at least the header of a query gets a FORMERR.
fn answer_malformed(bytes: &[u8]) -> Outcome {
    match bytes.first_chunk::<HEADER_BYTES>() {
        Some([high, low, flags, ..]) if flags & QR_BIT == 0 => {
            let id = u16::from_be_bytes([*high, *low]);
            let reply = Message::error_msg(id, OpCode::Query, ResponseCode::FormErr);
            Outcome::Reply(encode(reply, PLAIN_UDP_BYTES.into()))
        }
        _ => Outcome::Ignore,
    }
}

/// The response code for a query that this server does not take.
fn refusal(query: &Message) -> Option<ResponseCode> {
    if query.metadata.op_code != OpCode::Query {
        return Some(ResponseCode::NotImp);
    }
    if query.version() > 0 {
        return Some(ResponseCode::BADVERS);
    }
    let [question] = &query.queries[..] else {
        return Some(ResponseCode::FormErr);
    };
    let is_transfer = matches!(question.query_type(), RecordType::AXFR | RecordType::IXFR);
    (question.query_class() != DNSClass::IN || is_transfer).then_some(ResponseCode::Refused)
}

fn empty_reply(query: Message) -> Message {
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.checking_disabled = query.metadata.checking_disabled;
    reply.metadata.recursion_available = true;
    if let Some(asked) = &query.edns {
        reply.set_edns(edns(asked.flags().dnssec_ok));
    }
    reply.queries = query.queries;
    reply.queries.truncate(1);
    reply
}
