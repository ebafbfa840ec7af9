//! POST, PUT, PATCH and DELETE: from a body to a call on the registry.

use std::time::Duration;

use http::{HeaderValue, Method, Response, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use marline_tls::Body;
use serde_json::{Value, json};

use super::{Api, Call, json};
use crate::format::{self, Extent, MAX_BYTES};
use crate::kind::Kind;
use crate::registry::{Deletion, Part, Registry};
use crate::schema::{Message, Zeroed, conform, definitions};
use crate::status::Refusal;
use crate::{controllers, patch};

const BODY_TIME: Duration = Duration::from_secs(30);
const MAX_WARNINGS: usize = 20;
const APPLY: &str = "application/apply-patch+yaml";

/// A request on its way to the writer.
struct Write {
    call: Call,
    body: Value,
    repeated_fields: Vec<String>,
}

type Outcome = Result<(StatusCode, Value), Refusal>;

pub async fn handle(
    api: &Api,
    method: Method,
    call: Call,
    body: Incoming,
) -> Result<Response<Body>, Refusal> {
    let homeless = call.kind.resource().namespaced && call.namespace.is_empty();
    let verb: fn(Write, &mut Registry) -> Outcome = match (&method, call.name.is_empty(), call.part)
    {
        (&Method::POST, true, _) if !homeless => Write::create,
        (&Method::PUT, false, _) => Write::replace,
        (&Method::PATCH, false, _) => Write::patch,
        (&Method::DELETE, false, Part::Main) => Write::delete,
        (&Method::DELETE, true, _) if !homeless => Write::delete_all,
        _ => {
            return Err(Refusal::not_allowed(
                "the server does not allow this method on the requested resource",
            ));
        }
    };
    let too_large = || Refusal::too_large(format_args!("limit is {MAX_BYTES}"));
    let expected = body
        .size_hint()
        .exact()
        .unwrap_or(MAX_BYTES as u64)
        .min(MAX_BYTES as u64);
    let _room = api
        .room
        .acquire_many(expected as u32)
        .await
        .map_err(Refusal::internal)?;
    let bytes = tokio::time::timeout(BODY_TIME, Limited::new(body, MAX_BYTES).collect())
        .await
        .map_err(|_| Refusal::bad_request("the body did not arrive in time"))?;
    let bytes = bytes
        .map_err(|error| {
            if error.is::<LengthLimitError>() {
                too_large()
            } else {
                Refusal::bad_request(error)
            }
        })?
        .to_bytes();
    let (body, repeated_fields) = match method {
        Method::DELETE if bytes.is_empty() => (json!({}), Vec::new()),
        Method::DELETE => decode(&definitions::DELETE_OPTIONS, &call.content_type, &bytes)?,
        Method::PATCH if call.content_type == APPLY => {
            decode(call.kind.schema(), "application/yaml", &bytes)?
        }
        Method::PATCH => decode(call.kind.schema(), "", &bytes)?,
        _ => decode(call.kind.schema(), &call.content_type, &bytes)?,
    };
    let dry_run = match call.text("dryRun") {
        "" => method == Method::DELETE && !body["dryRun"].items().is_empty(),
        "All" => true,
        other => {
            return Err(Refusal::unprocessable(format_args!(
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
                call,
                body,
                repeated_fields,
            },
            &mut registry,
        )?;
        controllers::settle(&mut registry)?;
        Ok::<_, Refusal>((answer, registry.warnings))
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

fn decode(
    schema: &Message,
    content_type: &str,
    bytes: &[u8],
) -> Result<(Value, Vec<String>), Refusal> {
    match content_type {
        "" | "application/json" => format::json::parse(bytes).map_err(|error| {
            Refusal::bad_request(format_args!("the body is not valid JSON: {error}"))
        }),
        "application/yaml" => {
            let text = str::from_utf8(bytes).map_err(Refusal::bad_request)?;
            let mut documents =
                marline_yaml::parse(text, format::YAML_LIMITS).map_err(Refusal::bad_request)?;
            let only = documents.pop().filter(|_| documents.is_empty());
            Ok((
                only.ok_or_else(|| Refusal::bad_request("the body must hold one YAML document"))?
                    .value,
                Vec::new(),
            ))
        }
        "application/vnd.kubernetes.protobuf" => Ok((
            format::protobuf::parse(schema, bytes).map_err(Refusal::bad_request)?,
            Vec::new(),
        )),
        other => Err(Refusal::unsupported_media(format_args!(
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
        refuse: fn(String) -> Refusal,
    ) -> Result<Value, Refusal> {
        let (call, resource) = (&self.call, self.call.kind.resource());
        let cannot = |why: String| {
            refuse(format!(
                "{0} in version {1:?} cannot be handled as a {0}: {why}",
                resource.kind,
                resource.version()
            ))
        };
        Extent::of(&object).check().map_err(Refusal::too_large)?;
        let unknown = conform(call.kind.schema(), &mut object)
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
        match call.text("fieldValidation") {
            "Strict" if !complaints.is_empty() => {
                return Err(cannot(format!(
                    "strict decoding error: {}",
                    complaints.join(", ")
                )));
            }
            "" | "Warn" => registry.warnings.extend(complaints),
            "Strict" | "Ignore" => {}
            other => {
                return Err(Refusal::unprocessable(format_args!(
                    "fieldValidation: Unsupported value: {other:?}"
                )));
            }
        }
        for (field, expected) in [
            ("apiVersion", resource.api_version),
            ("kind", resource.kind),
        ] {
            if object[field]
                .as_str()
                .is_some_and(|stated| stated != expected)
            {
                return Err(Refusal::bad_request(format_args!(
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
            .is_some_and(|stated| stated != call.namespace)
        {
            return Err(Refusal::bad_request(
                "the namespace of the provided object does not match the namespace sent on the \
                 request",
            ));
        } else {
            metadata["namespace"] = call.namespace.as_str().into();
        }
        if !call.name.is_empty() && metadata["name"] != call.name {
            return Err(Refusal::bad_request(format_args!(
                "the name of the object ({}) does not match the name on the URL ({})",
                metadata["name"].text(),
                call.name
            )));
        }
        Ok(object)
    }

    fn create(mut self, registry: &mut Registry) -> Outcome {
        let body = self.body.take();
        let object = self.admit(registry, body, Refusal::bad_request)?;
        Ok((
            StatusCode::CREATED,
            registry.create(self.call.kind, object)?,
        ))
    }

    fn replace(mut self, registry: &mut Registry) -> Outcome {
        let body = self.body.take();
        let object = self.admit(registry, body, Refusal::bad_request)?;
        let old = registry.get(self.call.kind, &self.call.key());
        let creates = matches!(
            self.call.kind,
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
        let Call {
            kind,
            part,
            ref name,
            ..
        } = self.call;
        match old {
            Some(old) => Ok((StatusCode::OK, registry.update(kind, part, object, &old)?)),
            None if !creates || part == Part::Status => Err(Refusal::not_found(kind, name)),
            None if !object["metadata"]["uid"].is_null() => Err(Refusal::conflict(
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
        let (body, call) = (self.body.take(), &self.call);
        let old = registry.get(call.kind, &call.key());
        let live = || {
            old.clone()
                .ok_or_else(|| Refusal::not_found(call.kind, &call.name))
        };
        let patched = match call.content_type.as_str() {
            "application/json-patch+json" => patch::operations(live()?, body)?,
            _ if !body.is_object() => return Err(Refusal::bad_request("the patch must be a map")),
            "application/merge-patch+json" => patch::merge(live()?, &body),
            "application/strategic-merge-patch+json" => patch::strategic(call.kind, live()?, body)?,
            APPLY if call.text("fieldManager").is_empty() => {
                return Err(Refusal::unprocessable(
                    "fieldManager: Required value: is required for apply patch",
                ));
            }
            APPLY => patch::apply(
                call.kind,
                old.clone().unwrap_or_default(),
                body,
                call.text("fieldManager"),
                call.part,
                call.flag("force"),
            )?,
            other => {
                return Err(Refusal::unsupported_media(format_args!(
                    "{other:?} is not a kind of patch"
                )));
            }
        };
        let object = self.admit(registry, patched, Refusal::unprocessable)?;
        self.store(registry, object, old, true)
    }

    fn deletion(&self) -> Result<Deletion, Refusal> {
        let precondition = |field: &str| {
            self.body["preconditions"][field]
                .as_str()
                .map(str::to_owned)
        };
        let in_query = self
            .call
            .number("gracePeriodSeconds")?
            .and_then(|seconds| seconds.try_into().ok());
        let propagation = self.body["propagationPolicy"].as_str();
        let orphans = match propagation.unwrap_or(self.call.text("propagationPolicy")) {
            "" => self.body["orphanDependents"] == true || self.call.flag("orphanDependents"),
            "Orphan" => true,
            "Background" | "Foreground" => false,
            other => {
                return Err(Refusal::unprocessable(format_args!(
                    "propagationPolicy: Unsupported value: {other:?}: supported values: \
                     \"Foreground\", \"Background\", \"Orphan\""
                )));
            }
        };
        Ok(Deletion {
            orphans,
            grace_seconds: self.body["gracePeriodSeconds"].as_i64().or(in_query),
            uid: precondition("uid"),
            resource_version: precondition("resourceVersion"),
        })
    }

    fn delete(self, registry: &mut Registry) -> Outcome {
        let kind = self.call.kind;
        let (object, gone) = registry.delete(kind, &self.call.key(), &self.deletion()?)?;
        if !gone || matches!(kind, Kind::Service | Kind::Pod) {
            return Ok((StatusCode::OK, object));
        }
        let details = json!({
            "name": self.call.name,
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
        let (kind, selection, deletion) =
            (self.call.kind, self.call.selection()?, self.deletion()?);
        let chosen: Vec<_> = registry
            .store
            .objects(kind)
            .scan(&selection.prefix, "")
            .filter(|object| selection.matches(object))
            .cloned()
            .collect();
        let items = chosen
            .iter()
            .map(|object| Ok(registry.delete(kind, &object.key, &deletion)?.0))
            .collect::<Result<Vec<_>, Refusal>>()?;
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
