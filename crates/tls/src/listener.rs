//! Accepts HTTPS connections, within limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

/// For each address listened on, so that strangers on the network cannot lock out this machine.
const MAX_CONNECTIONS: usize = 400;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE_TIME: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 64 << 10;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

pub async fn serve<F>(
    socket: TcpListener,
    acceptor: TlsAcceptor,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Response<Body>> + Send,
{
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (stream, peer) = match socket.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(place) = places.clone().try_acquire_owned() else {
            tracing::debug!("turned {peer} away: {MAX_CONNECTIONS} connections are open");
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (handshake, answer) = (acceptor.accept(stream), answer.clone());
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIME, handshake).await {
                let service = hyper::service::service_fn(move |request| {
                    futures_util::FutureExt::map(answer(request), Ok::<_, Infallible>)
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
            drop(place);
        });
    }
}
