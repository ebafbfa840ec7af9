//! Divides a limited number of places, such as connections, among the clients.
//!
//! When all are taken, the client with the most loses its oldest to one with fewer. So a client
//! that holds few is always served, however many others hold all that they can.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::lock;

/// A client that is at its limit gives up a place of its own for a new one, if it has had that for
/// so long. Without the wait, a client that asks too much would get nothing finished.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Limits {
    pub total: usize,
    pub each: usize,
}

pub struct Shares {
    limits: Limits,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    clients: HashMap<IpAddr, Holder>,
    total: usize,
    next_serial: u64,
}

#[derive(Default)]
struct Holder {
    /// By serial, so the oldest first.
    places: BTreeMap<u64, Held>,
    turn: Turn,
}

struct Held {
    since: Instant,
    /// Dropping it tells the place's user to stop.
    _revoke: oneshot::Sender<()>,
}

/// All places of a client have the same. Work that is done under it gets one turn on the thread
/// for the client, and not one for each place.
pub type Turn = Arc<tokio::sync::Mutex<()>>;

/// Dropping it frees the place.
pub struct Place {
    state: Arc<Mutex<State>>,
    client: IpAddr,
    serial: u64,
    revoked: oneshot::Receiver<()>,
    pub turn: Turn,
}

impl State {
    fn held_by(&self, client: IpAddr) -> usize {
        self.clients.get(&client).map_or(0, |it| it.places.len())
    }

    fn free(&mut self, client: IpAddr, serial: u64) {
        let Some(holder) = self.clients.get_mut(&client) else {
            return;
        };
        self.total -= usize::from(holder.places.remove(&serial).is_some());
        if holder.places.is_empty() {
            self.clients.remove(&client);
        }
    }

    /// Returns `None` if there is no room for the client.
    fn make_room(&mut self, client: IpAddr, limits: Limits, now: Instant) -> Option<()> {
        let own = self.held_by(client);
        if own < limits.each && self.total < limits.total {
            return Some(());
        }
        let (&largest, _) = self.clients.iter().max_by_key(|(_, it)| it.places.len())?;
        let has_more = own == 0 || self.held_by(largest) > own + 1;
        let loser = if has_more { largest } else { client };
        let (&serial, oldest) = self.clients.get(&loser)?.places.first_key_value()?;
        if loser == client && now < oldest.since + GRACE {
            return None;
        }
        self.free(loser, serial);
        Some(())
    }
}

impl Shares {
    pub fn new(limits: Limits) -> Self {
        Shares {
            limits,
            state: Arc::default(),
        }
    }

    /// Returns `None` if the client has its share already.
    pub fn take(&self, client: IpAddr, now: Instant) -> Option<Place> {
        let mut state = lock(&self.state);
        state.make_room(client, self.limits, now)?;
        state.total += 1;
        state.next_serial += 1;
        let (serial, (revoke, revoked)) = (state.next_serial, oneshot::channel());
        let holder = state.clients.entry(client).or_default();
        let held = Held {
            since: now,
            _revoke: revoke,
        };
        holder.places.insert(serial, held);
        Some(Place {
            state: self.state.clone(),
            client,
            serial,
            revoked,
            turn: holder.turn.clone(),
        })
    }
}

impl Place {
    /// Returns `None` if the place goes to someone else before `work` is done.
    pub async fn run<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = &mut self.revoked => None,
            done = work => Some(done),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.state).free(self.client, self.serial);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { total: 12, each: 8 };

    fn take_all(shares: &Shares, last: u8, now: Instant) -> Vec<Place> {
        let take = |_| shares.take([10, 0, 0, last].into(), now);
        (0..100).filter_map(take).collect()
    }

    fn still_held(places: &mut [Place]) -> usize {
        let states = places.iter_mut().map(|place| place.revoked.try_recv());
        let is_held = Err(oneshot::error::TryRecvError::Empty);
        states.filter(|state| *state == is_held).count()
    }

    #[test]
    fn greedy_clients_end_with_equal_shares() {
        let (shares, now) = (Shares::new(LIMITS), Instant::now());
        let mut first = take_all(&shares, 1, now);
        assert_eq!(still_held(&mut first), 8);
        let mut all = [first, take_all(&shares, 2, now), take_all(&shares, 3, now)];
        assert_eq!(all.each_mut().map(|it| still_held(it)), [4, 4, 4]);
        drop(all);
        let state = lock(&shares.state);
        assert!(state.total == 0 && state.clients.is_empty());
    }

    #[test]
    fn a_client_at_its_limit_replaces_only_its_old_places() {
        let (shares, now) = (Shares::new(LIMITS), Instant::now());
        let mut old = take_all(&shares, 1, now);
        assert!(take_all(&shares, 1, now + GRACE / 2).is_empty());
        assert_eq!(take_all(&shares, 1, now + GRACE).len(), 8);
        assert_eq!(still_held(&mut old), 0);
    }
}
