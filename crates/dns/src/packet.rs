//! A message as bytes, of which only the framing is read.
//!
//! What a record holds is the business of the client and the upstream. Records are never moved,
//! since compressed names point to earlier bytes, so a message can only be cut short.

use std::ops::Range;

use hickory_proto::op::ResponseCode;

pub const HEADER_BYTES: usize = 12;
/// Where the header has the number of questions. The three sections' numbers follow.
const QDCOUNT: usize = 4;
/// A question's type and class.
const QUESTION_FIELDS_BYTES: usize = 4;
/// A record's type, class, TTL and data length.
const RECORD_FIELDS_BYTES: usize = 10;
/// A length byte with these bits begins a compression pointer.
pub const POINTER_BITS: u8 = 0xc0;
const MAX_LABEL_BYTES: u8 = 63;

pub const TYPE_OPT: u16 = 41;

/// The bits of the header's second word.
pub mod flag {
    pub const QR: u16 = 0x8000;
    pub const TC: u16 = 0x0200;
    pub const RD: u16 = 0x0100;
    pub const RA: u16 = 0x0080;
    pub const AD: u16 = 0x0020;
    pub const CD: u16 = 0x0010;
    pub const RCODE: u16 = 0x000f;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

impl Section {
    const ALL: [Section; 3] = [Section::Answer, Section::Authority, Section::Additional];
}

/// Where a record lies in its message.
#[derive(Clone, Copy)]
pub struct Span {
    pub section: Section,
    pub record_type: u16,
    pub start: usize,
    /// Where the owner's name ends.
    pub fields: usize,
    pub end: usize,
}

impl Span {
    /// An OPT record has its UDP payload size here.
    pub fn class(&self) -> Range<usize> {
        self.fields + 2..self.fields + 4
    }

    /// An OPT record has its extended code, version and flags here.
    pub fn ttl(&self) -> Range<usize> {
        self.fields + 4..self.fields + 8
    }

    pub fn data(&self) -> Range<usize> {
        self.fields + RECORD_FIELDS_BYTES..self.end
    }

    pub fn is_opt(&self) -> bool {
        self.record_type == TYPE_OPT && self.section == Section::Additional
    }
}

#[derive(Clone)]
pub struct Packet {
    pub bytes: Vec<u8>,
    pub records: Vec<Span>,
    question_end: usize,
    /// Whether all the records that the header announced were there. If not, `records` has the
    /// whole ones and the TC bit is set.
    pub is_whole: bool,
}

pub fn word_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Returns where the name ends, and whether it ends in a pointer.
fn skip_name(bytes: &[u8], mut offset: usize) -> Option<(usize, bool)> {
    loop {
        match *bytes.get(offset)? {
            0 => return Some((offset + 1, false)),
            length @ ..=MAX_LABEL_BYTES => offset += 1 + usize::from(length),
            POINTER_BITS.. => return Some((offset + 2, true)),
            _ => return None,
        }
    }
}

fn span_at(bytes: &[u8], start: usize, section: Section) -> Option<Span> {
    let (fields, _) = skip_name(bytes, start)?;
    let data = fields + RECORD_FIELDS_BYTES;
    let end = data + usize::from(word_at(bytes, data - 2)?);
    (end <= bytes.len()).then_some(Span {
        section,
        record_type: word_at(bytes, fields)?,
        start,
        fields,
        end,
    })
}

impl Packet {
    /// Returns `None` unless the header and the questions are whole.
    pub fn parse(bytes: &[u8]) -> Option<Packet> {
        let mut question_end = HEADER_BYTES;
        for _ in 0..word_at(bytes, QDCOUNT)? {
            // Nothing comes before a question that its name could point to.
            let (end, false) = skip_name(bytes, question_end)? else {
                return None;
            };
            question_end = end + QUESTION_FIELDS_BYTES;
        }
        bytes.get(..question_end)?;
        let (mut records, mut end, mut is_whole) = (Vec::new(), question_end, true);
        'sections: for (index, section) in Section::ALL.into_iter().enumerate() {
            for _ in 0..word_at(bytes, QDCOUNT + 2 * (index + 1))? {
                let Some(span) = span_at(bytes, end, section) else {
                    is_whole = false;
                    break 'sections;
                };
                end = span.end;
                records.push(span);
            }
        }
        let mut packet = Packet {
            bytes: bytes[..end].to_vec(),
            records,
            question_end,
            is_whole,
        };
        if !is_whole {
            packet.set_flags(flag::TC);
            packet.write_counts();
        }
        Some(packet)
    }

