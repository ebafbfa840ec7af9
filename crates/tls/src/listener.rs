//! Accepts HTTPS connections, within limits.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

/// For each address listened on, so that strangers on the network cannot lock out this machine.
const MAX_CONNECTIONS: usize = 400;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE_TIME: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 64 << 10;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

/// Boxed rather than generic, so that hyper's connection code is compiled once.
pub type Handler = Arc<dyn Fn(Request<Incoming>) -> ResponseFuture + Send + Sync>;
type ResponseFuture = Pin<Box<dyn Future<Output = Response<Body>> + Send>>;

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
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (stream, peer) = match socket.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            tracing::debug!("turned {peer} away: {MAX_CONNECTIONS} connections are open");
            continue;
        };
        let (acceptor, handler) = (acceptor.clone(), handler.clone());
        tokio::spawn(async move {
            serve_connection(stream, acceptor, handler).await;
            drop(permit);
        });
    }
}

async fn serve_connection(stream: TcpStream, acceptor: TlsAcceptor, handler: Handler) {
    let _ = stream.set_nodelay(true);
    let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIME, acceptor.accept(stream)).await else {
        return;
    };
    let service =
        hyper::service::service_fn(move |request| handler(request).map(Ok::<_, Infallible>));
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIME)
        .max_buf_size(MAX_HEADER_BYTES);
    let _ = builder
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
