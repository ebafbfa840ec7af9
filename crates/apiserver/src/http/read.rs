//! GET of one object and of a list.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{Response, StatusCode};
use marline_tls::Body;
use serde_json::json;

use super::{Api, Call, json, respond, streamed, table, whole};
use crate::status::{Cause, Refusal};

/// A list goes out in pieces, so that it never exists whole a second time.
const CHUNK_BYTES: usize = 64 << 10;

/// Refuses a version from the future, which a client can have after the store was restored.
pub fn require_reached(api: &Api, call: &Call) -> Result<(), Refusal> {
    let current = api.store.view().revision;
    let Some(asked) = call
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
    Err(Refusal::new(StatusCode::GATEWAY_TIMEOUT, "Timeout", message).because(vec![cause]))
}

pub fn get(api: &Api, call: &Call) -> Result<Response<Body>, Refusal> {
    let object = api
        .store
        .view()
        .get(call.kind, &call.key())
        .ok_or_else(|| Refusal::not_found(call.kind, &call.name))?;
    if call.wants_table {
        return Ok(json(StatusCode::OK, &table::of_one(call, &object.value())));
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

pub fn list(api: &Api, call: &Call) -> Result<Response<Body>, Refusal> {
    let selection = call.selection()?;
    let view = api.store.view();
    let (revision, after) = match (call.text("continue"), call.number("resourceVersion")?) {
        ("", Some(exact)) if call.text("resourceVersionMatch") == "Exact" => (exact, String::new()),
        ("", _) => (view.revision, String::new()),
        (token, _) => {
            decode_token(token).ok_or_else(|| Refusal::bad_request("continue key is not valid"))?
        }
    };
    let mut objects = view.snapshot(&selection, revision, &after)?;
    drop(view);
    objects.retain(|object| selection.matches(object));

    let mut metadata = json!({"resourceVersion": revision.to_string()});
    let limit = call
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
    let resource = call.kind.resource();
    let head = match call.wants_table {
        true => format!(
            r#"{{"kind":"Table","apiVersion":"meta.k8s.io/v1","metadata":{metadata},"columnDefinitions":{},"rows":["#,
            table::columns(call.kind)
        ),
        false => format!(
            r#"{{"kind":"{}List","apiVersion":"{}","metadata":{metadata},"items":["#,
            resource.kind, resource.api_version
        ),
    };
    let rows = call.wants_table.then(|| table::Rows::new(call));
    let mut objects = objects.into_iter().enumerate();
    let items = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some((index, object)) = objects.next()
        {
            chunk.extend((index > 0).then_some(b','));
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
