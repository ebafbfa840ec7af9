//! What is passed on between a client and an upstream.

use std::collections::HashSet;

use hickory_proto::rr::RData;
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::rdata::{A, CNAME, MX, NULL};

use super::*;
use crate::encode::encode;
use crate::packet::Packet;
use crate::relay::{append, relay};
use crate::request::Request;

fn request(query: &Message) -> Request {
    Request::parse(&query.to_vec().unwrap(), Transport::Udp).unwrap()
}

fn answer(name: &str, data: impl IntoIterator<Item = RData>) -> Message {
    let mut answer = with_edns(query(name, RecordType::A), 4096).into_response();
    let record = |data| Record::from_rdata(name_of(name), 60, data);
    answer.add_answers(data.into_iter().map(record));
    answer
}

fn addresses(count: u8) -> impl Iterator<Item = RData> {
    (0..count).map(|last| RData::A(A::new(192, 0, 2, last)))
}

fn packet(message: &Message) -> Packet {
    Packet::parse(&message.to_vec().unwrap()).unwrap()
}

fn relayed(answer: &Message, query: &Message) -> Message {
    Message::from_vec(&relay(packet(answer), &request(query))).unwrap()
}

#[test]
fn the_upstream_gets_the_clients_flags_and_options_but_no_cookie() {
    let option = |code| EdnsOption::Unknown(code, vec![7; 8]);
    let mut asked = query("a.example", RecordType::A);
    asked.metadata.checking_disabled = true;
    asked.metadata.authentic_data = true;
    asked.metadata.id = 0;
    let for_upstream = |asked: &Message| request(asked).for_upstream(&asked.queries[0]).unwrap();
    assert_eq!(for_upstream(&asked).bytes, asked.to_vec().unwrap());

    let mut expected = with_edns(asked, 1232);
    let edns = expected.edns.as_mut().unwrap().set_dnssec_ok(true);
    edns.options_mut().insert(option(65_001));
    let mut asked = expected.clone();
    let edns = asked.edns.as_mut().unwrap().set_max_payload(4096);
    edns.options_mut().insert(option(10));
    assert_eq!(for_upstream(&asked).bytes, expected.to_vec().unwrap());
}

#[test]
fn a_signed_query_and_its_answer_are_not_touched() {
    let signature = RData::Unknown {
        code: RecordType::TSIG,
        rdata: NULL::with(vec![7; 20]),
    };
    let mut asked = with_edns(query("a.example", RecordType::A), 4096);
    let mut answer = answer("a.example", addresses(20));
    for message in [&mut asked, &mut answer] {
        message.add_additional(Record::from_rdata(name_of("key"), 0, signature.clone()));
    }
    let sent = request(&asked).for_upstream(&asked.queries[0]).unwrap();
    assert_eq!(sent.bytes, asked.to_vec().unwrap());
    assert_eq!(
        relay(packet(&answer), &request(&asked)),
        packet(&answer).bytes
    );
}

#[test]
fn a_relayed_answer_has_the_clients_case_edns_and_size() {
    let mut answer = answer("a.example", addresses(100));
    answer.metadata.authentic_data = true;
    let plain = query("A.exAmple", RecordType::A);
    for (asked, records) in [(plain.clone(), 30), (with_edns(plain, 4096), 74)] {
        let reply = relayed(&answer, &asked);
        assert_eq!(reply.queries[0].name().to_ascii(), "A.exAmple.");
        assert_eq!(reply.answers.len(), records);
        assert!(reply.metadata.truncation && reply.metadata.authentic_data);
        let payload = reply.edns.map(|edns| edns.max_payload());
        assert_eq!(payload, asked.edns.map(|_| 1232));
    }
}

#[test]
fn relayed_addresses_are_shuffled_and_stay_with_their_names() {
    let mut answer = answer("a.example", [RData::CNAME(CNAME(name_of("b.example")))]);
    for (data, name) in addresses(4).zip(["b.example", "b.example", "b.example", "c.example"]) {
        answer.add_answer(Record::from_rdata(name_of(name), 60, data));
    }
    let mut firsts = HashSet::new();
    for _ in 0..200 {
        let reply = relayed(&answer, &query("a.example", RecordType::A));
        assert_eq!(show(&reply.answers), show(&answer.answers));
        firsts.insert(reply.answers[1].data.to_string());
    }
    assert_eq!(firsts.len(), 3);
}

#[test]
fn records_behind_an_external_name_keep_their_data() {
    let unreadable = RData::Unknown {
        code: RecordType::HTTPS,
        rdata: NULL::with(vec![0xff; 3]),
    };
    let mail = RData::MX(MX::new(1, name_of("mail.example.org")));
    let bytes = query("out.shop.svc.k8s", RecordType::MX).to_vec().unwrap();
    let Outcome::Forward(mut pending) = resolver().answer(&bytes, Transport::Udp) else {
        panic!("it was not forwarded");
    };
    append(
        &mut pending.reply,
        &packet(&answer("example.org", [mail, unreadable])),
    );
    let mut reply = Packet::parse(&encode(&pending.reply, None, 512)).unwrap();
    assert!(reply.bytes.ends_with(&[0, 3, 0xff, 0xff, 0xff]));
    reply.keep_first(2);
    assert_eq!(
        show(&Message::from_vec(&reply.bytes).unwrap().answers),
        "CNAME example.org., MX 1 mail.example.org."
    );
}

#[test]
fn no_damage_to_a_query_or_an_answer_causes_a_panic() {
    let (resolver, mut random) = (resolver(), fastrand::Rng::with_seed(1));
    let asked = with_edns(query("out.shop.svc.k8s", RecordType::A), 512);
    let sound = answer("out.shop.svc.k8s", addresses(32)).to_vec().unwrap();
    let mut damaged = |mut bytes: Vec<u8>| {
        for _ in 0..3 {
            let (index, byte) = (random.usize(..bytes.len()), random.u8(..));
            bytes[index] = random.choice([0, 1, 41, 0xc0, byte]).unwrap();
        }
        bytes.truncate(random.usize(..bytes.len() * 4));
        bytes
    };
    let client = request(&asked);
    for _ in 0..5000 {
        resolver.answer(&damaged(asked.to_vec().unwrap()), Transport::Udp);
        let answer = Packet::parse(&damaged(sound.clone()));
        if let Some(answer) = answer.filter(|it| it.has_question_of(&client.packet)) {
            let mut reply = client.empty_reply();
            append(&mut reply, &answer);
            for bytes in [encode(&reply, None, 512), relay(answer, &client)] {
                assert!(bytes.len() <= 512 && Packet::parse(&bytes).unwrap().is_whole);
            }
        }
    }
}
