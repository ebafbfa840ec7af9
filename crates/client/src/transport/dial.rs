//! Makes a connection to the API, at whichever of its addresses answers first.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use rustix::net::sockopt;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::proxy::Proxy;
use super::resolve::Endpoint;
use crate::error::root_cause;

const CONNECT_TIME: Duration = Duration::from_secs(5);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// An address has this long to itself before the next is tried too, as in RFC 8305.
const ADDRESS_HEAD_START: Duration = Duration::from_millis(300);
const PROXY_HEAD_START: Duration = Duration::from_secs(2);
/// Longer than the time between PINGs, so that an HTTP/2 connection needs no probes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(7);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// The kernel ends a connection whose probes or data have gone unacknowledged for this long.
const USER_TIMEOUT_MILLISECONDS: u32 = 14_000;
const H2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// No connection was made, so nothing was sent.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DialError(pub String);

impl DialError {
    pub fn of(error: impl std::error::Error + 'static) -> Self {
        DialError(root_cause(&error))
    }
}

/// The protocols that the server may choose from.
#[derive(Clone, Copy)]
pub enum Offer {
    Http1,
    Both,
}

pub struct Dialed {
    pub stream: Stream,
    pub is_http2: bool,
}

type Attempt<'a> = BoxFuture<'a, Result<Dialed, DialError>>;

#[derive(Clone)]
struct Tls {
    config: ClientConfig,
    name: ServerName<'static>,
}

/// A server or a proxy.
struct Peer {
    endpoint: Endpoint,
    tls: Option<Tls>,
}

pub struct Dialer {
    url: Uri,
    server: Peer,
    proxy: Option<(Proxy, Peer)>,
}

impl Dialer {
    pub fn new(
        config: &kube::Config,
        tls: Option<ClientConfig>,
        proxy: Option<Proxy>,
    ) -> Result<Self, DialError> {
        let url = config.cluster_url.clone();
        let proxy = match proxy {
            // As in client-go, an https:// proxy is checked against the cluster's authority.
            Some(proxy) => Some((proxy.clone(), Peer::new(&proxy.url, None, tls.clone())?)),
            None => None,
        };
        let name = config.tls_server_name.as_deref();
        let server = Peer::new(&url, name.filter(|name| !name.is_empty()), tls)?;
        Ok(Dialer { url, server, proxy })
    }

    pub async fn dial(&self, offer: Offer) -> Result<Dialed, DialError> {
        let direct = self.server.connect(offer).boxed();
        let Some((proxy, peer)) = &self.proxy else {
            return direct.await;
        };
        let mut attempts = vec![self.dial_through(proxy, peer, offer).boxed()];
        if proxy.is_optional {
            attempts.push(direct);
        }
        first_to_succeed(attempts, PROXY_HEAD_START).await
    }

    async fn dial_through(
        &self,
        proxy: &Proxy,
        peer: &Peer,
        offer: Offer,
    ) -> Result<Dialed, DialError> {
        let tunnel = async {
            let stream = peer.connect(Offer::Http1).await?.stream;
            let opened = timeout(HANDSHAKE_TIME, proxy.open_tunnel(stream, &self.url)?).await;
            opened.map_err(|_| DialError("it opened no tunnel in time".to_owned()))?
        };
        let blame = |cause| DialError(format!("through the proxy {}: {cause}", proxy.url));
        let stream = tunnel.await.map_err(blame)?;
        self.server.shake_hands(stream, offer).await.map_err(blame)
    }
}

impl Peer {
    fn new(url: &Uri, name: Option<&str>, tls: Option<ClientConfig>) -> Result<Self, DialError> {
        let endpoint = Endpoint::of(url);
        let tls = match tls {
            _ if url.scheme_str() != Some("https") => None,
            None => return Err(DialError(format!("{url} needs an https:// API server"))),
            Some(config) => {
                let name = name.unwrap_or(&endpoint.host);
                let invalid = |_| DialError(format!("no certificate can be valid for {name:?}"));
                let name = ServerName::try_from(name.to_owned()).map_err(invalid)?;
                Some(Tls { config, name })
            }
        };
        Ok(Peer { endpoint, tls })
    }

