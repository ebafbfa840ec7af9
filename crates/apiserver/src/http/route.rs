//! Authenticates a request and sends it to its verb.

use std::sync::Arc;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use marline_tls::Body;

use super::request::{RequestBody, RequestInfo};
use super::response::{json, respond, whole};
use super::{Api, discovery, read, watch, write};
use crate::status::StatusError;

pub async fn answer(api: Arc<Api>, request: Request<RequestBody>) -> Response<Body> {
    route(api, request).await.unwrap_or_else(|error| {
        let mut response = json(error.code, &error.to_status());
        let extra = match error.code {
            StatusCode::UNAUTHORIZED => Some((header::CONNECTION, "close")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        if let Some((name, value)) = extra {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        }
        response
    })
}

async fn route(
    api: Arc<Api>,
    request: Request<RequestBody>,
) -> Result<Response<Body>, StatusError> {
    if !request
        .headers()
        .get(header::AUTHORIZATION)
        .is_some_and(|offered| api.credentials.accepts(offered.as_bytes()))
    {
        return Err(StatusError::new(
            StatusCode::UNAUTHORIZED,
            "Unauthorized",
            "Unauthorized",
        ));
    }
    marline_tls::note_authenticated(&request);
    let (head, body) = request.into_parts();
    if head.method == Method::GET {
        if matches!(head.uri.path(), "/healthz" | "/livez" | "/readyz") {
            return Ok(respond(StatusCode::OK, "text/plain", whole("ok")));
        }
        // kubectl wants this before it sends a List. An empty one turns its own validation off.
        if head.uri.path() == "/openapi/v2" {
            return Ok(respond(
                StatusCode::OK,
                "application/octet-stream",
                whole(""),
            ));
        }
        if let Some(document) =
            discovery::document(api.store.kinds, head.uri.path().trim_end_matches('/'))
        {
            return Ok(json(StatusCode::OK, &document));
        }
    }
    let request = RequestInfo::parse(api.store.kinds, &head)?;
    // A plain watch reports a version from the future in its stream, so its client lists again.
    if head.method == Method::GET && (!request.flag("watch") || request.flag("sendInitialEvents")) {
        read::require_reached(&api, &request)?;
    }
    match head.method {
        Method::GET if request.flag("watch") => watch::start(api, request),
        Method::GET if request.name.is_empty() => read::list(&api, &request),
        Method::GET => read::get(&api, &request),
        method => write::handle(&api, method, request, body).await,
    }
}
