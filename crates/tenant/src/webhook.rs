//! Answers the tenant's API server before it stores a Service.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use base64::Engine;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use marline_apiserver::listener::Body;
use marline_client::ApiError;
use marline_client::kinds::Service;
use marline_model::objects::Name;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::counterpart::{is_delegated, needs_address, take_assigned, takes_more};
use crate::{Delegate, Error, get, items, locked, ranges, text};

/// A review holds the old and the new object.
const MAX_REVIEW_BYTES: usize = 7 << 20;

pub async fn answer(
    delegate: Arc<Delegate>,
    secret: Arc<str>,
    request: Request<Incoming>,
) -> Response<Body> {
    let offered = request.uri().path().rsplit('/').next().unwrap_or_default();
    let mut response = Response::new(Body::default());
    *response.status_mut() = StatusCode::NOT_FOUND;
    if digest(&SHA256, offered.as_bytes()).as_ref() != digest(&SHA256, secret.as_bytes()).as_ref() {
        return response;
    }
    let body = Limited::new(request.into_body(), MAX_REVIEW_BYTES)
        .collect()
        .await
        .map(|body| body.to_bytes())
        .unwrap_or_default();
    let review = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    let request = &review["request"];
    if !is_well_formed(&request["object"]) {
        *response.status_mut() = StatusCode::BAD_REQUEST;
        return response;
    }
    delegate.webhook_called.store(true, Ordering::Relaxed);
    let mut service = request["object"].clone();
    let mut verdict = match admit(&delegate, request, &mut service).await {
        Ok(()) => {
            let changed = ["metadata", "spec"]
                .into_iter()
                .filter(|part| service[part] != request["object"][part]);
            let patch: Vec<_> = changed
                .map(|part| {
                    json!({
                        "op": "replace",
                        "path": format!("/{part}"),
                        "value": service[part],
                    })
                })
                .collect();
            json!({
                "allowed": true,
                "patchType": "JSONPatch",
                "patch": base64::engine::general_purpose::STANDARD.encode(json!(patch).to_string()),
            })
        }
        Err(status) => json!({"allowed": false, "status": status}),
    };
    verdict["uid"] = request["uid"].clone();
    let answer = json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": verdict,
    });
    let mut response =
        Response::new(Full::new(bytes::Bytes::from(answer.to_string())).boxed_unsync());
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static("application/json"),
    );
    response
}

fn is_well_formed(service: &Value) -> bool {
    let annotations = &service["metadata"]["annotations"];
    service["metadata"].is_object()
        && service["spec"].is_object()
        && (annotations.is_null() || annotations.is_object())
}

fn denial(code: u16, reason: &str, message: impl ToString) -> Value {
    json!({"code": code, "reason": reason, "message": message.to_string()})
}

fn from_host(error: impl Into<Error>) -> Value {
    let refusal = |code, reason, message: String| {
        denial(
            code,
            reason,
            format!("the super cluster refuses it: {message}"),
        )
    };
    match error.into() {
        // The client's to mend, as a taken address is.
        Error::Api(ApiError::Refused {
            code: 422, message, ..
        }) => refusal(400, "BadRequest", message),
        // As a quota's.
        Error::Api(ApiError::Refused {
            code: 403, message, ..
        }) => refusal(403, "Forbidden", message),
        other => denial(500, "InternalError", other),
    }
}

async fn admit(delegate: &Delegate, request: &Value, service: &mut Value) -> Result<(), Value> {
    let old = Some(&request["oldObject"]).filter(|old| !old.is_null());
    let had_address = old.is_some_and(needs_address);
    if let Some(old) = old.filter(|old| had_address && !is_delegated(old)) {
        // Its own allocator could now give it a second address, out of the host's range.
        let widens = service["spec"]["ipFamilyPolicy"]
            .as_str()
            .is_some_and(|policy| {
                policy != "SingleStack" && old["spec"]["ipFamilyPolicy"] != policy
            });
        return if widens || is_delegated(service) {
            Err(denial(
                403,
                "Forbidden",
                "this Service is from before the delegation, and cannot join it; create it anew",
            ))
        } else {
            Ok(())
        };
    }
    if !items(&service["spec"]["externalIPs"]).is_empty() {
        return Err(denial(
            403,
            "Forbidden",
            "a tenant's Service cannot have spec.externalIPs",
        ));
    }
    if !needs_address(service)
        || request["dryRun"] == true
        || old.is_some_and(|old| old["spec"]["clusterIP"] == "None")
    {
        return Ok(());
    }
    // The counterpart is named after the Service, so the name cannot wait for the API server.
    if let Some(prefix) = service["metadata"]["generateName"]
        .as_str()
        .filter(|_| service["metadata"]["name"].is_null())
    {
        let suffix = std::iter::repeat_with(|| {
            fastrand::choice("bcdfghjklmnpqrstvwxz2456789".as_bytes())
                .map_or('x', |letter| char::from(*letter))
        });
        service["metadata"]["name"] = prefix
            .chars()
            .take(58)
            .chain(suffix.take(5))
            .collect::<String>()
            .into();
    }
    let name = Name::new(
        text(&request["namespace"]),
        text(&service["metadata"]["name"]),
    );
    let _lock = delegate.lock(&name).await;
    if old.is_none()
        && !name.name().is_empty()
        && get::<Service>(&delegate.config.tenant, &name)
            .await
            .map_err(from_host)?
            .is_some()
    {
        return Err(denial(
            409,
            "AlreadyExists",
            format!("services {:?} already exists", name.name()),
        ));
    }
    delegate.mark(&name, service);
    // Such an update passes even while the super cluster is away.
    let takes_nothing =
        |service: &Value| old.is_some_and(|old| had_address && !takes_more(service, old));
    if !takes_nothing(service) {
        ranges::narrow_families(delegate, service)
            .await
            .map_err(from_host)?;
    }
    if takes_nothing(service) {
        return Ok(());
    }
    let earlier = locked(&delegate.admitted).insert(name.clone(), Instant::now());
    delegate.look_at(name.clone(), Instant::now() + delegate.config.orphan_grace);
    let counterpart = match old.filter(|_| had_address) {
        None => delegate
            .assign(&name, service, earlier.is_some())
            .await
            .map_err(from_host)?,
        Some(old) => {
            let existing = match delegate.counterpart(&name).await.map_err(from_host)? {
                Some(existing) => existing,
                None => delegate.write(&name, old, None).await.map_err(from_host)?,
            };
            delegate
                .write(&name, service, Some(existing))
                .await
                .map_err(from_host)?
        }
    };
    // The tenant can store the Service only from now on, however long the super cluster took.
    locked(&delegate.admitted).insert(name, Instant::now());
    take_assigned(service, &counterpart);
    Ok(())
}
