//! Errors, in the shape of Kubernetes' `Status`.

use std::fmt::Display;

use http::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};

use crate::kind::Kind;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StatusError {
    pub code: StatusCode,
    pub reason: &'static str,
    pub message: String,
    details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Default, Serialize)]
struct Details {
    #[serde(skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    group: &'static str,
    #[serde(skip_serializing_if = "str::is_empty")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    causes: Vec<Cause>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reason: &'static str,
    pub message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub field: String,
}

impl StatusError {
    pub fn new(code: StatusCode, reason: &'static str, message: impl Display) -> Self {
        StatusError {
            code,
            reason,
            message: message.to_string(),
            details: None,
        }
    }

    fn about(mut self, kind: Kind, name: &str) -> Self {
        let resource = kind.resource();
        self.details = Some(Box::new(Details {
            name: name.to_owned(),
            group: resource.group(),
            kind: resource.plural,
            causes: Vec::new(),
        }));
        self
    }

    pub fn because(mut self, causes: Vec<Cause>) -> Self {
        self.details.get_or_insert_default().causes = causes;
        self
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "InternalError",
            format!("Internal error occurred: {cause}"),
        )
        .because(vec![Cause {
            reason: "",
            message: cause.to_string(),
            field: String::new(),
        }])
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "RequestEntityTooLarge",
            format!("Request entity too large: {message}"),
        )
    }

    pub fn too_many(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message)
    }

    pub fn unsupported_media(message: impl Display) -> Self {
        Self::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "UnsupportedMediaType",
            message,
        )
    }

    pub fn unprocessable(message: impl Display) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
    }

    pub fn not_allowed(message: impl Display) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
    }

    pub fn expired(message: impl Display) -> Self {
        Self::new(StatusCode::GONE, "Expired", message)
    }

    pub fn not_found(kind: Kind, name: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "NotFound",
            format!("{} not found", subject(kind, name)),
        )
        .about(kind, name)
    }

    pub fn already_exists(kind: Kind, name: &str) -> Self {
        Self::new(
            StatusCode::CONFLICT,
            "AlreadyExists",
            format!("{} already exists", subject(kind, name)),
        )
        .about(kind, name)
    }

    pub fn conflict(kind: Kind, name: &str, why: impl Display) -> Self {
        let message = format!(
            "Operation cannot be fulfilled on {}: {why}",
            subject(kind, name)
        );
        Self::new(StatusCode::CONFLICT, "Conflict", message).about(kind, name)
    }

    pub fn forbidden(kind: Kind, name: &str, why: impl Display) -> Self {
        Self::new(
            StatusCode::FORBIDDEN,
            "Forbidden",
            format!("{} is forbidden: {why}", subject(kind, name)),
        )
        .about(kind, name)
    }

    /// The first field at fault, if the error names one.
    pub fn field(&self) -> Option<&str> {
        Some(&self.details.as_ref()?.causes.first()?.field)
    }

    pub fn to_status(&self) -> Value {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "code": self.code.as_u16(),
        });
        if !self.reason.is_empty() {
            status["reason"] = self.reason.into();
        }
        if let Some(details) = &self.details {
            status["details"] = json!(details);
        }
        status
    }
}

fn subject(kind: Kind, name: &str) -> String {
    let resource = kind.resource();
    format!("{} {name:?}", resource.qualify(resource.plural))
}

/// What validation found wrong with an object, field by field.
#[derive(Debug, Default)]
pub struct FieldErrors(Vec<Cause>);

/// Keeps the answer to a huge and wholly wrong object small.
const MAX_FIELD_ERRORS: usize = 100;

impl FieldErrors {
    fn add(
        &mut self,
        reason: &'static str,
        field: impl Display,
        head: impl Display,
        detail: impl Display,
    ) {
        if self.0.len() == MAX_FIELD_ERRORS {
            return;
        }
        let message = match detail.to_string().as_str() {
            "" => head.to_string(),
            detail => format!("{head}: {detail}"),
        };
        self.0.push(Cause {
            reason,
            message,
            field: field.to_string(),
        });
    }

    pub fn invalid(&mut self, field: impl Display, value: impl Serialize, detail: impl Display) {
        self.add(
            "FieldValueInvalid",
            field,
            format_args!("Invalid value: {}", json!(value)),
            detail,
        );
    }

    pub fn required(&mut self, field: impl Display, detail: &str) {
        self.add("FieldValueRequired", field, "Required value", detail);
    }

    pub fn forbidden(&mut self, field: impl Display, detail: impl Display) {
        self.add("FieldValueForbidden", field, "Forbidden", detail);
    }

    pub fn duplicate(&mut self, field: impl Display, value: impl Serialize) {
        self.add(
            "FieldValueDuplicate",
            field,
            format_args!("Duplicate value: {}", json!(value)),
            "",
        );
    }

    pub fn too_long(&mut self, field: impl Display, limit: usize) {
        self.add(
            "FieldValueTooLong",
            field,
            "Too long",
            format_args!("may not be more than {limit} bytes"),
        );
    }

    pub fn too_many(&mut self, field: impl Display, count: usize, limit: usize) {
        self.add(
            "FieldValueTooMany",
            field,
            format_args!("Too many: {count}"),
            format_args!("must have at most {limit} items"),
        );
    }

    pub fn one_of(&mut self, field: impl Display, value: &str, supported: &[&str]) {
        if !supported.contains(&value) {
            let supported: Vec<_> = supported.iter().map(|value| format!("{value:?}")).collect();
            self.add(
                "FieldValueNotSupported",
                field,
                format_args!("Unsupported value: {value:?}"),
                format_args!("supported values: {}", supported.join(", ")),
            );
        }
    }

    /// Records each complaint that a `syntax` check has about `value`.
    pub fn check(&mut self, field: impl Display, value: &str, rule: fn(&str) -> Vec<String>) {
        for complaint in rule(value) {
            self.invalid(&field, value, complaint);
        }
    }

    pub fn immutable(&mut self, field: &str, new: &Value, old: &Value) {
        if new != old {
            self.invalid(field, new, "field is immutable");
        }
    }

    /// Whether there is an error about `field`, or about a part of it.
    pub fn mentions(&self, field: &str) -> bool {
        let mut rests = self
            .0
            .iter()
            .filter_map(|cause| cause.field.strip_prefix(field));
        rests.any(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Ends a stage of checks, when the next one relies on it.
    pub fn into_empty(self) -> Result<FieldErrors, FieldErrors> {
        if self.is_empty() { Ok(self) } else { Err(self) }
    }

    pub fn into_result(self, kind: Kind, name: &str) -> Result<(), StatusError> {
        if self.is_empty() {
            Ok(())
        } else {
            Err(self.into_status_error(kind, name))
        }
    }

    pub fn into_status_error(self, kind: Kind, name: &str) -> StatusError {
        let mut lines = Vec::new();
        for cause in &self.0 {
            let line = format!("{}: {}", cause.field, cause.message);
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        let all = match lines.as_slice() {
            [only] => only.clone(),
            _ => format!("[{}]", lines.join(", ")),
        };
        let resource = kind.resource();
        let details = Details {
            name: name.to_owned(),
            group: resource.group(),
            kind: resource.kind,
            causes: self.0,
        };
        StatusError {
            details: Some(Box::new(details)),
            ..StatusError::unprocessable(format!(
                "{} {name:?} is invalid: {all}",
                resource.qualify(resource.kind)
            ))
        }
    }
}
