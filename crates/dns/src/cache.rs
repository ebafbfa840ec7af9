//! Upstreams' answers, kept for their time to live and within a bound on memory.
//!
//! All clients read every entry, but each entry is charged to the client that brought it in. Room
//! is made at the cost of whoever has the most, so no client can push out the others' answers.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;

use crate::packet::{Packet, Section, Span, flag, word_at};

const MAX_BYTES: usize = 4 << 20;
/// What an entry takes besides its query and its answer.
const OVERHEAD: usize = 256;
const MAX_TTL: u32 = 300;
/// How often expired entries are removed. Those of a pod that is gone would stay for good.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// An SOA's data ends in the time for which a negative answer lasts.
const SOA_MINIMUM_BYTES: usize = 4;

/// The whole query, since any flag or option may change the answer.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(Arc<[u8]>);

impl Key {
    pub fn of(query: &Packet) -> Key {
        let mut bytes = query.bytes.clone();
        bytes[query.question_name()].make_ascii_lowercase();
        Key(bytes.into())
    }
}

struct Cached {
    answer: Box<[u8]>,
    stored: Instant,
    expires: Instant,
    client: IpAddr,
    /// Its place among the client's entries.
    serial: u64,
}

impl Cached {
    fn cost(&self, key: &Key) -> usize {
        key.0.len() + self.answer.len() + OVERHEAD
    }
}

#[derive(Default)]
struct Account {
    /// By serial, so the oldest first.
    keys: BTreeMap<u64, Key>,
    bytes: usize,
}

#[derive(Default)]
pub struct Cache {
    entries: HashMap<Key, Cached>,
    accounts: HashMap<IpAddr, Account>,
    bytes: usize,
    next_serial: u64,
    next_sweep: Option<Instant>,
}

/// In seconds. A negative answer lasts as long as its SOA says, and is not kept without one.
fn lifetime(answer: &Packet) -> Option<u32> {
    let find = |section, wanted| {
        let is_wanted = |it: &&Span| it.section == section && it.record_type == wanted;
        answer.records.iter().find(is_wanted)
    };
    let asked_type = word_at(&answer.bytes, answer.question_name().end)?;
    let is_positive = match answer.response_code() {
        _ if answer.has_flag(flag::TC) => return None,
        ResponseCode::NoError => find(Section::Answer, asked_type).is_some(),
        ResponseCode::NXDomain => false,
        _ => return None,
    };
    let longest = if is_positive {
        MAX_TTL
    } else {
        let soa = find(Section::Authority, RecordType::SOA.into())?;
        MAX_TTL.min(answer.seconds_at(soa.end - SOA_MINIMUM_BYTES))
    };
    let records = answer.records.iter().filter(|span| !span.is_opt());
    let ttls = records.map(|span| answer.seconds_at(span.ttl().start));
    Some(ttls.fold(longest, u32::min)).filter(|seconds| *seconds > 0)
}

impl Cache {
    pub fn get(&self, key: &Key, now: Instant) -> Option<Packet> {
        let cached = self.entries.get(key).filter(|it| now < it.expires)?;
        let mut answer = Packet::parse(&cached.answer)?;
        let age = (now - cached.stored).as_secs() as u32;
        for span in answer.records.iter().filter(|span| !span.is_opt()) {
            let left = answer.seconds_at(span.ttl().start).saturating_sub(age);
            answer.bytes[span.ttl()].copy_from_slice(&left.to_be_bytes());
        }
        Some(answer)
    }

    pub fn put(&mut self, key: Key, answer: &Packet, client: IpAddr, now: Instant) {
        let Some(seconds) = lifetime(answer) else {
            return;
        };
        self.sweep(now);
        self.remove(&key);
        self.next_serial += 1;
        let cached = Cached {
            answer: answer.bytes[..].into(),
            stored: now,
            expires: now + Duration::from_secs(seconds.into()),
            client,
            serial: self.next_serial,
        };
        let account = self.accounts.entry(client).or_default();
        account.keys.insert(cached.serial, key.clone());
        account.bytes += cached.cost(&key);
        self.bytes += cached.cost(&key);
        self.entries.insert(key, cached);
        while self.bytes > MAX_BYTES
            && let Some(largest) = self.accounts.values().max_by_key(|it| it.bytes)
            && let Some(oldest) = largest.keys.values().next().cloned()
        {
            self.remove(&oldest);
        }
    }

    fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|next| now < next) {
            return;
        }
        self.next_sweep = Some(now + SWEEP_INTERVAL);
        let expired = self.entries.iter().filter(|(_, it)| it.expires <= now);
        for key in expired.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.remove(&key);
        }
    }

    fn remove(&mut self, key: &Key) {
        let Some(cached) = self.entries.remove(key) else {
            return;
        };
        self.bytes -= cached.cost(key);
        if let Some(account) = self.accounts.get_mut(&cached.client) {
            account.bytes -= cached.cost(key);
            account.keys.remove(&cached.serial);
            if account.keys.is_empty() {
                self.accounts.remove(&cached.client);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::{Message, Query};
    use hickory_proto::rr::rdata::{A, CNAME, SOA};
    use hickory_proto::rr::{Name, RData, Record};

    use super::*;

    fn key(index: usize) -> Key {
        Key(index.to_be_bytes().into())
    }

    fn client(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    fn record(ttl: u32, data: RData) -> Record {
        Record::from_rdata(Name::root(), ttl, data)
    }

    /// An address that lasts 30 s, after `edit`.
    fn answer(edit: impl Fn(&mut Message)) -> Packet {
        let mut answer = Message::query();
        answer.add_query(Query::query(Name::root(), RecordType::A));
        answer.add_answer(record(30, RData::A(A::new(192, 0, 2, 1))));
        edit(&mut answer);
        Packet::parse(&answer.to_vec().unwrap()).unwrap()
    }

    #[test]
    fn answers_age_expire_and_make_room() {
        let (mut cache, now, answer) = (Cache::default(), Instant::now(), answer(|_| {}));
        for index in 0..50_000 {
            cache.put(key(index), &answer, client(1), now);
        }
        assert!(cache.bytes <= MAX_BYTES && cache.get(&key(0), now).is_none());
        let after = |seconds| now + Duration::from_secs(seconds);
        let aged = cache.get(&key(49_999), after(10)).unwrap();
        assert_eq!(Message::from_vec(&aged.bytes).unwrap().answers[0].ttl, 20);
        assert!(cache.get(&key(49_999), after(30)).is_none());
        cache.put(key(0), &answer, client(2), after(30));
        assert_eq!((cache.entries.len(), cache.accounts.len()), (1, 1));
    }

    #[test]
    fn a_client_pushes_out_only_its_own_answers() {
        let (mut cache, now, answer) = (Cache::default(), Instant::now(), answer(|_| {}));
        for index in 0..50_000 {
            cache.put(key(index), &answer, client((index >= 1000).into()), now);
        }
        assert!((0..1000).all(|index| cache.get(&key(index), now).is_some()));
    }

    #[test]
    fn only_a_whole_answer_or_a_denial_with_an_soa_is_kept() {
        let soa = RData::SOA(SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, 7));
        let alias = |it: &mut Message| it.answers[0].data = RData::CNAME(CNAME(Name::root()));
        let denial = |it: &mut Message| {
            alias(it);
            it.add_authority(record(60, soa.clone()));
        };
        let of = |edit: &dyn Fn(&mut Message)| lifetime(&answer(edit));
        assert_eq!(of(&|it| it.answers[0].ttl = 86_400), Some(MAX_TTL));
        assert_eq!(of(&|it| it.answers[0].ttl = 0), None);
        assert_eq!(of(&|it| it.answers[0].ttl = u32::MAX), None);
        assert_eq!(of(&|it| it.metadata.truncation = true), None);
        let failed = |it: &mut Message| it.metadata.response_code = ResponseCode::ServFail;
        assert_eq!(of(&failed), None);
        assert_eq!(of(&alias), None);
        assert_eq!(of(&denial), Some(7));
    }
}
