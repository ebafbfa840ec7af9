//! POST, PUT, PATCH and DELETE: from a body to a call on the registry.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use marline_tls::Body;
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;

use super::Api;
use super::request::{RequestBody, RequestInfo};
use super::response::json;
use crate::format::{self, Extent, MAX_BYTES};
use crate::kind::Kind;
use crate::registry::{DeleteOptions, Deleted, Registry, Subresource};
use crate::schema::{Message, Zeroed, conform, definitions};
use crate::status::StatusError;
use crate::{controllers, patch};

const BODY_TIME: Duration = Duration::from_secs(30);
/// Up to this size, the limit on connections is bound enough for bodies that are arriving.
const SMALL_BODY_BYTES: u64 = 32 << 10;
const MAX_WARNINGS: usize = 20;
const APPLY: &str = "application/apply-patch+yaml";

/// A request on its way to the writer.
struct Write {
    request: RequestInfo,
    body: Value,
    repeated_fields: Vec<String>,
}

type Outcome = Result<(StatusCode, Value), StatusError>;
type Verb = fn(Write, &mut Registry) -> Outcome;

pub async fn handle(
    api: &Api,
    method: Method,
    request: RequestInfo,
    body: RequestBody,
) -> Result<Response<Body>, StatusError> {
    let verb = choose_verb(&method, &request)?;
    let (bytes, _permit) = receive(api, request.client, body).await?;
    let (body, repeated_fields) = match method {
        Method::DELETE if bytes.is_empty() => (json!({}), Vec::new()),
        Method::DELETE => decode(&definitions::DELETE_OPTIONS, &request.content_type, &bytes)?,
        Method::PATCH if request.content_type == APPLY => {
            decode(request.kind.schema(), "application/yaml", &bytes)?
        }
        Method::PATCH => decode(request.kind.schema(), "", &bytes)?,
        _ => decode(request.kind.schema(), &request.content_type, &bytes)?,
    };
    let dry_run = match request.text("dryRun") {
        "" => method == Method::DELETE && !body["dryRun"].items().is_empty(),
        "All" => true,
        other => {
            return Err(StatusError::unprocessable(format_args!(
                "dryRun: Unsupported value: {other:?}: supported values: \"All\""
            )));
        }
    };
    let settings = api.settings();
    let written = api.store.write(move |store| {
        let mut registry = Registry::new(store, &settings);
        registry.dry_run = dry_run;
        let answer = verb(
            Write {
                request,
                body,
                repeated_fields,
            },
            &mut registry,
        )?;
        controllers::reconcile(&mut registry)?;
        Ok::<_, StatusError>((answer, registry.warnings))
    });
    let ((code, object), warnings) = written.await?;
    let mut response = json(code, &object);
    for warning in warnings.iter().take(MAX_WARNINGS) {
        let short: String = warning.chars().take(256).collect();
        if let Ok(value) = HeaderValue::from_str(&format!("299 - {short:?}")) {
            response.headers_mut().append(header::WARNING, value);
        }
    }
    Ok(response)
}

fn choose_verb(method: &Method, request: &RequestInfo) -> Result<Verb, StatusError> {
    let lacks_namespace = request.kind.resource().namespaced && request.namespace.is_empty();
    let verb: Verb = match (method, request.name.is_empty(), request.subresource) {
        (&Method::POST, true, _) if !lacks_namespace => Write::create,
        (&Method::PUT, false, _) => Write::replace,
        (&Method::PATCH, false, _) => Write::patch,
        (&Method::DELETE, false, Subresource::None) => Write::delete,
        (&Method::DELETE, true, _) if !lacks_namespace => Write::delete_all,
        _ => {
            return Err(StatusError::not_allowed(
                "the server does not allow this method on the requested resource",
            ));
        }
    };
    Ok(verb)
}

/// The budget is charged once the body is whole, so that nobody waits for a client that stalls.
async fn receive(
    api: &Api,
    client: IpAddr,
    body: RequestBody,
) -> Result<(Bytes, SemaphorePermit<'_>), StatusError> {
    let is_small = body
        .size_hint()
        .exact()
        .is_some_and(|size| size <= SMALL_BODY_BYTES);
    let (bytes, _seat) = if is_small {
        (read_body(body).await?, None)
    } else {
        let seat = api.uploads.wait_for(client).await;
        let bytes = seat.hold(read_body(body)).await.ok_or_else(|| {
            StatusError::too_many("this client sends the most large requests, and another waits")
        })?;
        (bytes?, Some(seat))
    };
    let permit = api.body_budget.acquire_many(bytes.len() as u32).await;
    Ok((bytes, permit.map_err(StatusError::internal)?))
}