    /// The handshake is part of the race, since the kernel accepts for a server that hangs.
    async fn connect(&self, offer: Offer) -> Result<Dialed, DialError> {
        let mut attempts: Vec<Attempt> = Vec::new();
        for address in self.endpoint.addresses().await? {
            attempts.push(Box::pin(async move {
                let stream = connect_tcp(address).await.map_err(DialError::of)?;
                self.shake_hands(Box::new(stream), offer).await
            }));
        }
        first_to_succeed(attempts, ADDRESS_HEAD_START).await
    }

    async fn shake_hands(&self, stream: Stream, offer: Offer) -> Result<Dialed, DialError> {
        let Some(Tls { mut config, name }) = self.tls.clone() else {
            let is_http2 = false;
            return Ok(Dialed { stream, is_http2 });
        };
        config.alpn_protocols = match offer {
            Offer::Http1 => vec![HTTP1.into()],
            Offer::Both => vec![H2.into(), HTTP1.into()],
        };
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, stream);
        let stream = timeout(HANDSHAKE_TIME, handshake)
            .await
            .map_err(|_| DialError("no TLS handshake in time".to_owned()))?
            .map_err(DialError::of)?;
        Ok(Dialed {
            is_http2: stream.get_ref().1.alpn_protocol() == Some(H2),
            stream: Box::new(stream),
        })
    }
}

async fn connect_tcp(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = timeout(CONNECT_TIME, TcpStream::connect(address))
        .await
        .map_err(|_| io::Error::other(format!("{address} does not answer")))??;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_user_timeout(&stream, USER_TIMEOUT_MILLISECONDS)?;
    Ok(stream)
}

/// Starts each attempt when an earlier one has failed or had its head start. If all fail, the error
/// is that of the first in the list.
async fn first_to_succeed<T>(
    attempts: Vec<impl Future<Output = Result<T, DialError>>>,
    head_start: Duration,
) -> Result<T, DialError> {
    let mut waiting = attempts.into_iter().enumerate();
    let mut running = FuturesUnordered::new();
    let mut failure = DialError("it has no address".to_owned());
    loop {
        if let Some((index, attempt)) = waiting.next() {
            running.push(async move { (index, attempt.await) });
        }
        tokio::select! {
            ended = running.next() => match ended {
                Some((_, Ok(connection))) => return Ok(connection),
                Some((0, Err(error))) => failure = error,
                Some((_, Err(_))) => {}
                None => return Err(failure),
            },
            () = sleep(head_start), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_or_failed_attempt_makes_way_for_the_next() {
        // Each attempt ends after some milliseconds, and succeeds or not.
        for (attempts, expected) in [
            (&[(10, true), (0, true)][..], "Ok(0) after 10"),
            (&[(5000, false), (10, true)], "Ok(1) after 310"),
            (&[(10, false), (10, true)], "Ok(1) after 20"),
            (&[(400, true), (5000, false)], "Ok(0) after 400"),
            (&[(500, false), (10, false)], "Err(\"0\") after 500"),
            (&[], "Err(\"it has no address\") after 0"),
        ] {
            let attempts = attempts.iter().enumerate().map(|(index, (time, works))| {
                let attempt = async move {
                    sleep(Duration::from_millis(*time)).await;
                    works.then_some(index).ok_or(DialError(index.to_string()))
                };
                attempt.boxed()
            });
            let started = Instant::now();
            let outcome = first_to_succeed(attempts.collect(), ADDRESS_HEAD_START).await;
            let (outcome, time) = (outcome.map_err(|it| it.0), started.elapsed().as_millis());
            assert_eq!(format!("{outcome:?} after {time}"), expected);
        }
    }
}
