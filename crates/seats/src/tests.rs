use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use crate::{Seat, Seats};

fn client(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

/// The positions of those that are lost.
fn lost(seats: &[Seat]) -> Vec<usize> {
    (0..seats.len()).filter(|at| seats[*at].is_lost()).collect()
}

fn poll<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn the_client_with_the_most_loses_its_oldest_even_to_itself() {
    let seats = Seats::new(4);
    let taken = [1, 2, 2, 2, 3, 2].map(|number| seats.take(client(number)));
    assert_eq!(lost(&taken), [1, 2]);
}

#[test]
fn a_flood_from_many_addresses_displaces_the_oldest_and_not_a_client_with_two() {
    let seats = Seats::new(32);
    let clients = (1..=30).chain([99, 99, 31, 32]);
    let taken: Vec<_> = clients.map(|number| seats.take(client(number))).collect();
    assert_eq!(lost(&taken), [0, 1]);
}

#[test]
fn try_take_evens_the_shares_out_and_then_refuses() {
    let seats = Seats::new(5);
    let take_all = |client| -> Vec<_> { (0..9).filter_map(|_| seats.try_take(client)).collect() };
    let (first, second) = (take_all(client(1)), take_all(client(2)));
    assert_eq!((first.len(), second.len()), (5, 2));
    assert_eq!(lost(&first), [0, 1]);
    let mapped = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped();
    assert!(take_all(mapped.into()).is_empty());

    drop(second);
    assert!(seats.try_take_within(client(1), 3).is_none());
    assert_eq!(take_all(client(1)).len(), 2);
}

#[test]
fn a_lost_seat_ends_its_work_and_frees_no_other() {
    let seats = Seats::new(1);
    let first = seats.take(client(1));
    let mut work = Box::pin(first.hold(std::future::pending::<()>()));
    assert!(poll(&mut work).is_pending());
    let _second = seats.take(client(2));
    assert_eq!(poll(&mut work), Poll::Ready(None));
    drop(work);
    drop(first);
    assert!(seats.try_take(client(3)).is_none());
}

#[test]
fn a_waiter_gets_the_next_free_seat() {
    let seats = Seats::new(1);
    let first = seats.take(client(1));
    let mut waiter = Box::pin(seats.wait_for(client(2)));
    assert!(poll(&mut waiter).is_pending());
    drop(first);
    assert!(poll(&mut waiter).is_ready());
}

#[test]
fn a_seat_that_has_moved_is_safe_from_those_it_left() {
    let (strangers, known) = (Seats::new(1), Seats::new(1));
    let taken = [(); 3].map(|()| {
        let seat = strangers.take(client(1));
        seat.try_move_to(&known);
        seat
    });
    assert_eq!(lost(&taken), [1]);
}

#[test]
fn a_client_with_its_most_replaces_only_its_own_old_seats() {
    use std::time::Duration;
    let seats = Seats::new(12);
    let take_all = |last, grace| -> Vec<_> {
        let take = |_| seats.try_take_up_to([10, 0, 0, last].into(), 8, grace);
        (0..100).filter_map(take).collect()
    };
    let kept = |all: &Vec<Seat>| all.iter().filter(|seat| !seat.is_lost()).count();
    let first = take_all(1, Duration::MAX);
    assert_eq!(first.len(), 8);
    let all = [
        first,
        take_all(2, Duration::MAX),
        take_all(3, Duration::MAX),
    ];
    assert_eq!(all.each_ref().map(kept), [4, 4, 4]);
    let renewed = take_all(1, Duration::ZERO);
    assert_eq!((all.each_ref().map(kept), kept(&renewed)), ([0, 4, 4], 4));
}
