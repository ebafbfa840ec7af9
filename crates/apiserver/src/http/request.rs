//! What a request's path, query and headers ask for.

use std::collections::HashMap;

use http::{StatusCode, header};
use percent_encoding::percent_decode_str;

use crate::kind::{Kind, UNSERVED, not_served};
use crate::registry::Part;
use crate::selector::Selection;
use crate::status::Refusal;
use crate::store::key;

pub struct Call {
    pub kind: Kind,
    /// Empty for all namespaces, and for a kind that has none.
    pub namespace: String,
    /// Empty for the whole collection.
    pub name: String,
    pub part: Part,
    pub wants_table: bool,
    /// Honoured by watches. Clients take a whole object for a get or a list.
    pub wants_metadata: bool,
    pub content_type: String,
    query: HashMap<String, String>,
}

fn no_such_path() -> Refusal {
    Refusal::new(
        StatusCode::NOT_FOUND,
        "NotFound",
        "the server could not find the requested resource",
    )
}

impl Call {
    pub fn parse(head: &http::request::Parts) -> Result<Call, Refusal> {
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
        let is_meant = |resource: &crate::kind::Resource| {
            resource.api_version == api_version && resource.plural == plural
        };
        let Some(kind) = Kind::ALL
            .into_iter()
            .find(|kind| is_meant(&kind.resource()))
        else {
            return Err(UNSERVED
                .iter()
                .find(|resource| is_meant(resource))
                .map_or_else(no_such_path, |resource| {
                    Refusal::not_allowed(not_served(resource.kind))
                }));
        };
        let part = match sub {
            None => Part::Main,
            Some("status") if kind.has_status() => Part::Status,
            Some("log" | "exec" | "attach" | "portforward") if kind == Kind::Pod => {
                return Err(Refusal::not_allowed(
                    "a Pod here is only a record: its command and its output are in the terminal \
                     of its `marline run`",
                ));
            }
            Some(_) => return Err(no_such_path()),
        };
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
        let pairs = head
            .uri
            .query()
            .unwrap_or_default()
            .split('&')
            .filter_map(|pair| pair.split_once('='));
        Ok(Call {
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            part,
            wants_table: preferred.contains("as=Table"),
            wants_metadata: preferred.contains("as=PartialObjectMetadata"),
            content_type: header(header::CONTENT_TYPE)
                .split(';')
                .next()
                .unwrap_or_default()
                .trim()
                .to_owned(),
            query: pairs
                .map(|(name, value)| (unescape(name), unescape(&value.replace('+', " "))))
                .collect(),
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

    pub fn number(&self, parameter: &str) -> Result<Option<u64>, Refusal> {
        let text = Some(self.text(parameter)).filter(|text| !text.is_empty());
        text.map(|text| {
            text.parse().map_err(|_| {
                Refusal::bad_request(format_args!(
                    "{parameter} must be a whole number, not {text:?}"
                ))
            })
        })
        .transpose()
    }

    pub fn selection(&self) -> Result<Selection, Refusal> {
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

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
