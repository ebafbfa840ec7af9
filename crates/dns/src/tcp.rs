//! Serves queries over TCP.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use marline_seats::{accept, stranger_seats};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::SEAT_GRACE;
use crate::resolver::{Outcome, Resolver};
use crate::wire::{MAX_QUERY_BYTES, Transport, read_framed, write_framed};

const MAX_CONNECTIONS: usize = 512;
const MAX_CONNECTIONS_EACH: usize = 128;
/// While so many of a connection's queries wait for an upstream, no further one is read.
const MAX_PIPELINED: usize = 16;
/// For a query to arrive, and for a reply to be taken.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A client's connections share one, so that the client has one turn on the thread and not one for
/// each connection.
type Turn = Arc<Mutex<()>>;

/// Never stops accepting, since the kernel's queue would make all clients wait behind one.
pub async fn serve(resolver: Arc<Resolver>, listener: TcpListener) {
    let seats = stranger_seats(MAX_CONNECTIONS);
    let mut turns = HashMap::<IpAddr, Turn>::new();
    loop {
        let (stream, client) = accept(|| listener.accept()).await;
        let client = client.ip();
        if let Some(seat) = seats.try_take_up_to(client, MAX_CONNECTIONS_EACH, SEAT_GRACE) {
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            let turn = turns.entry(client).or_default().clone();
            let work = serve_connection(resolver.clone(), stream, client, turn);
            tokio::spawn(async move { seat.hold(work).await });
        }
    }
}

/// Replies go out as they are ready, so a query that waits for an upstream holds up no other.
async fn serve_connection(
    resolver: Arc<Resolver>,
    mut stream: TcpStream,
    client: IpAddr,
    turn: Turn,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.split();
    // As a stream, a query that is half read survives the other branch of `select!`.
    let queries = stream::unfold(reader, async |mut reader| {
        let query = read_framed(&mut reader, MAX_QUERY_BYTES).await.ok()?;
        Some((query, reader))
    });
    let mut queries = pin!(queries.fuse());
    let mut forwarded = FuturesUnordered::new();
    // A client may close its side and still wait for the replies.
    while !(queries.is_done() && forwarded.is_empty()) {
        let reply = tokio::select! {
            query = queries.next(), if !queries.is_done() && forwarded.len() < MAX_PIPELINED => {
                let Some(query) = query else { continue };
                match answer_in_turn(&resolver, &query, &turn).await {
                    Outcome::Ignore => break,
                    Outcome::Reply(reply) => reply,
                    Outcome::Forward(pending) => {
                        forwarded.push(resolver.forward(*pending, client));
                        continue;
                    }
                }
            }
            Some(reply) = forwarded.next() => reply,
            () = sleep(IDLE_TIMEOUT), if forwarded.is_empty() => break,
        };
        timeout(IDLE_TIMEOUT, write_framed(&mut writer, &reply)).await??;
    }
    Ok(())
}

/// Everyone else gets the thread between two answers to one client.
async fn answer_in_turn(resolver: &Resolver, query: &[u8], turn: &Turn) -> Outcome {
    let _turn = turn.lock().await;
    yield_now().await;
    resolver.answer(query, Transport::Tcp)
}
