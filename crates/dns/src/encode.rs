//! Writes the replies that this server makes itself.

use hickory_proto::ProtoError;
use hickory_proto::op::{Header, HeaderCounts, Message};
use hickory_proto::rr::{Name, Record};
use hickory_proto::serialize::binary::{BinEncodable, BinEncoder};

use crate::edns::Edns;
use crate::packet::{HEADER_BYTES, POINTER_BITS};
use crate::wire::PLAIN_UDP_BYTES;

/// A compression pointer has 14 bits for its offset.
const MAX_POINTED_OFFSET: usize = 0x3fff;

struct Writer<'a> {
    encoder: BinEncoder<'a>,
    /// Where the last record that fits ends.
    end: usize,
    max_bytes: usize,
    /// The last name that owned a record, and a pointer to it. hickory compresses only a
    /// message's first 120 names, and a headless Service may have thousands of addresses.
    owner: Option<(&'a Name, [u8; 2])>,
}

fn pointer_to(offset: usize) -> Option<[u8; 2]> {
    let [high, low] = (offset as u16).to_be_bytes();
    (offset <= MAX_POINTED_OFFSET).then_some([high | POINTER_BITS, low])
}

impl<'a> Writer<'a> {
    /// Writes as many as fit, and returns their number.
    fn section(&mut self, records: &'a [Record]) -> u16 {
        let mut count = 0;
        for record in records {
            if self.record(record).is_err() || self.encoder.offset() > self.max_bytes {
                break;
            }
            self.end = self.encoder.offset();
            count += 1;
        }
        count
    }

    fn record(&mut self, record: &'a Record) -> Result<(), ProtoError> {
        let encoder = &mut self.encoder;
        let Some((_, pointer)) = self.owner.filter(|(name, _)| name.eq_case(&record.name)) else {
            record.emit(encoder)?;
            let pointer = match *encoder.slice_of(self.end, self.end + 2) {
                [high, low] if high >= POINTER_BITS => Some([high, low]),
                _ => pointer_to(self.end),
            };
            self.owner = pointer.map(|pointer| (&record.name, pointer));
            return Ok(());
        };
        encoder.emit_vec(&pointer)?;
        record.record_type().emit(encoder)?;
        record.dns_class.emit(encoder)?;
        encoder.emit_u32(record.ttl)?;
        let place = encoder.place::<u16>()?;
        record.data.emit(encoder)?;
        let length = encoder.len_since_place(&place);
        place.replace(encoder, length as u16)
    }
}

/// Leaves out what does not fit. The additional section goes as a whole, and needs no TC bit.
/// `edns` is the client's.
pub fn encode(reply: &Message, edns: Option<&Edns>, max_bytes: usize) -> Vec<u8> {
    let opt = edns.map(|edns| edns.for_reply(reply.metadata.response_code.high()));
    try_encode(reply, &opt.unwrap_or_default(), max_bytes).unwrap_or_default()
}

fn try_encode(reply: &Message, opt: &[u8], max_bytes: usize) -> Result<Vec<u8>, ProtoError> {
    let mut bytes = Vec::with_capacity(PLAIN_UDP_BYTES.into());
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.emit_vec(&[0; HEADER_BYTES])?;
    let queries = encoder.emit_all(reply.queries.iter())? as u16;
    let asked = reply.queries.first().map(|question| question.name());
    let mut writer = Writer {
        end: encoder.offset(),
        encoder,
        max_bytes: max_bytes - opt.len(),
        owner: asked.zip(pointer_to(HEADER_BYTES)),
    };
    let mut counts = HeaderCounts {
        queries,
        answers: writer.section(&reply.answers),
        ..HeaderCounts::default()
    };
    if usize::from(counts.answers) == reply.answers.len() {
        counts.authorities = writer.section(&reply.authorities);
    }
    let is_cut = usize::from(counts.answers + counts.authorities)
        < reply.answers.len() + reply.authorities.len();
    let mut end = writer.end;
    if !is_cut && usize::from(writer.section(&reply.additionals)) == reply.additionals.len() {
        (counts.additionals, end) = (reply.additionals.len() as u16, writer.end);
    }
    bytes.truncate(end);
    bytes.extend(opt);
    counts.additionals += u16::from(!opt.is_empty());
    let mut metadata = reply.metadata;
    metadata.truncation |= is_cut;
    bytes[..HEADER_BYTES].copy_from_slice(&Header { metadata, counts }.to_bytes()?);
    Ok(bytes)
}
