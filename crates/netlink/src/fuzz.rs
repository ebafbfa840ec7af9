//! Feeds a parser with damaged copies of what a kernel really sent.

use crate::message::{Message, messages};
use crate::uapi::structs::{Header, nlmsghdr};

/// Dumps from a little-endian lab node with a tunnel, pods, Services and a policy: links,
/// addresses, routes, rules, neighbours, connections, chains, rules and set elements, and a
/// refusal.
const REPLIES: &[u8] = include_bytes!("../fixtures/replies.bin");
const ROUNDS: usize = 200_000;

/// `parse` says whether it made sense of a message. It must not panic on any.
pub fn survives(parse: impl Fn(Message) -> bool) {
    let understood: Vec<_> = messages(REPLIES).filter(|whole| parse(*whole)).collect();
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..ROUNDS {
        let whole = *random
            .choice(&understood)
            .expect("no sample suits this parser");
        let mut payload = whole.payload.to_vec();
        for _ in 0..random.u8(1..5) {
            // Small numbers make lengths and kinds that almost fit.
            let values = [random.u8(..), random.u8(..nlmsghdr::LEN as u8), 0, 0xff];
            payload[random.usize(..whole.payload.len())] = values[random.usize(..4)];
        }
        if random.u8(0..8) == 0 {
            payload.truncate(random.usize(..payload.len()));
        }
        let payload = &payload;
        refused += usize::from(!parse(Message { payload, ..whole }));
    }
    assert!((1..ROUNDS).contains(&refused), "{refused} were refused");
}
