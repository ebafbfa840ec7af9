//! From a query's bytes to a reply's.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{PoisonError, RwLock};

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::{CNAME, NS, PTR, SOA, SRV, TXT};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use marline_model::dns::{self, Lookup, Zone};
use prometheus_client::metrics::counter::Counter;

use super::forward::Forwarder;
use crate::telemetry::Telemetry;

/// Short, since asking again costs a pod next to nothing.
const TTL: u32 = 5;
const MAX_ALIASES: usize = 8;
/// Fits one packet on any path.
pub const EDNS_BYTES: u16 = 1232;

pub struct Resolver {
    pub zone: RwLock<Zone>,
    /// Rises while the zone is locked for a change.
    pub version: AtomicU64,
    pub telemetry: Telemetry,
    forwarder: Forwarder,
    apex: Name,
    pub answered_here: Counter,
}

pub enum Outcome {
    Ignore,
    Reply(Vec<u8>),
    Ask(Box<Pending>),
}

/// A reply that waits for an upstream's part.
pub struct Pending {
    reply: Message,
    question: Query,
    room: usize,
}

fn name_of(text: &str) -> Name {
    Name::from_labels(text.split('.').map(str::as_bytes)).unwrap_or_else(|_| Name::root())
}

/// A dot inside a label must not pass for the end of one.
pub fn text_of(name: &Name) -> String {
    let mut text = String::with_capacity(name.len());
    for label in name.iter() {
        text.extend(label.iter().map(|byte| {
            if byte.is_ascii_graphic() && *byte != b'.' {
                char::from(byte.to_ascii_lowercase())
            } else {
                '?'
            }
        }));
        text.push('.');
    }
    text.pop();
    text
}

fn address_data(address: IpAddr) -> RData {
    match address {
        IpAddr::V4(address) => RData::A(address.into()),
        IpAddr::V6(address) => RData::AAAA(address.into()),
    }
}

/// What does not fit is left out: first the extras, then as many answers as must be.
fn encode(mut reply: Message, room: usize) -> Vec<u8> {
    loop {
        let bytes = reply.to_vec().unwrap_or_default();
        if bytes.len() <= room || reply.all_sections().next().is_none() {
            return bytes;
        }
        if std::mem::take(&mut reply.additionals).is_empty() {
            reply.metadata.truncation = true;
            reply.authorities.clear();
            reply.answers.truncate(
                (reply.answers.len() * room / bytes.len())
                    .min(reply.answers.len().saturating_sub(1)),
            );
        }
    }
}

impl Resolver {
    pub fn new(zone: RwLock<Zone>, forwarder: Forwarder, telemetry: Telemetry) -> Self {
        let apex = name_of(&zone.read().unwrap_or_else(PoisonError::into_inner).domain);
        let answered_here = telemetry
            .queries
            .get_or_create(&[("source", "cluster")])
            .clone();
        Resolver {
            zone,
            version: AtomicU64::new(0),
            telemetry,
            forwarder,
            apex,
            answered_here,
        }
    }

    pub fn take(&self, bytes: &[u8], over_tcp: bool) -> Outcome {
        let query = match (Message::from_vec(bytes), bytes) {
            (Ok(query), _) if query.metadata.message_type == MessageType::Query => query,
            (Err(_), [high, low, flags, ..]) if bytes.len() >= 12 && flags & 0x80 == 0 => {
                return Outcome::Reply(encode(
                    Message::error_msg(
                        u16::from_be_bytes([*high, *low]),
                        OpCode::Query,
                        ResponseCode::FormErr,
                    ),
                    512,
                ));
            }
            _ => return Outcome::Ignore,
        };
        let room = if over_tcp {
            u16::MAX
        } else {
            query.max_payload().clamp(512, EDNS_BYTES)
        }
        .into();
        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.checking_disabled = query.metadata.checking_disabled;
        reply.metadata.recursion_available = true;
        if let Some(asked) = &query.edns {
            let mut edns = Edns::new();
            edns.set_max_payload(EDNS_BYTES)
                .set_dnssec_ok(asked.flags().dnssec_ok);
            reply.set_edns(edns);
        }
        let refusal = match &query.queries[..] {
            _ if query.metadata.op_code != OpCode::Query => Some(ResponseCode::NotImp),
            _ if query.version() > 0 => Some(ResponseCode::BADVERS),
            [only]
                if only.query_class() != DNSClass::IN
                    || matches!(only.query_type(), RecordType::AXFR | RecordType::IXFR) =>
            {
                Some(ResponseCode::Refused)
            }
            [_] => None,
            _ => Some(ResponseCode::FormErr),
        };
        reply.queries.extend(query.queries.into_iter().take(1));
        if let Some(code) = refusal {
            reply.metadata.response_code = code;
        } else if let Some(question) = self.answer_locally(&mut reply) {
            return Outcome::Ask(Box::new(Pending {
                reply,
                question,
                room,
            }));
        }
        self.answered_here.inc();
        Outcome::Reply(encode(reply, room))
    }

