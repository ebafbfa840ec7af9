//! A number of seats, and who has to leave when all are taken.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

/// Up to this part of the seats, a client is no likelier than others to lose one in
/// [`Seats::take`]. Otherwise a flood from many addresses would hit a client with two connections.
const MODEST_PART: usize = 16;

/// Clones share the seats.
#[derive(Clone)]
pub struct Seats(Arc<Pool>);

struct Pool {
    capacity: usize,
    occupants: Mutex<Occupants>,
    freed: Notify,
}

/// Rises with each seat that is taken, so a client's lowest is its oldest.
type Ticket = u64;
/// Becomes true when the seat is lost.
type Lost = watch::Sender<bool>;

struct Held {
    lost: Lost,
    since: Instant,
}

#[derive(Default)]
struct Occupants {
    by_client: HashMap<IpAddr, BTreeMap<Ticket, Held>>,
    count: usize,
    last_ticket: Ticket,
}

/// Is freed when dropped.
pub struct Seat {
    client: IpAddr,
    lost: Lost,
    place: Mutex<Place>,
}

struct Place {
    seats: Seats,
    client: IpAddr,
    ticket: Ticket,
}

impl Occupants {
    fn held_by(&self, client: IpAddr) -> usize {
        self.by_client.get(&client).map_or(0, BTreeMap::len)
    }

    fn remove(&mut self, client: IpAddr, ticket: Ticket) -> Option<Lost> {
        let held = self.by_client.get_mut(&client)?;
        let lost = held.remove(&ticket)?.lost;
        if held.is_empty() {
            self.by_client.remove(&client);
        }
        self.count -= 1;
        Some(lost)
    }

    /// Evicts the oldest seat of the client for whose number of seats `rank` is highest. A client
    /// with no rank is spared. Returns whether a seat became free.
    fn evict(&mut self, rank: impl Fn(usize) -> Option<usize>) -> bool {
        let candidates = self.by_client.iter().filter_map(|(client, held)| {
            Some((rank(held.len())?, Reverse(*held.keys().next()?), *client))
        });
        let Some((_, Reverse(ticket), client)) = candidates.max() else {
            return false;
        };
        if let Some(lost) = self.remove(client, ticket) {
            lost.send_replace(true);
        }
        true
    }
}

impl Seats {
    pub fn new(capacity: usize) -> Self {
        Seats(Arc::new(Pool {
            capacity: capacity.max(1),
            occupants: Mutex::default(),
            freed: Notify::new(),
        }))
    }

    /// Always gives a seat, if need be the oldest of the client that has the most. That may be the
    /// asker itself, so idle connections do not even lock out a probe from their own address.
    pub fn take(&self, client: IpAddr) -> Seat {
        let (client, lost) = (client.to_canonical(), Lost::default());
        let mut occupants = self.occupants();
        if occupants.count >= self.0.capacity {
            occupants.evict(|held| Some(held.max(self.0.capacity / MODEST_PART)));
        }
        Seat::new(self.place(&mut occupants, client, &lost), lost)
    }

    /// Gives a free seat, or else one of a client that is left with no fewer than the asker.
    pub fn try_take(&self, client: IpAddr) -> Option<Seat> {
        self.try_take_within(client, self.0.capacity)
    }

    /// As [`Seats::try_take`], but no seat counts as free once `limit` are taken.
    pub fn try_take_within(&self, client: IpAddr, limit: usize) -> Option<Seat> {
        let lost = Lost::default();
        let place = self.try_place(client.to_canonical(), limit, &lost)?;
        Some(Seat::new(place, lost))
    }

    /// As [`Seats::try_take`], for a client that may have `most` seats. One that can get no more
    /// gives up its oldest for the new one, if it has had that for `grace`. Without that wait, a
    /// client that asks too much would get nothing finished.
    pub fn try_take_up_to(&self, client: IpAddr, most: usize, grace: Duration) -> Option<Seat> {
        let (client, lost) = (client.to_canonical(), Lost::default());
        let mut occupants = self.occupants();
        let own = occupants.held_by(client);
        let has_room = own < most
            && (occupants.count < self.0.capacity
                || occupants.evict(|held| (own == 0 || held > own + 1).then_some(held)));
        if !has_room {
            let (&ticket, oldest) = occupants.by_client.get(&client)?.first_key_value()?;
            if oldest.since.elapsed() < grace {
                return None;
            }
            occupants.remove(client, ticket)?.send_replace(true);
        }
        Some(Seat::new(self.place(&mut occupants, client, &lost), lost))
    }

    /// Waits until [`Seats::try_take`] gives a seat.
    pub async fn wait_for(&self, client: IpAddr) -> Seat {
        loop {
            let freed = self.0.freed.notified();
            if let Some(seat) = self.try_take(client) {
                return seat;
            }
            freed.await;
        }
    }

    fn try_place(&self, client: IpAddr, limit: usize, lost: &Lost) -> Option<Place> {
        let mut occupants = self.occupants();
        let own = occupants.held_by(client);
        let has_room = occupants.count < limit.min(self.0.capacity)
            || occupants.evict(|held| (held > own + 1).then_some(held));
        has_room.then(|| self.place(&mut occupants, client, lost))
    }

    fn place(&self, occupants: &mut Occupants, client: IpAddr, lost: &Lost) -> Place {
        occupants.count += 1;
        occupants.last_ticket += 1;
        let ticket = occupants.last_ticket;
        let held = occupants.by_client.entry(client).or_default();
        let (lost, since) = (lost.clone(), Instant::now());
        held.insert(ticket, Held { lost, since });
        Place {
            seats: self.clone(),
            client,
            ticket,
        }
    }

    fn occupants(&self) -> MutexGuard<'_, Occupants> {
        let occupants = self.0.occupants.lock();
        occupants.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Seat {
    fn new(place: Place, lost: Lost) -> Self {
        Seat {
            client: place.client,
            lost,
            place: Mutex::new(place),
        }
    }

    pub fn client(&self) -> IpAddr {
        self.client
    }

    pub fn is_lost(&self) -> bool {
        *self.lost.borrow()
    }

    /// Runs `work` to its end, unless the seat is lost first.
    pub async fn hold<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut lost = self.lost.subscribe();
        tokio::select! {
            biased;
            _ = lost.wait_for(|lost| *lost) => None,
            done = work => Some(done),
        }
    }

    /// Changes to one of `seats` if [`Seats::try_take`] would give one, and otherwise stays.
    pub fn try_move_to(&self, seats: &Seats) {
        let mut place = self.place.lock().unwrap_or_else(PoisonError::into_inner);
        if !Arc::ptr_eq(&place.seats.0, &seats.0)
            && !self.is_lost()
            && let Some(new) = seats.try_place(self.client, usize::MAX, &self.lost)
        {
            *place = new;
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.seats.occupants().remove(self.client, self.ticket);
        self.seats.0.freed.notify_waiters();
    }
}