    /// A message with the ID 0 and one question, which is given as it is on the wire.
    pub fn with_question(flags: u16, question: &[u8]) -> Packet {
        let header = [0, flags, 1, 0, 0, 0].map(u16::to_be_bytes);
        Packet {
            bytes: [header.as_flattened(), question].concat(),
            records: Vec::new(),
            question_end: HEADER_BYTES + question.len(),
            is_whole: true,
        }
    }

    fn word(&self, offset: usize) -> u16 {
        word_at(&self.bytes, offset).unwrap_or_default()
    }

    fn set_word(&mut self, offset: usize, word: u16) {
        self.bytes[offset..offset + 2].copy_from_slice(&word.to_be_bytes());
    }

    pub fn id(&self) -> u16 {
        self.word(0)
    }

    pub fn set_id(&mut self, id: u16) {
        self.set_word(0, id);
    }

    pub fn flags(&self) -> u16 {
        self.word(2)
    }

    pub fn has_flag(&self, flag: u16) -> bool {
        self.flags() & flag != 0
    }

    pub fn set_flags(&mut self, flags: u16) {
        self.set_word(2, self.flags() | flags);
    }

    pub fn response_code(&self) -> ResponseCode {
        let high = self.opt().map_or(0, |opt| self.bytes[opt.ttl().start]);
        ResponseCode::from(high, (self.flags() & flag::RCODE) as u8)
    }

    pub fn question_count(&self) -> u16 {
        self.word(QDCOUNT)
    }

    pub fn question(&self) -> &[u8] {
        &self.bytes[HEADER_BYTES..self.question_end]
    }

    /// Where the name is, in a message with one question.
    pub fn question_name(&self) -> Range<usize> {
        HEADER_BYTES..HEADER_BYTES.max(self.question_end - QUESTION_FIELDS_BYTES)
    }

    pub fn has_question_of(&self, other: &Packet) -> bool {
        let (name, ours, theirs) = (self.question_name(), self.question(), other.question());
        ours.eq_ignore_ascii_case(theirs) && ours[name.len()..] == theirs[name.len()..]
    }

    pub fn opt(&self) -> Option<Span> {
        self.records.iter().copied().find(Span::is_opt)
    }

    /// RFC 2181 has a TTL with the top bit set count as 0.
    pub fn seconds_at(&self, offset: usize) -> u32 {
        let seconds = u32::from(self.word(offset)) << 16 | u32::from(self.word(offset + 2));
        if seconds > i32::MAX as u32 {
            0
        } else {
            seconds
        }
    }

    /// How long the message is with only its first `count` records.
    pub fn length_with(&self, count: usize) -> usize {
        self.records[..count]
            .last()
            .map_or(self.question_end, |span| span.end)
    }

    pub fn keep_first(&mut self, count: usize) {
        self.bytes.truncate(self.length_with(count));
        self.records.truncate(count);
        self.write_counts();
    }

    /// Removes the OPT record, and so whatever follows it.
    pub fn remove_opt(&mut self) {
        if let Some(index) = self.records.iter().position(Span::is_opt) {
            self.keep_first(index);
        }
    }

    /// Takes a whole OPT record, whose owner is the root and so one byte.
    pub fn push_opt(&mut self, record: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend(record);
        self.records.push(Span {
            section: Section::Additional,
            record_type: TYPE_OPT,
            start,
            fields: start + 1,
            end: self.bytes.len(),
        });
        self.write_counts();
    }

    fn write_counts(&mut self) {
        for (index, section) in Section::ALL.into_iter().enumerate() {
            let count = self.records.iter().filter(|it| it.section == section);
            self.set_word(QDCOUNT + 2 * (index + 1), count.count() as u16);
        }
    }
}
