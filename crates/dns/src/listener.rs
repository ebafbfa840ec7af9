//! The server's UDP and TCP sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use marline_model::finding::{Code, Finding, Topic};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::resolver::{Outcome, Resolver, Transport};
use crate::response_cache::ResponseCache;
use crate::wire::{read_framed, write_framed};

const MAX_QUERY_BYTES: usize = 4096;
const MAX_CONNECTIONS: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const BIND_RETRY: Duration = Duration::from_secs(2);
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;
const BACKLOG: i32 = 1024;

/// No link has the address, since a local route brings its packets here. Hence `IP_FREEBIND`.
fn bind(address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = rustix::net::socket_with(
        family,
        kind,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_ip_freebind(&socket, true)?;
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER_BYTES)?;
    rustix::net::bind(&socket, &address)?;
    if kind == SocketType::STREAM {
        rustix::net::listen(&socket, BACKLOG)?;
    }
    Ok(socket)
}

fn open_sockets(address: SocketAddr) -> io::Result<(UdpSocket, TcpListener)> {
    let udp = UdpSocket::from_std(bind(address, SocketType::DGRAM)?.into())?;
    let tcp = TcpListener::from_std(bind(address, SocketType::STREAM)?.into())?;
    Ok((udp, tcp))
}

/// Serves until its task is aborted. While the port is taken, it reports that and tries again.
pub async fn listen(resolver: Arc<Resolver>, address: SocketAddr) {
    let (udp, tcp) = loop {
        match open_sockets(address) {
            Ok(sockets) => break sockets,
            Err(error) => {
                let finding = Finding::error(
                    Code::PortInUse,
                    format!("cannot answer DNS on {address}: {error}"),
                    "Make the host's DNS server listen on its own addresses only.",
                );
                resolver.telemetry.report(Topic::DnsPort, Some(finding));
                sleep(BIND_RETRY).await;
            }
        }
    };
    resolver.telemetry.report(Topic::DnsPort, None);
    tokio::join!(
        serve_udp(&resolver, Arc::new(udp)),
        serve_tcp(&resolver, tcp)
    );
}

async fn serve_udp(resolver: &Arc<Resolver>, socket: Arc<UdpSocket>) {
    let mut buffer = vec![0; MAX_QUERY_BYTES];
    let mut responses = ResponseCache::default();
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
            continue;
        };
        let query = &buffer[..length];
        if let Some(reply) = responses.get(resolver.zone_version(), query) {
            resolver.answered_locally.inc();
            let _ = socket.try_send_to(reply, client);
            continue;
        }
        match resolver.answer(query, Transport::Udp) {
            Outcome::Ignore => {}
            Outcome::Reply(reply) => {
                let _ = socket.try_send_to(&reply, client);
                responses.insert(query, &reply);
            }
            Outcome::Forward(pending) => {
                let (resolver, socket) = (resolver.clone(), socket.clone());
                tokio::spawn(async move {
                    socket.try_send_to(&resolver.forward(*pending).await, client)
                });
            }
        }
    }
}

async fn serve_tcp(resolver: &Arc<Resolver>, listener: TcpListener) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let resolver = resolver.clone();
                tokio::spawn(async move {
                    let _ = serve_connection(&resolver, stream).await;
                    drop(permit);
                });
            }
            // An error such as EMFILE would come again at once.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn serve_connection(resolver: &Resolver, mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let query = timeout(IDLE_TIMEOUT, read_framed(&mut stream, MAX_QUERY_BYTES)).await??;
        let reply = match resolver.answer(&query, Transport::Tcp) {
            Outcome::Ignore => return Ok(()),
            Outcome::Reply(reply) => reply,
            Outcome::Forward(pending) => resolver.forward(*pending).await,
        };
        timeout(IDLE_TIMEOUT, write_framed(&mut stream, &reply)).await??;
    }
}