    /// Returns the question that is left for an upstream, if any is.
    fn answer_locally(&self, reply: &mut Message) -> Option<Query> {
        let (mut name, wanted) = reply
            .queries
            .first()
            .map(|query| (query.name().clone(), query.query_type()))?;
        let zone = self.zone.read().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..MAX_ALIASES {
            let records = match zone.look_up(&text_of(&name)) {
                Lookup::Elsewhere => return Some(Query::query(name, wanted)),
                Lookup::Found(records) => records,
                Lookup::Missing => {
                    reply.metadata.response_code = ResponseCode::NXDomain;
                    Vec::new()
                }
            };
            reply.metadata.authoritative = true;
            if let ([dns::Record::Alias(target)], false) = (
                &records[..],
                matches!(wanted, RecordType::CNAME | RecordType::ANY),
            ) {
                let target = name_of(target);
                reply.answers.push(Record::from_rdata(
                    std::mem::replace(&mut name, target.clone()),
                    TTL,
                    RData::CNAME(CNAME(target)),
                ));
                continue;
            }
            let first = reply.answers.len();
            records
                .into_iter()
                .for_each(|record| self.add(reply, &name, record, wanted));
            // Many clients use the first address only.
            fastrand::shuffle(&mut reply.answers[first..]);
            if reply.answers.len() == first {
                let zone = if self.apex.zone_of(&name) {
                    self.apex.clone()
                } else {
                    name.trim_to(2)
                };
                reply
                    .authorities
                    .push(Record::from_rdata(zone, TTL, self.soa()));
            }
            return None;
        }
        reply.answers.clear();
        reply.metadata.response_code = ResponseCode::ServFail;
        None
    }

    fn within_apex(&self, labels: &str) -> Name {
        name_of(labels)
            .append_domain(&self.apex)
            .unwrap_or_else(|_| self.apex.clone())
    }

    fn soa(&self) -> RData {
        RData::SOA(SOA::new(
            self.within_apex("ns.dns"),
            self.within_apex("hostmaster"),
            self.telemetry.started as u32,
            7200,
            1800,
            86_400,
            TTL,
        ))
    }

    fn add(&self, reply: &mut Message, name: &Name, record: dns::Record, wanted: RecordType) {
        let data = match record {
            dns::Record::Address(address) => address_data(address),
            dns::Record::Pointer(target) => RData::PTR(PTR(name_of(&target))),
            dns::Record::Alias(target) => RData::CNAME(CNAME(name_of(&target))),
            dns::Record::Text(text) => match TXT::try_from(text.to_owned()) {
                Ok(text) => RData::TXT(text),
                Err(_) => return,
            },
            dns::Record::Apex if wanted == RecordType::NS => {
                RData::NS(NS(self.within_apex("ns.dns")))
            }
            dns::Record::Apex => self.soa(),
            dns::Record::Service {
                port,
                target,
                addresses,
            } => {
                let target = name_of(&target);
                reply.additionals.extend(
                    addresses
                        .into_iter()
                        .filter(|_| wanted == RecordType::SRV)
                        .map(|address| {
                            Record::from_rdata(target.clone(), TTL, address_data(address))
                        }),
                );
                RData::SRV(SRV::new(0, 100, port, target))
            }
        };
        if wanted == data.record_type() || wanted == RecordType::ANY {
            reply
                .answers
                .push(Record::from_rdata(name.clone(), TTL, data));
        }
    }

    pub async fn finish(&self, pending: Pending) -> Vec<u8> {
        let Pending {
            mut reply,
            question,
            room,
        } = pending;
        let dnssec = reply
            .edns
            .as_ref()
            .is_some_and(|edns| edns.flags().dnssec_ok);
        match self.forwarder.resolve(question, dnssec).await {
            Some(mut answer) => {
                reply.metadata.response_code = answer.metadata.response_code;
                reply.answers.append(&mut answer.answers);
                (reply.authorities, reply.additionals) = (answer.authorities, answer.additionals);
            }
            None => reply.metadata.response_code = ResponseCode::ServFail,
        }
        encode(reply, room)
    }
}
