//! What a request's path, query and headers ask for.

use std::collections::HashMap;
use std::net::IpAddr;

use bytes::Bytes;
use http::{StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use percent_encoding::percent_decode_str;

use crate::kind::{Kind, Kinds};
use crate::registry::Subresource;
use crate::resource::{Resource, UNSERVED, not_served};
use crate::selector::Selection;
use crate::status::StatusError;
use crate::store::key;

/// Boxed, so that tests can make requests without a connection.
pub type RequestBody = UnsyncBoxBody<Bytes, hyper::Error>;

pub struct RequestInfo {
    pub client: IpAddr,
    pub kind: Kind,
    /// Empty for all namespaces, and for a kind that has none.
    pub namespace: String,
    /// Empty for the whole collection.
    pub name: String,
    pub subresource: Subresource,
    pub wants_table: bool,
    /// Only watches honour this. For a get or a list, clients accept whole objects too.
    pub wants_metadata: bool,
    pub content_type: String,
    query: HashMap<String, String>,
}

fn no_such_path() -> StatusError {
    StatusError::new(
        StatusCode::NOT_FOUND,
        "NotFound",
        "the server could not find the requested resource",
    )
}

impl RequestInfo {
    pub fn parse(kinds: Kinds, head: &http::request::Parts) -> Result<RequestInfo, StatusError> {
        let steps: Vec<_> = head
            .uri
            .path()
            .trim_matches('/')
            .split('/')
            .map(unescape)
            .collect();
        let steps: Vec<_> = steps.iter().map(String::as_str).collect();
        let (api_version, rest) = match &steps[..] {
            ["api", version, rest @ ..] => (version.to_string(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return Err(no_such_path()),
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !matches!(rest, [] | ["status"]) => {
                (*namespace, rest)
            }
            rest => ("", rest),
        };
        let (plural, name, sub) = match rest {
            [plural] => (*plural, "", None),
            [plural, name] => (*plural, *name, None),
            [plural, name, sub] => (*plural, *name, Some(*sub)),
            _ => return Err(no_such_path()),
        };
        let kind = find_kind(kinds, &api_version, plural)?;
        let subresource = find_subresource(kind, sub)?;
        let misplaced = if kind.resource().namespaced {
            namespace.is_empty() && !name.is_empty()
        } else {
            !namespace.is_empty()
        };
        if misplaced || namespace.contains('/') || name.contains('/') {
            return Err(no_such_path());
        }
        let header = |name| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        let preferred = header(header::ACCEPT).split(',').next().unwrap_or_default();
        let content_type = header(header::CONTENT_TYPE).split(';').next();
        Ok(RequestInfo {
            client: marline_tls::client_address(head),
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            subresource,
            wants_table: preferred.contains("as=Table"),
            wants_metadata: preferred.contains("as=PartialObjectMetadata"),
            content_type: content_type.unwrap_or_default().trim().to_owned(),
            query: parse_query(head.uri.query().unwrap_or_default()),
        })
    }

    pub fn key(&self) -> String {
        key(&self.namespace, &self.name)
    }

    pub fn text(&self, parameter: &str) -> &str {
        self.query.get(parameter).map_or("", String::as_str)
    }

    pub fn flag(&self, parameter: &str) -> bool {
        !matches!(self.text(parameter), "" | "0" | "false" | "False")
    }

    pub fn number(&self, parameter: &str) -> Result<Option<u64>, StatusError> {
        let text = Some(self.text(parameter)).filter(|text| !text.is_empty());
        text.map(|text| {
            text.parse().map_err(|_| {
                StatusError::bad_request(format_args!(
                    "{parameter} must be a whole number, not {text:?}"
                ))
            })
        })
        .transpose()
    }

    pub fn selection(&self) -> Result<Selection, StatusError> {
        let selection = Selection::parse(
            self.kind,
            &self.namespace,
            self.text("labelSelector"),
            self.text("fieldSelector"),
        )?;
        Ok(if self.name.is_empty() {
            selection
        } else {
            selection.named(&self.name)
        })
    }
}

fn find_kind(kinds: Kinds, api_version: &str, plural: &str) -> Result<Kind, StatusError> {
    let is_meant =
        |resource: &Resource| resource.api_version == api_version && resource.plural == plural;
    if let Some(kind) = kinds.iter().find(|kind| is_meant(&kind.resource())) {
        return Ok(kind);
    }
    match UNSERVED.iter().find(|resource| is_meant(resource)) {
        Some(resource) => Err(StatusError::not_allowed(not_served(resource.kind))),
        None => Err(no_such_path()),
    }
}

fn find_subresource(kind: Kind, name: Option<&str>) -> Result<Subresource, StatusError> {
    match name {
        None => Ok(Subresource::None),
        Some("status") if kind.has_status() => Ok(Subresource::Status),
        Some("log" | "exec" | "attach" | "portforward") if kind == Kind::Pod => {
            Err(StatusError::not_allowed(
                "a Pod here is only a record: its command and its output are in the terminal of \
                 its `marline run`",
            ))
        }
        Some(_) => Err(no_such_path()),
    }
}

fn parse_query(query: &str) -> HashMap<String, String> {
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(name, value)| (unescape(name), unescape(&value.replace('+', " "))))
        .collect()
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
