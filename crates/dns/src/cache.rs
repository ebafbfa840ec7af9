//! Upstreams' answers, kept for their time to live and within a bound on memory.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, RecordType};

const MAX_BYTES: usize = 4 << 20;
/// What an entry takes besides its message.
const OVERHEAD: usize = 256;
const MAX_TTL: u32 = 300;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub name: String,
    pub record_type: RecordType,
    pub dnssec_ok: bool,
}

struct Cached {
    wire: Vec<u8>,
    stored: Instant,
    lifetime: Duration,
}

#[derive(Default)]
pub struct Cache {
    entries: HashMap<Key, Cached>,
    /// The oldest first.
    order: VecDeque<Key>,
    bytes: usize,
}

/// A negative answer lasts as long as its SOA says, and is not kept without one.
fn lifetime(answer: &Message) -> Option<u32> {
    let negative = answer.authorities.iter().find_map(|record| {
        if let RData::SOA(soa) = &record.data {
            Some(soa.minimum.min(record.ttl))
        } else {
            None
        }
    });
    let seconds = answer
        .answers
        .iter()
        .map(|record| record.ttl)
        .chain(negative)
        .min()?;
    matches!(
        answer.metadata.response_code,
        ResponseCode::NoError | ResponseCode::NXDomain
    )
    .then_some(seconds.min(MAX_TTL))
}

impl Cache {
    pub fn get(&self, key: &Key, now: Instant) -> Option<Message> {
        let cached = self
            .entries
            .get(key)
            .filter(|cached| now < cached.stored + cached.lifetime)?;
        let mut answer = Message::from_vec(&cached.wire).ok()?;
        let age = (now - cached.stored).as_secs() as u32;
        let sections = [
            &mut answer.answers,
            &mut answer.authorities,
            &mut answer.additionals,
        ];
        for record in sections.into_iter().flatten() {
            record.ttl = record.ttl.saturating_sub(age);
        }
        Some(answer)
    }

    pub fn put(&mut self, key: Key, answer: &Message, now: Instant) {
        let Some((seconds, wire)) = lifetime(answer).zip(answer.to_vec().ok()) else {
            return;
        };
        self.bytes += wire.len() + OVERHEAD;
        let cached = Cached {
            wire,
            stored: now,
            lifetime: Duration::from_secs(seconds.into()),
        };
        match self.entries.insert(key.clone(), cached) {
            Some(old) => self.bytes -= old.wire.len() + OVERHEAD,
            None => self.order.push_back(key),
        }
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self
                .order
                .pop_front()
                .and_then(|key| self.entries.remove(&key))
        {
            self.bytes -= oldest.wire.len() + OVERHEAD;
        }
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::{Name, Record};

    use super::*;

    #[test]
    fn answers_age_expire_and_make_room() {
        let (mut cache, now) = (Cache::default(), Instant::now());
        let key = |index: usize| Key {
            name: index.to_string(),
            record_type: RecordType::A,
            dnssec_ok: false,
        };
        let mut answer = Message::query();
        answer.answers.push(Record::from_rdata(
            Name::root(),
            30,
            RData::A(std::net::Ipv4Addr::LOCALHOST.into()),
        ));
        for index in 0..50_000 {
            cache.put(key(index), &answer, now);
        }
        assert!(cache.bytes <= MAX_BYTES && cache.get(&key(0), now).is_none());
        assert_eq!(
            cache
                .get(&key(49_999), now + Duration::from_secs(10))
                .unwrap()
                .answers[0]
                .ttl,
            20
        );
        assert!(
            cache
                .get(&key(49_999), now + Duration::from_secs(30))
                .is_none()
        );
    }
}
