//! Authenticates a request and sends it to its verb.

mod discovery;
mod read;
mod request;
mod table;
mod watch;
mod write;

use std::sync::{Arc, PoisonError, RwLock};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use marline_tls::Body;
use request::Call;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::credentials::Credentials;
use crate::registry::Settings;
use crate::status::Refusal;
use crate::store::{Store, to_json};

/// Below the limit on connections, so that watchers leave room for other requests.
const MAX_WATCHES: usize = 300;
/// Of those, the last that a watch of one object may not take. Each `marline run` has such a watch,
/// and must leave room for the agents.
const KEPT_WATCHES: usize = 100;

pub struct Api {
    pub store: Store,
    pub credentials: Credentials,
    settings: RwLock<Arc<Settings>>,
    watches: Arc<Semaphore>,
    /// Bytes of request bodies that may be in memory at once.
    room: Arc<Semaphore>,
}

impl Api {
    pub fn new(store: Store, credentials: Credentials, settings: Settings) -> Self {
        Api {
            store,
            credentials,
            settings: RwLock::new(Arc::new(settings)),
            watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            room: Arc::new(Semaphore::new(2 * crate::format::MAX_BYTES)),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn replace_settings(&self, settings: Settings) {
        *self
            .settings
            .write()
            .unwrap_or_else(PoisonError::into_inner) = Arc::new(settings);
    }
}

pub async fn answer(api: Arc<Api>, request: Request<Incoming>) -> Response<Body> {
    route(api, request).await.unwrap_or_else(|refusal| {
        let mut response = json(refusal.code, &refusal.to_status());
        let extra = match refusal.code {
            StatusCode::UNAUTHORIZED => Some((header::CONNECTION, "close")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    })
}

async fn route(api: Arc<Api>, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
    if !request
        .headers()
        .get(header::AUTHORIZATION)
        .is_some_and(|offered| api.credentials.accepts(offered.as_bytes()))
    {
        return Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "Unauthorized",
            "Unauthorized",
        ));
    }
    let (head, body) = request.into_parts();
    if head.method == Method::GET {
        if matches!(head.uri.path(), "/healthz" | "/livez" | "/readyz") {
            return Ok(respond(StatusCode::OK, "text/plain", whole("ok")));
        }
        // kubectl wants this before it sends a List. An empty document has no schema to hold it up.
        if head.uri.path() == "/openapi/v2" {
            return Ok(respond(
                StatusCode::OK,
                "application/octet-stream",
                whole(""),
            ));
        }
        if let Some(document) = discovery::document(head.uri.path().trim_end_matches('/')) {
            return Ok(json(StatusCode::OK, &document));
        }
    }
    let call = Call::parse(&head)?;
    // A plain watch says so in its stream, which makes its client list again.
    if head.method == Method::GET && (!call.flag("watch") || call.flag("sendInitialEvents")) {
        read::require_reached(&api, &call)?;
    }
    match head.method {
        Method::GET if call.flag("watch") => watch::start(api, call),
        Method::GET if call.name.is_empty() => read::list(&api, &call),
        Method::GET => read::get(&api, &call),
        method => write::handle(&api, method, call, body).await,
    }
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed_unsync()
}

fn respond(code: StatusCode, content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn json(code: StatusCode, value: &Value) -> Response<Body> {
    respond(code, "application/json", whole(to_json(value)))
}

fn streamed(chunks: impl futures_util::Stream<Item = Vec<u8>> + Send + 'static) -> Response<Body> {
    let frames =
        futures_util::StreamExt::map(chunks, |chunk| Ok(hyper::body::Frame::data(chunk.into())));
    respond(
        StatusCode::OK,
        "application/json",
        http_body_util::StreamBody::new(frames).boxed_unsync(),
    )
}