async fn read_body(body: RequestBody) -> Result<Bytes, StatusError> {
    match tokio::time::timeout(BODY_TIME, Limited::new(body, MAX_BYTES).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(StatusError::too_large(format_args!("limit is {MAX_BYTES}")))
        }
        Ok(Err(error)) => Err(StatusError::bad_request(error)),
        Err(_) => Err(StatusError::bad_request("the body did not arrive in time")),
    }
}

/// Returns the body, and the paths of the keys that it repeats.
fn decode(
    schema: &Message,
    content_type: &str,
    bytes: &[u8],
) -> Result<(Value, Vec<String>), StatusError> {
    match content_type {
        "" | "application/json" => format::json::parse(bytes).map_err(|error| {
            StatusError::bad_request(format_args!("the body is not valid JSON: {error}"))
        }),
        "application/yaml" => {
            let text = str::from_utf8(bytes).map_err(StatusError::bad_request)?;
            let mut documents =
                marline_yaml::parse(text, format::YAML_LIMITS).map_err(StatusError::bad_request)?;
            let only = documents.pop().filter(|_| documents.is_empty());
            Ok((
                only.ok_or_else(|| {
                    StatusError::bad_request("the body must hold one YAML document")
                })?
                .value,
                Vec::new(),
            ))
        }
        "application/vnd.kubernetes.protobuf" => Ok((
            format::protobuf::parse(schema, bytes).map_err(StatusError::bad_request)?,
            Vec::new(),
        )),
        other => Err(StatusError::unsupported_media(format_args!(
            "the body is {other:?}; send JSON, YAML or Kubernetes' protobuf"
        ))),
    }
}

impl Write {
    /// Makes `object` conform to its kind and agree with the path.
    fn admit(
        &self,
        registry: &mut Registry,
        mut object: Value,
        refuse: fn(String) -> StatusError,
    ) -> Result<Value, StatusError> {
        let (request, resource) = (&self.request, self.request.kind.resource());
        let cannot = |why: String| {
            refuse(format!(
                "{0} in version {1:?} cannot be handled as a {0}: {why}",
                resource.kind,
                resource.version()
            ))
        };
        Extent::of(&object)
            .check()
            .map_err(StatusError::too_large)?;
        let unknown = conform(request.kind.schema(), &mut object)
            .map_err(|mismatch| cannot(mismatch.to_string()))?;
        let repeated = self
            .repeated_fields
            .iter()
            .map(|field| format!("duplicate field {field:?}"));
        let complaints: Vec<_> = repeated
            .chain(
                unknown
                    .iter()
                    .map(|field| format!("unknown field {field:?}")),
            )
            .take(MAX_WARNINGS)
            .collect();
        match request.text("fieldValidation") {
            "Strict" if !complaints.is_empty() => {
                return Err(cannot(format!(
                    "strict decoding error: {}",
                    complaints.join(", ")
                )));
            }
            "" | "Warn" => registry.warnings.extend(complaints),
            "Strict" | "Ignore" => {}
            other => {
                return Err(StatusError::unprocessable(format_args!(
                    "fieldValidation: Unsupported value: {other:?}"
                )));
            }
        }
        self.match_path(&mut object)?;
        Ok(object)
    }

    /// Refuses an object that the path does not name, and gives it the path's namespace.
    fn match_path(&self, object: &mut Value) -> Result<(), StatusError> {
        let (request, resource) = (&self.request, self.request.kind.resource());
        for (field, expected) in [
            ("apiVersion", resource.api_version),
            ("kind", resource.kind),
        ] {
            if object[field]
                .as_str()
                .is_some_and(|stated| stated != expected)
            {
                return Err(StatusError::bad_request(format_args!(
                    "the {field} in the body ({}) is not that of the path ({expected})",
                    object[field]
                )));
            }
        }
        let metadata = &mut object["metadata"];
        if !resource.namespaced {
            metadata.unset("namespace");
        } else if metadata["namespace"]
            .as_str()
            .is_some_and(|stated| stated != request.namespace)
        {
            return Err(StatusError::bad_request(
                "the namespace of the provided object does not match the namespace sent on the \
                 request",
            ));
        } else {
            metadata["namespace"] = request.namespace.as_str().into();
        }
        if !request.name.is_empty() && metadata["name"] != request.name {
            return Err(StatusError::bad_request(format_args!(
                "the name of the object ({}) does not match the name on the URL ({})",
                metadata["name"].text(),
                request.name
            )));
        }
        Ok(())
    }

    fn create(mut self, registry: &mut Registry) -> Outcome {
        let body = self.body.take();
        let object = self.admit(registry, body, StatusError::bad_request)?;
        Ok((
            StatusCode::CREATED,
            registry.create(self.request.kind, object)?,
        ))
    }

    fn replace(mut self, registry: &mut Registry) -> Outcome {
        let body = self.body.take();
        let object = self.admit(registry, body, StatusError::bad_request)?;
        let old = registry.get(self.request.kind, &self.request.key());
        let creates = matches!(
            self.request.kind,
            Kind::Service | Kind::Endpoints | Kind::Event
        );
        self.store(registry, object, old, creates)
    }

