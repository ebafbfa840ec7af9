//! A small HTTP server for probes.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::{Response, StatusCode, header};
use http_body_util::Full;
use hyper_util::rt::{TokioIo, TokioTimer};
use marline_seats::{Seats, accept};
use tokio::net::TcpListener;

const CONNECTION_TIME: Duration = Duration::from_secs(5);

pub type Reply = Response<Full<bytes::Bytes>>;
/// Gives the reply for a path.
pub type Handler = Arc<dyn Fn(&str) -> Reply + Send + Sync>;

/// As in kube-proxy, 0.0.0.0 stands for both families.
pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    if address.ip().is_unspecified()
        && let Ok(both) = std::net::TcpListener::bind((Ipv6Addr::UNSPECIFIED, address.port()))
    {
        return Ok(both);
    }
    std::net::TcpListener::bind(address)
}

pub fn health_code(healthy: bool) -> StatusCode {
    if healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

pub fn reply(code: StatusCode, content_type: &'static str, body: String) -> Reply {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static(content_type),
    );
    response
}

/// Plain HTTP, one request a connection, answered by path alone.
pub async fn serve(listener: std::net::TcpListener, seats: Seats, answer: Handler) {
    let Ok(listener) = listener
        .set_nonblocking(true)
        .and_then(|()| TcpListener::from_std(listener))
    else {
        return;
    };
    loop {
        let (stream, client) = accept(|| listener.accept()).await;
        let seat = seats.take(client.ip());
        let answer = answer.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
            });
            let connection = hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(CONNECTION_TIME, seat.hold(connection)).await;
        });
    }
}
