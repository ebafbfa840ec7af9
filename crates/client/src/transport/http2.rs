//! An HTTP/2 connection that is given up when the server stops answering PING.
//!
//! TCP keep-alives reach only as far as the nearest load balancer, and the kernel answers them for
//! a server that hangs. A PING is answered by the API server itself.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, PingPong, Reason, RecvStream};
use http::{Request, Response, header, request};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::{sleep, timeout};
use tower::BoxError;

use super::connections::ResponseBody;
use super::dial::Stream;

const PING_INTERVAL: Duration = Duration::from_secs(5);
/// How long a PING may go unanswered. With the interval, silence is noticed within 15 s.
const PING_SECONDS: u32 = 10;
/// What may be on its way for one response. It allows 40 MB/s at a round trip of 50 ms.
const STREAM_WINDOW: u32 = 2 << 20;
/// Room for every watch's window, so that one that is not being read holds up no other.
const CONNECTION_WINDOW: u32 = 32 * STREAM_WINDOW;

#[derive(Clone)]
pub struct Http2 {
    sender: SendRequest<Bytes>,
    liveness: Arc<Liveness>,
}

#[derive(Default)]
struct Liveness {
    /// Set by each piece of a response. On a slow link, a PING's answer queues behind those.
    heard: AtomicBool,
    given_up: AtomicBool,
}

impl Liveness {
    fn explain(&self, error: h2::Error) -> BoxError {
        if self.given_up.load(Ordering::Relaxed) {
            format!("the connection was silent for {PING_SECONDS} s").into()
        } else {
            error.into()
        }
    }

    /// Returns when the server is silent or the connection has ended.
    async fn keep_pinging(&self, mut pings: PingPong) {
        loop {
            sleep(PING_INTERVAL).await;
            let mut answer = pin!(pings.ping(Ping::opaque()));
            // Seconds are counted one by one, so that a stall of this process counts as only one.
            let mut silent_seconds = 0;
            loop {
                match timeout(Duration::from_secs(1), &mut answer).await {
                    Ok(Ok(_)) => break,
                    Ok(Err(_)) => return,
                    Err(_) if self.heard.swap(false, Ordering::Relaxed) => silent_seconds = 1,
                    Err(_) => silent_seconds += 1,
                }
                if silent_seconds == PING_SECONDS {
                    return self.given_up.store(true, Ordering::Relaxed);
                }
            }
        }
    }
}

/// Whether the server has said that it did not begin on the request, which makes it safe to repeat.
pub fn was_not_read(error: &h2::Error) -> bool {
    match error.reason() {
        Some(Reason::REFUSED_STREAM) => error.is_remote(),
        Some(Reason::NO_ERROR) => error.is_remote() && error.is_go_away(),
        _ => false,
    }
}

impl Http2 {
    /// The connection lasts until this, its clones and all responses are dropped.
    pub async fn start(stream: Stream) -> Result<Self, h2::Error> {
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .enable_push(false)
            .handshake(stream)
            .await?;
        let pings = connection.ping_pong().ok_or(Reason::INTERNAL_ERROR)?;
        let liveness = Arc::<Liveness>::default();
        let watched = liveness.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                // Each open response gets the error.
                _ = connection => {}
                () = watched.keep_pinging(pings) => {}
            }
        });
        Ok(Http2 { sender, liveness })
    }

    /// Whether it takes further requests.
    pub fn is_open(&self) -> bool {
        let mut context = Context::from_waker(Waker::noop());
        let readiness = self.sender.clone().poll_ready(&mut context);
        !matches!(readiness, Poll::Ready(Err(_)))
    }

    pub fn explain(&self, error: h2::Error) -> BoxError {
        self.liveness.explain(error)
    }

    pub async fn send(
        &self,
        mut head: request::Parts,
        body: Bytes,
    ) -> Result<Response<ResponseBody>, h2::Error> {
        if !body.is_empty() {
            let length = body.len().into();
            head.headers.insert(header::CONTENT_LENGTH, length);
        }
        let mut sender = self.sender.clone().ready().await?;
        let request = Request::from_parts(head, ());
        let (response, mut upload) = sender.send_request(request, body.is_empty())?;
        if !body.is_empty() {
            // A server may refuse before it has the body, and its answer then says why.
            let _ = upload.send_data(body, true);
        }
        let liveness = self.liveness.clone();
        let response = response.await?;
        Ok(response.map(|stream| Download { stream, liveness }.boxed_unsync()))
    }
}

struct Download {
    stream: RecvStream,
    liveness: Arc<Liveness>,
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Poll::Ready(match ready!(self.stream.poll_data(context)) {
            Some(Ok(data)) => {
                self.liveness.heard.store(true, Ordering::Relaxed);
                // It fails only for more than was received.
                let _ = self.stream.flow_control().release_capacity(data.len());
                Some(Ok(Frame::data(data)))
            }
            // This is how a server that has answered stops the rest of an upload.
            Some(Err(error)) if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) => {
                None
            }
            Some(Err(error)) => Some(Err(self.liveness.explain(error))),
            None => None,
        })
    }
}
