//! Builds responses.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use marline_tls::Body;
use serde_json::Value;

use crate::store::to_json;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed_unsync()
}

pub fn respond(code: StatusCode, content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json(code: StatusCode, value: &Value) -> Response<Body> {
    respond(code, "application/json", whole(to_json(value)))
}

pub fn streamed(
    chunks: impl futures_util::Stream<Item = Vec<u8>> + Send + 'static,
) -> Response<Body> {
    let frames =
        futures_util::StreamExt::map(chunks, |chunk| Ok(hyper::body::Frame::data(chunk.into())));
    respond(
        StatusCode::OK,
        "application/json",
        http_body_util::StreamBody::new(frames).boxed_unsync(),
    )
}
