//! Sends requests over one HTTP/2 connection, or over a pool of HTTP/1.1 connections to a server
//! that offers no more.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, Uri, header};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::Body;
use tokio::sync::watch;
use tower::BoxError;

use super::dial::{DialError, Dialer, Offer, Stream};
use super::http2::{self, Http2};

/// Each connection costs the server memory and keep-alive probes. After an outage every watch
/// makes a request at the same moment, and most of those connections are not needed again.
const MAX_IDLE_CONNECTIONS: usize = 4;
/// For a request that the server turned away unread, because it is closing the connection.
const MAX_RESENDS: usize = 2;

pub type ResponseBody = UnsyncBoxBody<Bytes, BoxError>;

#[derive(Clone)]
enum Protocol {
    Http1,
    Http2(Http2),
}

/// Empty while the connection is being made.
type Negotiation = watch::Receiver<Option<Result<Protocol, DialError>>>;

pub struct Connections {
    connector: Connector,
    http1: Client<Connector, Body>,
    negotiation: Mutex<Option<Negotiation>>,
}

#[derive(Clone)]
struct Connector {
    dialer: Arc<Dialer>,
    /// The connection on which the server chose HTTP/1.1, for the first request.
    spare: Arc<Mutex<Option<Stream>>>,
}

impl Connections {
    pub fn new(dialer: Dialer) -> Self {
        let connector = Connector {
            dialer: Arc::new(dialer),
            spare: Arc::default(),
        };
        Connections {
            http1: Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
                .build(connector.clone()),
            connector,
            negotiation: Mutex::default(),
        }
    }

    pub async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<ResponseBody>, BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let mut resends = 0;
        // A WebSocket needs an HTTP/1.1 connection of its own.
        while !head.headers.contains_key(header::UPGRADE)
            && let Protocol::Http2(connection) = self.protocol().await?
        {
            match connection.send(head.clone(), body.clone()).await {
                Err(error) if http2::was_not_read(&error) && resends < MAX_RESENDS => resends += 1,
                outcome => return outcome.map_err(|error| connection.explain(error)),
            }
        }
        let request = Request::from_parts(head, body.into());
        let response = self.http1.request(request).await?;
        Ok(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
    }

    async fn protocol(&self) -> Result<Protocol, BoxError> {
        let mut negotiation = self.negotiation();
        let outcome = negotiation.wait_for(Option::is_some).await?.clone();
        Ok(outcome.ok_or("no connection was made")??)
    }

    /// All who need a connection at one time wait for the same attempt.
    fn negotiation(&self) -> Negotiation {
        let is_usable = |negotiation: &&Negotiation| match &*negotiation.borrow() {
            None | Some(Ok(Protocol::Http1)) => true,
            Some(Ok(Protocol::Http2(connection))) => connection.is_open(),
            Some(Err(_)) => false,
        };
        let slot = self.negotiation.lock();
        let mut slot = slot.unwrap_or_else(PoisonError::into_inner);
        if let Some(negotiation) = slot.as_ref().filter(is_usable) {
            return negotiation.clone();
        }
        let (done, negotiation) = watch::channel(None);
        let connector = self.connector.clone();
        tokio::spawn(async move { _ = done.send(Some(connector.negotiate().await)) });
        slot.insert(negotiation).clone()
    }
}

impl Connector {
    async fn negotiate(&self) -> Result<Protocol, DialError> {
        // Every client-go program has this switch.
        let offer = match std::env::var_os("DISABLE_HTTP2") {
            Some(value) if !value.is_empty() => Offer::Http1,
            _ => Offer::Both,
        };
        let connection = self.dialer.dial(offer).await?;
        if connection.is_http2 {
            let started = Http2::start(connection.stream).await;
            return started.map(Protocol::Http2).map_err(DialError::of);
        }
        self.swap_spare(Some(connection.stream));
        Ok(Protocol::Http1)
    }

    fn swap_spare(&self, stream: Option<Stream>) -> Option<Stream> {
        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut spare, stream)
    }
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = DialError;
    type Future = BoxFuture<'static, Result<Self::Response, DialError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), DialError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move {
            Ok(TokioIo::new(match connector.swap_spare(None) {
                Some(stream) => stream,
                None => connector.dialer.dial(Offer::Http1).await?.stream,
            }))
        })
    }
}
