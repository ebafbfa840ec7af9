//! GET of one object and of a list.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{Response, StatusCode};
use marline_tls::Body;
use serde_json::{Value, json};

use super::request::RequestInfo;
use super::response::{json, respond, streamed, whole};
use super::{Api, table};
use crate::status::{Cause, StatusError};

/// A list goes out in pieces, so that it never exists whole a second time.
const CHUNK_BYTES: usize = 64 << 10;

/// Refuses a version from the future, which a client can have after the store was restored.
pub fn require_reached(api: &Api, request: &RequestInfo) -> Result<(), StatusError> {
    let current = api.store.view().revision;
    let Some(asked) = request
        .number("resourceVersion")?
        .filter(|asked| *asked > current)
    else {
        return Ok(());
    };
    let cause = Cause {
        reason: "ResourceVersionTooLarge",
        message: "Too large resource version".to_owned(),
        field: String::new(),
    };
    let message = format!("Timeout: {}: {asked}, current: {current}", cause.message);
    Err(StatusError::new(StatusCode::GATEWAY_TIMEOUT, "Timeout", message).because(vec![cause]))
}

pub fn get(api: &Api, request: &RequestInfo) -> Result<Response<Body>, StatusError> {
    let object = api
        .store
        .view()
        .get(request.kind, &request.key())
        .ok_or_else(|| StatusError::not_found(request.kind, &request.name))?;
    if request.wants_table {
        return Ok(json(
            StatusCode::OK,
            &table::of_one(request, &object.value()),
        ));
    }
    Ok(respond(
        StatusCode::OK,
        "application/json",
        whole(object.json.to_vec()),
    ))
}

fn decode_token(token: &str) -> Option<(u64, String)> {
    let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (revision, after) = text.split_once(' ')?;
    Some((revision.parse().ok()?, after.to_owned()))
}

pub fn list(api: &Api, request: &RequestInfo) -> Result<Response<Body>, StatusError> {
    let selection = request.selection()?;
    let view = api.store.view();
    let (revision, after) = match (request.text("continue"), request.number("resourceVersion")?) {
        ("", Some(exact)) if request.text("resourceVersionMatch") == "Exact" => {
            (exact, String::new())
        }
        ("", _) => (view.revision, String::new()),
        (token, _) => decode_token(token)
            .ok_or_else(|| StatusError::bad_request("continue key is not valid"))?,
    };
    let mut objects = view.snapshot(&selection, revision, &after)?;
    drop(view);
    objects.retain(|object| selection.matches(object));

    let mut metadata = json!({"resourceVersion": revision.to_string()});
    let limit = request
        .number("limit")?
        .filter(|limit| *limit > 0)
        .map_or(usize::MAX, |limit| limit as usize);
    if objects.len() > limit {
        metadata["continue"] = URL_SAFE_NO_PAD
            .encode(format!("{revision} {}", objects[limit - 1].key))
            .into();
        if !selection.filters() {
            metadata["remainingItemCount"] = (objects.len() - limit).into();
        }
        objects.truncate(limit);
    }
    let head = list_head(request, &metadata);
    let rows = request.wants_table.then(|| table::Rows::new(request));
    let mut objects = objects.into_iter().enumerate();
    let items = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some((index, object)) = objects.next()
        {
            if index > 0 {
                chunk.push(b',');
            }
            match &rows {
                Some(rows) => chunk.extend(rows.row(&object.value()).to_string().bytes()),
                None => chunk.extend_from_slice(&object.json),
            }
        }
        (!chunk.is_empty()).then_some(chunk)
    });
    Ok(streamed(futures_util::stream::iter(
        [head.into_bytes()]
            .into_iter()
            .chain(items)
            .chain([b"]}\n".to_vec()]),
    )))
}

/// A list's JSON, up to its first item.
fn list_head(request: &RequestInfo, metadata: &Value) -> String {
    if request.wants_table {
        let type_meta = r#""kind":"Table","apiVersion":"meta.k8s.io/v1""#;
        let columns = table::columns(request.kind);
        return format!(
            r#"{{{type_meta},"metadata":{metadata},"columnDefinitions":{columns},"rows":["#
        );
    }
    let resource = request.kind.resource();
    format!(
        r#"{{"kind":"{}List","apiVersion":"{}","metadata":{metadata},"items":["#,
        resource.kind, resource.api_version
    )
}
