//! The node's DNS server: its sockets.

mod answer;
mod cache;
mod forward;
mod response_cache;
mod telemetry;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};
use std::time::Duration;

use answer::{Outcome, Resolver};
pub use forward::ask;
use marline_model::dns::Zone;
use marline_model::finding::{Code, Finding, Topic};
use marline_model::objects::Name;
use marline_model::services::Entry;
use response_cache::ResponseCache;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use ipnet::IpNet;
use marline_model::config::DnsConfig;
pub use telemetry::Telemetry;

const MAX_QUERY_BYTES: usize = 4096;
const MAX_CONNECTIONS: usize = 128;
const IDLE_TIME: Duration = Duration::from_secs(5);

pub struct Server {
    resolver: Arc<Resolver>,
    runtime: Handle,
    listening: Option<(IpAddr, JoinHandle<()>)>,
}

impl Server {
    pub fn new(config: DnsConfig, telemetry: Telemetry, runtime: Handle) -> Self {
        let zone = RwLock::new(Zone::new(&config.domain));
        Server {
            resolver: Arc::new(Resolver::new(
                zone,
                forward::Forwarder::new(config.upstreams, telemetry.clone()),
                telemetry,
            )),
            runtime,
            listening: None,
        }
    }

    /// Held for one Service at a time, so that a query waits for no more than that.
    fn zone(&self) -> RwLockWriteGuard<'_, Zone> {
        let zone = self
            .resolver
            .zone
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        self.resolver.version.fetch_add(1, Ordering::SeqCst);
        zone
    }

    pub fn set(&self, service: &Name, entry: Option<Arc<Entry>>) {
        self.zone().set(service, entry);
    }

    /// Call it after the Services are in: an open socket takes the queries away from the fallback.
    pub fn configure(&mut self, wanted: Option<IpAddr>, ranges: Vec<IpNet>) {
        self.zone().ranges = ranges;
        if let Some((_, task)) = self
            .listening
            .take_if(|(address, _)| Some(*address) != wanted)
        {
            task.abort();
        }
        if let Some(address) = wanted.filter(|_| self.listening.is_none()) {
            self.listening = Some((
                address,
                self.runtime
                    .spawn(listen(self.resolver.clone(), SocketAddr::new(address, 53))),
            ));
        }
    }
}

/// No link has the address; a local route brings its packets here.
fn bind(address: SocketAddr, kind: SocketType) -> io::Result<std::os::fd::OwnedFd> {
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
    sockopt::set_socket_recv_buffer_size(&socket, 4 << 20)?;
    rustix::net::bind(&socket, &address)?;
    if kind == SocketType::STREAM {
        rustix::net::listen(&socket, 1024)?;
    }
    Ok(socket)
}

async fn listen(resolver: Arc<Resolver>, address: SocketAddr) {
    let open = || {
        Ok::<_, io::Error>((
            UdpSocket::from_std(bind(address, SocketType::DGRAM)?.into())?,
            TcpListener::from_std(bind(address, SocketType::STREAM)?.into())?,
        ))
    };
    let (udp, tcp) = loop {
        let sockets = open();
        let finding = |error| {
            Finding::error(
                Code::PortInUse,
                format!("cannot answer DNS on {address}: {error}"),
                "Make the host's DNS server listen on its own addresses only.",
            )
        };
        resolver
            .telemetry
            .report(Topic::DnsPort, sockets.as_ref().err().map(finding));
        match sockets {
            Ok(sockets) => break sockets,
            Err(_) => tokio::time::sleep(Duration::from_secs(2)).await,
        }
    };
    tokio::join!(
        serve_udp(&resolver, Arc::new(udp)),
        serve_tcp(&resolver, tcp)
    );
}

async fn serve_udp(resolver: &Arc<Resolver>, socket: Arc<UdpSocket>) {
    let (mut buffer, mut responses) = (vec![0; MAX_QUERY_BYTES], ResponseCache::default());
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
            continue;
        };
        let query = &buffer[..length];
        if let Some(reply) = responses.get(resolver.version.load(Ordering::SeqCst), query) {
            resolver.answered_here.inc();
            let _ = socket.try_send_to(reply, client);
            continue;
        }
        match resolver.take(query, false) {
            Outcome::Ignore => {}
            Outcome::Reply(reply) => {
                let _ = socket.try_send_to(&reply, client);
                responses.keep(query, &reply);
            }
            Outcome::Ask(pending) => {
                let (resolver, socket) = (resolver.clone(), socket.clone());
                tokio::spawn(async move {
                    socket.try_send_to(&resolver.finish(*pending).await, client)
                });
            }
        }
    }
}

async fn serve_tcp(resolver: &Arc<Resolver>, listener: TcpListener) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let resolver = resolver.clone();
                tokio::spawn(async move { (converse(&resolver, stream).await, place).0 });
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn converse(resolver: &Resolver, mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let query =
            tokio::time::timeout(IDLE_TIME, read_framed(&mut stream, MAX_QUERY_BYTES)).await??;
        let reply = match resolver.take(&query, true) {
            Outcome::Ignore => return Ok(()),
            Outcome::Reply(reply) => reply,
            Outcome::Ask(pending) => resolver.finish(*pending).await,
        };
        tokio::time::timeout(IDLE_TIME, write_framed(&mut stream, &reply)).await??;
    }
}

async fn read_framed(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_framed(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .await
}
