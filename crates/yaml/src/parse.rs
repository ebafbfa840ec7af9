//! YAML as kubectl reads it, with the line of every field kept for error messages.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{MAX_BYTES, MAX_DEPTH};

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct YamlError {
    pub line: u64,
    pub cause: String,
}

/// Where a value and its parts stand in their file.
#[derive(Clone, Debug, Default)]
pub struct Lines {
    pub line: u64,
    /// By key, or by `[index]`.
    parts: Vec<(String, Lines)>,
}

impl Lines {
    pub fn part(&self, name: &str) -> Option<&Lines> {
        self.parts
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, lines)| lines)
    }

    /// The line of a path such as `spec.ports[0].port`, or of as much of it as the file has.
    pub fn find(&self, path: &str) -> u64 {
        let path = path.strip_prefix('.').unwrap_or(path);
        let within = self.parts.iter().find_map(|(key, lines)| {
            let rest = path.strip_prefix(key.as_str())?;
            (rest.is_empty() || rest.starts_with(['.', '['])).then(|| lines.find(rest))
        });
        within.unwrap_or(self.line)
    }
}

const MAX_ALIASES: usize = 10_000;
/// What aliases may expand to. A few hundred bytes of nested aliases would otherwise fill memory.
const MAX_REPLAYED: usize = 100_000;

/// Parses every document that is not empty. `max_values` bounds them all together.
pub fn parse(text: &str, max_values: usize) -> Result<Vec<(Value, Lines)>, YamlError> {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = MAX_DEPTH;
    budget.max_aliases = MAX_ALIASES;
    budget.max_documents = max_values;
    budget.max_nodes = 2 * max_values;
    budget.max_events = 4 * max_values;
    budget.max_total_scalar_bytes = text.len() + MAX_BYTES;
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_REPLAYED;
    options.legacy_octal_numbers = true;
    options.with_snippet = false;
    match serde_saphyr::from_multiple_with_options::<Spanned<Node>>(text, options) {
        Ok(documents) => Ok(documents
            .into_iter()
            .map(located)
            .filter(|(value, _)| !value.is_null())
            .collect()),
        Err(error) => Err(YamlError {
            line: error.location().map_or(1, |location| location.line()),
            cause: error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
        }),
    }
}

struct Node(Value, Vec<(String, Lines)>);

fn located(node: Spanned<Node>) -> (Value, Lines) {
    let Node(value, parts) = node.value;
    (
        value,
        Lines {
            line: node.referenced.line(),
            parts,
        },
    )
}

fn scalar<E>(value: impl Into<Value>) -> Result<Node, E> {
    Ok(Node(value.into(), Vec::new()))
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        scalar(())
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        scalar(())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        // kubectl sends `80.0` as `80`.
        let whole = value as i32;
        if f64::from(whole) == value {
            scalar(whole)
        } else {
            scalar(value)
        }
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let (mut items, mut parts) = (Vec::new(), Vec::new());
        while let Some(item) = access.next_element()? {
            let (value, lines) = located(item);
            parts.push((format!("[{}]", items.len()), lines));
            items.push(value);
        }
        Ok(Node(items.into(), parts))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let (mut map, mut parts) = (serde_json::Map::new(), Vec::new());
        while let Some((key, Node(value, inner))) = access.next_entry::<Spanned<String>, Node>()? {
            parts.push((
                key.value.clone(),
                Lines {
                    line: key.referenced.line(),
                    parts: inner,
                },
            ));
            map.insert(key.value, value);
        }
        Ok(Node(map.into(), parts))
    }
}
