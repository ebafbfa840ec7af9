//! The OPT record of EDNS, RFC 6891.

use crate::packet::{Packet, TYPE_OPT, word_at};
use crate::wire::EDNS_BYTES;

/// The size of an OPT record without options.
pub const OPT_BYTES: usize = 11;
/// An option's code and length.
const OPTION_HEADER_BYTES: usize = 4;
/// The DO bit, among the record's flags.
const DNSSEC_OK: u16 = 0x8000;
/// COOKIE, TCP keepalive and padding concern one client and one server, so they are not forwarded.
const HOP_BY_HOP_OPTIONS: [u16; 3] = [10, 11, 12];

#[derive(Clone, Default)]
pub struct Edns {
    /// The largest datagram that the sender accepts.
    pub max_payload: u16,
    pub version: u8,
    flags: u16,
    /// Those that are to be forwarded, as they are on the wire.
    options: Vec<u8>,
}

pub struct Malformed;

impl Edns {
    pub fn of(packet: &Packet) -> Result<Option<Edns>, Malformed> {
        let mut records = packet.records.iter().filter(|span| span.is_opt());
        let Some(opt) = records.next() else {
            return Ok(None);
        };
        if records.next().is_some() {
            return Err(Malformed);
        }
        let word = |offset| word_at(&packet.bytes, offset).ok_or(Malformed);
        Ok(Some(Edns {
            max_payload: word(opt.class().start)?,
            version: packet.bytes[opt.ttl().start + 1],
            flags: word(opt.ttl().start + 2)?,
            options: forwarded_options(&packet.bytes[opt.data()]).ok_or(Malformed)?,
        }))
    }

    /// The record for a query that is forwarded for this sender.
    pub fn for_upstream(&self) -> Vec<u8> {
        record(0, self.flags, &self.options)
    }

    /// The record for a reply to this sender. `code_high` is the response code's upper 8 bits.
    pub fn for_reply(&self, code_high: u8) -> Vec<u8> {
        record(code_high, self.flags & DNSSEC_OK, &[])
    }
}

fn forwarded_options(mut all: &[u8]) -> Option<Vec<u8>> {
    let mut kept = Vec::new();
    while !all.is_empty() {
        let length = OPTION_HEADER_BYTES + usize::from(word_at(all, 2)?);
        let (option, rest) = all.split_at_checked(length)?;
        if !HOP_BY_HOP_OPTIONS.contains(&word_at(option, 0)?) {
            kept.extend(option);
        }
        all = rest;
    }
    Some(kept)
}

fn record(code_high: u8, flags: u16, options: &[u8]) -> Vec<u8> {
    let code_and_version = u16::from_be_bytes([code_high, 0]);
    let length = options.len() as u16;
    let fields = [TYPE_OPT, EDNS_BYTES, code_and_version, flags, length].map(u16::to_be_bytes);
    let root = [0];
    [&root, fields.as_flattened(), options].concat()
}
