//! From an upstream's answer to the client's reply.

use hickory_proto::op::Message;
use hickory_proto::rr::rdata::NULL;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

use crate::edns::OPT_BYTES;
use crate::packet::{Packet, Section, Span, flag};
use crate::request::Request;
use crate::wire::EDNS_BYTES;

/// The reply to a request whose own question the upstream has answered.
pub fn relay(mut answer: Packet, request: &Request) -> Vec<u8> {
    answer.set_id(request.packet.id());
    if request.is_signed() && answer.bytes.len() <= request.max_bytes() {
        return answer.bytes;
    }
    answer.set_flags(flag::RA);
    // A client may mix the name's case at random, and expect the same mix back.
    let name = answer.question_name();
    answer.bytes[name.clone()].copy_from_slice(&request.packet.bytes[name]);
    shuffle_addresses(&mut answer);

    let code_high = answer.response_code().high();
    if request.edns.is_none() {
        answer.remove_opt();
    }
    cut_to_fit(&mut answer, request);
    if let Some(opt) = answer.opt() {
        answer.bytes[opt.class()].copy_from_slice(&EDNS_BYTES.to_be_bytes());
    } else if let Some(edns) = &request.edns {
        answer.push_opt(&edns.for_reply(code_high));
    }
    answer.bytes
}

/// Keeps room for an OPT record. The additional section goes as a whole, and needs no TC bit.
fn cut_to_fit(answer: &mut Packet, request: &Request) {
    let room = request.max_bytes() - request.edns.as_ref().map_or(0, |_| OPT_BYTES);
    let limit = answer.opt().map_or(room, |_| request.max_bytes());
    if answer.bytes.len() <= limit {
        return;
    }
    let records = &answer.records;
    let needed = records.partition_point(|span| span.section != Section::Additional);
    let fitting = records.partition_point(|span| span.end <= room);
    if fitting < needed {
        answer.set_flags(flag::TC);
    }
    answer.keep_first(fitting.min(needed));
}

fn decoder_at(answer: &Packet, offset: usize) -> BinDecoder<'_> {
    BinDecoder::new(&answer.bytes).clone(offset as u16)
}

fn owner(answer: &Packet, span: &Span) -> Option<Name> {
    Name::read(&mut decoder_at(answer, span.start)).ok()
}

/// Many clients use the first address only, and a cached answer would give all of them the same.
/// The records stay in their places and swap their data.
fn shuffle_addresses(answer: &mut Packet) {
    let name = |span: &Span| &answer.bytes[span.start..span.fields];
    let is_one_set = |one: &Span, other: &Span| {
        matches!(one.record_type.into(), RecordType::A | RecordType::AAAA)
            && (one.record_type, one.section) == (other.record_type, other.section)
            && one.data().len() == other.data().len()
            && (name(one) == name(other) || owner(answer, one) == owner(answer, other))
    };
    let sets: Vec<_> = answer.records.chunk_by(is_one_set).collect();
    for set in sets {
        for (index, span) in set.iter().enumerate().skip(1) {
            for (one, other) in span.data().zip(set[fastrand::usize(..=index)].data()) {
                answer.bytes.swap(one, other);
            }
        }
    }
}

/// Adds the answer's records to a reply that has the CNAMEs which led out of the cluster's zone.
pub fn append(reply: &mut Message, answer: &Packet) {
    reply.metadata.response_code = answer.response_code();
    reply.metadata.truncation = answer.has_flag(flag::TC);
    let mut answer = answer.clone();
    shuffle_addresses(&mut answer);
    for span in answer.records.iter().filter(|span| !span.is_opt()) {
        let section = match span.section {
            Section::Answer => &mut reply.answers,
            Section::Authority => &mut reply.authorities,
            Section::Additional => &mut reply.additionals,
        };
        section.extend(movable_record(&answer, span));
    }
}

/// Only data that may hold compressed names is decoded, since those must be written anew.
fn movable_record(answer: &Packet, span: &Span) -> Option<Record> {
    use RecordType::{CNAME, MX, NAPTR, NS, PTR, SOA, SRV};
    let code = RecordType::from(span.record_type);
    if matches!(code, CNAME | MX | NAPTR | NS | PTR | SOA | SRV)
        && let Ok(record) = Record::read(&mut decoder_at(answer, span.start))
    {
        return Some(record);
    }
    let rdata = match &answer.bytes[span.data()] {
        [] => NULL::new(),
        data => NULL::with(data.to_vec()),
    };
    let (name, ttl) = (owner(answer, span)?, answer.seconds_at(span.ttl().start));
    Some(Record::from_rdata(
        name,
        ttl,
        RData::Unknown { code, rdata },
    ))
}
