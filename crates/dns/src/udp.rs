//! Serves queries over UDP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::UdpSocket;

use crate::backlog::{Backlog, Datagram};
use crate::resolver::{Outcome, Resolver};
use crate::response_cache::ResponseCache;
use crate::wire::{MAX_QUERY_BYTES, Transport};

/// After so long at the backlog, the thread's other tasks get their turn.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// So many datagrams are read at most before the backlog is served again.
const MAX_READ_AHEAD: usize = 2048;

struct UdpServer {
    resolver: Arc<Resolver>,
    socket: Arc<UdpSocket>,
    responses: ResponseCache,
    backlog: Backlog,
}

pub async fn serve(resolver: Arc<Resolver>, socket: UdpSocket) {
    let mut server = UdpServer {
        resolver,
        socket: Arc::new(socket),
        responses: ResponseCache::default(),
        backlog: Backlog::default(),
    };
    let mut buffer = vec![0; MAX_QUERY_BYTES];
    loop {
        let is_drained = server.read_ahead(&mut buffer);
        server.work_off_backlog();
        if !is_drained || !server.backlog.is_empty() {
            tokio::task::yield_now().await;
        } else if let Ok((length, sender)) = server.socket.recv_from(&mut buffer).await {
            server.admit(sender, &buffer[..length]);
        }
    }
}

impl UdpServer {
    /// Returns whether the socket has no more.
    fn read_ahead(&mut self, buffer: &mut [u8]) -> bool {
        for _ in 0..MAX_READ_AHEAD {
            let Ok((length, sender)) = self.socket.try_recv_from(buffer) else {
                return true;
            };
            self.admit(sender, &buffer[..length]);
        }
        false
    }

    fn admit(&mut self, sender: SocketAddr, query: &[u8]) {
        match self.responses.get(self.resolver.zone_version(), query) {
            Some(reply) => {
                self.resolver.answered_locally.inc();
                let _ = self.socket.try_send_to(reply, sender);
            }
            None => self.backlog.push(sender, query),
        }
    }

    fn work_off_backlog(&mut self) {
        let mut now = Instant::now();
        let until = now + TIME_SLICE;
        while let Some(datagram) = self.backlog.pop() {
            let (client, started) = (datagram.sender.ip(), now);
            self.answer(datagram);
            now = Instant::now();
            self.backlog.charge(client, now - started);
            if now >= until {
                return;
            }
        }
    }

    fn answer(&mut self, Datagram { sender, query }: Datagram) {
        match self.resolver.answer(&query, Transport::Udp) {
            Outcome::Ignore => {}
            Outcome::Reply(reply) => {
                let _ = self.socket.try_send_to(&reply, sender);
                self.responses.insert(&query, &reply);
            }
            Outcome::Forward(pending) => {
                let (resolver, socket) = (self.resolver.clone(), self.socket.clone());
                tokio::spawn(async move {
                    socket.try_send_to(&resolver.forward(*pending, sender.ip()).await, sender)
                });
            }
        }
    }
}