    fn store(
        &self,
        registry: &mut Registry,
        mut object: Value,
        old: Option<Value>,
        creates: bool,
    ) -> Outcome {
        let RequestInfo {
            kind,
            subresource,
            ref name,
            ..
        } = self.request;
        match old {
            Some(old) => Ok((
                StatusCode::OK,
                registry.update(kind, subresource, object, &old)?,
            )),
            None if !creates || subresource == Subresource::Status => {
                Err(StatusError::not_found(kind, name))
            }
            None if !object["metadata"]["uid"].is_null() => Err(StatusError::conflict(
                kind,
                name,
                "an object of that UID does not exist",
            )),
            None => {
                object["metadata"].unset("resourceVersion");
                Ok((StatusCode::CREATED, registry.create(kind, object)?))
            }
        }
    }

    fn patch(mut self, registry: &mut Registry) -> Outcome {
        let (body, request) = (self.body.take(), &self.request);
        let old = registry.get(request.kind, &request.key());
        let live = || {
            old.clone()
                .ok_or_else(|| StatusError::not_found(request.kind, &request.name))
        };
        let patched = match request.content_type.as_str() {
            "application/json-patch+json" => patch::operations(live()?, body)?,
            _ if !body.is_object() => {
                return Err(StatusError::bad_request("the patch must be a map"));
            }
            "application/merge-patch+json" => patch::merge(live()?, &body),
            "application/strategic-merge-patch+json" => {
                patch::strategic(request.kind, live()?, body)?
            }
            APPLY if request.text("fieldManager").is_empty() => {
                return Err(StatusError::unprocessable(
                    "fieldManager: Required value: is required for apply patch",
                ));
            }
            APPLY => patch::apply(
                request.kind,
                old.clone().unwrap_or_default(),
                body,
                request.text("fieldManager"),
                request.subresource,
                request.flag("force"),
            )?,
            other => {
                return Err(StatusError::unsupported_media(format_args!(
                    "{other:?} is not a kind of patch"
                )));
            }
        };
        let object = self.admit(registry, patched, StatusError::unprocessable)?;
        self.store(registry, object, old, true)
    }

    fn delete_options(&self) -> Result<DeleteOptions, StatusError> {
        let precondition = |field: &str| {
            self.body["preconditions"][field]
                .as_str()
                .map(str::to_owned)
        };
        let in_query = self
            .request
            .number("gracePeriodSeconds")?
            .and_then(|seconds| seconds.try_into().ok());
        let propagation = self.body["propagationPolicy"].as_str();
        let orphans = match propagation.unwrap_or(self.request.text("propagationPolicy")) {
            "" => self.body["orphanDependents"] == true || self.request.flag("orphanDependents"),
            "Orphan" => true,
            "Background" | "Foreground" => false,
            other => {
                return Err(StatusError::unprocessable(format_args!(
                    "propagationPolicy: Unsupported value: {other:?}: supported values: \
                     \"Foreground\", \"Background\", \"Orphan\""
                )));
            }
        };
        Ok(DeleteOptions {
            orphans,
            grace_seconds: self.body["gracePeriodSeconds"].as_i64().or(in_query),
            uid: precondition("uid"),
            resource_version: precondition("resourceVersion"),
        })
    }

    fn delete(self, registry: &mut Registry) -> Outcome {
        let kind = self.request.kind;
        let Deleted { object, is_gone } =
            registry.delete(kind, &self.request.key(), &self.delete_options()?)?;
        if !is_gone || matches!(kind, Kind::Service | Kind::Pod) {
            return Ok((StatusCode::OK, object));
        }
        let details = json!({
            "name": self.request.name,
            "group": kind.resource().group(),
            "kind": kind.resource().plural,
            "uid": object["metadata"]["uid"],
        });
        Ok((
            StatusCode::OK,
            json!({
                "kind": "Status",
                "apiVersion": "v1",
                "metadata": {},
                "status": "Success",
                "details": details,
            }),
        ))
    }

    fn delete_all(self, registry: &mut Registry) -> Outcome {
        let (kind, selection, options) = (
            self.request.kind,
            self.request.selection()?,
            self.delete_options()?,
        );
        let chosen: Vec<_> = registry
            .store
            .objects(kind)
            .scan(&selection.prefix, "")
            .filter(|object| selection.matches(object))
            .cloned()
            .collect();
        let items = chosen
            .iter()
            .map(|object| Ok(registry.delete(kind, &object.key, &options)?.object))
            .collect::<Result<Vec<_>, StatusError>>()?;
        let resource = kind.resource();
        Ok((
            StatusCode::OK,
            json!({
                "kind": format!("{}List", resource.kind),
                "apiVersion": resource.api_version,
                "metadata": {},
                "items": items,
            }),
        ))
    }
}
