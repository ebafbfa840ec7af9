//! A client's query.

use hickory_proto::op::{Header, Message, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinEncodable};

use crate::edns::Edns;
use crate::packet::{Packet, flag};
use crate::wire::{EDNS_BYTES, PLAIN_UDP_BYTES, Transport};

pub struct Request {
    pub packet: Packet,
    metadata: Metadata,
    /// The first, if there are several.
    question: Option<Query>,
    pub edns: Option<Edns>,
    pub transport: Transport,
}

impl Request {
    /// Returns `None` if the bytes are malformed.
    pub fn parse(bytes: &[u8], transport: Transport) -> Option<Request> {
        let packet = Packet::parse(bytes).filter(|packet| packet.is_whole)?;
        let question = match packet.question() {
            [] => None,
            question => Some(Query::from_bytes(question).ok()?),
        };
        Some(Request {
            metadata: Header::from_bytes(bytes).ok()?.metadata,
            edns: Edns::of(&packet).ok()?,
            packet,
            question,
            transport,
        })
    }

    /// The longest reply that the client can be sent.
    pub fn max_bytes(&self) -> usize {
        usize::from(match (self.transport, &self.edns) {
            (Transport::Tcp, _) => u16::MAX,
            (Transport::Udp, None) => PLAIN_UDP_BYTES,
            (Transport::Udp, Some(edns)) => edns.max_payload.clamp(PLAIN_UDP_BYTES, EDNS_BYTES),
        })
    }

    /// The response code for a query that this server does not take.
    pub fn refusal(&self) -> Option<ResponseCode> {
        if self.metadata.op_code != OpCode::Query {
            return Some(ResponseCode::NotImp);
        }
        if self.edns.as_ref().is_some_and(|edns| edns.version > 0) {
            return Some(ResponseCode::BADVERS);
        }
        let (Some(question), 1) = (&self.question, self.packet.question_count()) else {
            return Some(ResponseCode::FormErr);
        };
        let is_transfer = matches!(question.query_type(), RecordType::AXFR | RecordType::IXFR);
        (question.query_class() != DNSClass::IN || is_transfer).then_some(ResponseCode::Refused)
    }

    pub fn empty_reply(&self) -> Message {
        let mut reply = Message::response(self.metadata.id, self.metadata.op_code);
        reply.metadata.recursion_desired = self.metadata.recursion_desired;
        reply.metadata.checking_disabled = self.metadata.checking_disabled;
        reply.metadata.recursion_available = true;
        reply.queries.extend(self.question.clone());
        reply
    }

    /// A record other than OPT is most likely TSIG, which signs the query and then the answer.
    /// Neither may be changed in more than its ID.
    pub fn is_signed(&self) -> bool {
        self.packet.records.iter().any(|span| !span.is_opt())
    }

    /// The query for an upstream. It has the client's flags, and EDNS only if the client has.
    /// `question` is not the client's own if a CNAME led out of the cluster's zone.
    pub fn for_upstream(&self, question: &Query) -> Option<Packet> {
        if self.is_signed() && self.question.as_ref() == Some(question) {
            return Some(self.packet.clone());
        }
        let flags = self.packet.flags() & (flag::RD | flag::AD | flag::CD);
        let mut query = Packet::with_question(flags, &question.to_bytes().ok()?);
        if let Some(edns) = &self.edns {
            query.push_opt(&edns.for_upstream());
        }
        Some(query)
    }
}
