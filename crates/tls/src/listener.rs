//! Accepts HTTPS connections, within limits.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use marline_seats::{Seat, Seats, accept, descriptor_limit, stranger_seats};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

/// On each address listened on, this many that have shown credentials and as many that have not.
const MAX_CONNECTIONS: usize = 400;
/// The former may take this part of the process's file descriptors.
const AUTHENTICATED_PART: usize = 8;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE_TIME: Duration = Duration::from_secs(120);
/// A client that has vanished, or reads nothing, would keep its watch and its list for good.
const STALL_MILLISECONDS: u32 = 120_000;
const MAX_HEADER_BYTES: usize = 64 << 10;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

/// Boxed rather than generic, so that hyper's connection code is compiled once.
pub type Handler = Arc<dyn Fn(Request<Incoming>) -> ResponseFuture + Send + Sync>;
type ResponseFuture = Pin<Box<dyn Future<Output = Response<Body>> + Send>>;

/// The connection that a request came by.
#[derive(Clone)]
struct Connection {
    seat: Arc<Seat>,
    authenticated: Seats,
}

/// A handler calls this once a request has shown valid credentials. Its connection then no longer
/// has to make room for strangers.
pub fn note_authenticated<B>(request: &Request<B>) {
    if let Some(connection) = request.extensions().get::<Connection>() {
        connection.seat.try_move_to(&connection.authenticated);
    }
}

/// Where a request came from. One that came by no connection is this machine's.
pub fn client_address(request: &http::request::Parts) -> IpAddr {
    let connection = request.extensions.get::<Connection>();
    connection.map_or(Ipv4Addr::LOCALHOST.into(), |it| it.seat.client())
}

/// Serves until the future is dropped. Connections that are open by then stay open.
pub fn serve(
    socket: TcpListener,
    acceptor: TlsAcceptor,
    handler: Handler,
) -> Pin<Box<dyn Future<Output = ()> + Send>> {
    // An unboxed future would be compiled again in each crate that polls it.
    Box::pin(accept_connections(socket, acceptor, handler))
}

async fn accept_connections(socket: TcpListener, acceptor: TlsAcceptor, handler: Handler) {
    let strangers = stranger_seats(MAX_CONNECTIONS);
    let authenticated = Seats::new(MAX_CONNECTIONS.min(descriptor_limit() / AUTHENTICATED_PART));
    loop {
        let (stream, client) = accept(|| socket.accept()).await;
        let seat = Arc::new(strangers.take(client.ip()));
        let connection = Connection {
            seat: seat.clone(),
            authenticated: authenticated.clone(),
        };
        let serving = serve_connection(stream, connection, acceptor.clone(), handler.clone());
        tokio::spawn(async move { seat.hold(serving).await });
    }
}

async fn serve_connection(
    stream: TcpStream,
    connection: Connection,
    acceptor: TlsAcceptor,
    handler: Handler,
) {
    let _ = stream.set_nodelay(true);
    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, STALL_MILLISECONDS);
    let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIME, acceptor.accept(stream)).await else {
        return;
    };
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        handler(request).map(Ok::<_, Infallible>)
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIME)
        .max_buf_size(MAX_HEADER_BYTES);
    let _ = builder
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
