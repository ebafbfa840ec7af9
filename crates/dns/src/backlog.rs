//! UDP queries that wait for an answer, in a queue for each client.
//!
//! The socket has one queue for all, which a client with costly questions could keep full. So it
//! is emptied into these, and the clients take turns.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const MAX_BYTES_EACH: usize = 512 << 10;
const MAX_BYTES: usize = 8 << 20;
/// What a waiting query takes besides its bytes.
const OVERHEAD: usize = 64;
/// Ample for an ordinary query.
const TURN_TIME: Duration = Duration::from_micros(50);
/// Bounds the debt, since the thread may also have been kept from running.
const MAX_DEBT: u32 = 1000;

pub struct Datagram {
    pub sender: SocketAddr,
    pub query: Box<[u8]>,
}

#[derive(Default)]
struct Queue {
    datagrams: VecDeque<Datagram>,
    bytes: usize,
    /// How many turns it sits out, for the time that its last query took.
    debt: u32,
}

#[derive(Default)]
pub struct Backlog {
    queues: HashMap<IpAddr, Queue>,
    /// The clients that have a queue, in the order of their turns.
    turns: VecDeque<IpAddr>,
    bytes: usize,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// Drops the query if its client has too many waiting. When all queues together are full, a
    /// client still has its equal part.
    pub fn push(&mut self, sender: SocketAddr, query: &[u8]) {
        let limit = if self.bytes < MAX_BYTES {
            MAX_BYTES_EACH
        } else {
            MAX_BYTES_EACH.min(MAX_BYTES / self.turns.len().max(1))
        };
        let queue = self.queues.entry(sender.ip()).or_default();
        if queue.datagrams.is_empty() {
            self.turns.push_back(sender.ip());
        } else if queue.bytes >= limit {
            return;
        }
        queue.bytes += query.len() + OVERHEAD;
        self.bytes += query.len() + OVERHEAD;
        let query = query.into();
        queue.datagrams.push_back(Datagram { sender, query });
    }

    /// Notes how long a client's query took, so that clients share time and not only turns.
    pub fn charge(&mut self, client: IpAddr, time: Duration) {
        if let Some(queue) = self.queues.get_mut(&client) {
            queue.debt = (time.div_duration_f32(TURN_TIME) as u32).min(MAX_DEBT);
        }
    }

    fn pass_over_debtors(&mut self) {
        while let Some(queue) = self.turns.front().and_then(|it| self.queues.get_mut(it))
            && queue.debt > 0
        {
            queue.debt -= 1;
            self.turns.rotate_left(1);
        }
    }

    pub fn pop(&mut self) -> Option<Datagram> {
        self.pass_over_debtors();
        let client = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&client)?;
        let datagram = queue.datagrams.pop_front()?;
        queue.bytes -= datagram.query.len() + OVERHEAD;
        self.bytes -= datagram.query.len() + OVERHEAD;
        if queue.datagrams.is_empty() {
            self.queues.remove(&client);
        } else {
            self.turns.push_back(client);
        }
        Some(datagram)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_delays_another_client_by_one_query() {
        let mut backlog = Backlog::default();
        let [greedy, modest] = [1, 2].map(|last| SocketAddr::from(([10, 0, 0, last], 5000)));
        for _ in 0..100_000 {
            backlog.push(greedy, &[0; 64]);
        }
        assert_eq!(backlog.bytes, MAX_BYTES_EACH);
        backlog.push(modest, &[0; 64]);
        let senders: Vec<_> = std::iter::from_fn(|| Some(backlog.pop()?.sender)).collect();
        assert_eq!(senders[..3], [greedy, modest, greedy]);
        assert!(backlog.is_empty() && backlog.queues.is_empty() && backlog.bytes == 0);
    }

    #[test]
    fn a_costly_query_costs_its_client_as_many_turns() {
        let mut backlog = Backlog::default();
        let [costly, busy] = [1, 2].map(|last| SocketAddr::from(([10, 0, 0, last], 5000)));
        for sender in [costly, busy].repeat(100) {
            backlog.push(sender, &[0; 64]);
        }
        assert_eq!(backlog.pop().unwrap().sender, costly);
        backlog.charge(costly.ip(), TURN_TIME * 64);
        let mut senders = std::iter::from_fn(|| Some(backlog.pop()?.sender));
        assert_eq!(senders.position(|sender| sender == costly), Some(65));
    }
}
