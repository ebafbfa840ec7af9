//! YAML as kubectl reads it, with the line of every field kept for error messages.

use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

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

    /// Those of a list's items, in order.
    pub fn items(&self) -> impl Iterator<Item = &Lines> {
        self.parts.iter().map(|(_, lines)| lines)
    }

    /// The first key that this map has twice, and the line of its second use.
    pub fn repeated_key(&self) -> Option<(&str, u64)> {
        let mut seen = HashSet::new();
        let (key, lines) = self.parts.iter().find(|(key, _)| !seen.insert(key))?;
        Some((key, lines.line))
    }

    pub fn repeated_key_at_any_depth(&self) -> Option<(&str, u64)> {
        self.repeated_key()
            .or_else(|| self.items().find_map(Lines::repeated_key_at_any_depth))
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

/// Bounds on all documents of a text together.
#[derive(Clone, Copy)]
pub struct Limits {
    pub depth: usize,
    pub values: usize,
    /// How much text aliases may add.
    pub alias_bytes: usize,
}

impl Limits {
    /// For a file that the user names, which may hold many objects.
    pub const FILE: Limits = Limits {
        depth: 64,
        values: 1_000_000,
        alias_bytes: 3 << 20,
    };
}

pub struct Document {
    pub value: Value,
    pub lines: Lines,
}

/// Parses every document that is not empty.
pub fn parse(text: &str, limits: Limits) -> Result<Vec<Document>, YamlError> {
    parse_all(text, limits, DuplicateKeyPolicy::Error)
}

/// As [`parse`], but of a repeated key the last value counts. [`Lines::repeated_key`] finds it.
pub fn parse_with_repeats(text: &str, limits: Limits) -> Result<Vec<Document>, YamlError> {
    parse_all(text, limits, DuplicateKeyPolicy::LastWins)
}

fn parse_all(
    text: &str,
    limits: Limits,
    repeats: DuplicateKeyPolicy,
) -> Result<Vec<Document>, YamlError> {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = limits.depth;
    budget.max_aliases = MAX_ALIASES;
    budget.max_documents = limits.values;
    budget.max_nodes = 2 * limits.values;
    budget.max_events = 4 * limits.values;
    budget.max_total_scalar_bytes = text.len() + limits.alias_bytes;
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_REPLAYED;
    options.duplicate_keys = repeats;
    options.legacy_octal_numbers = true;
    options.with_snippet = false;
    match serde_saphyr::from_multiple_with_options::<Spanned<Node>>(text, options) {
        Ok(documents) => Ok(documents
            .into_iter()
            .map(located)
            .filter(|document| !document.value.is_null())
            .collect()),
        Err(error) => Err(YamlError {
            line: error.location().map_or(1, |location| location.line()),
            cause: error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
        }),
    }
}

struct Node {
    value: Value,
    parts: Vec<(String, Lines)>,
}

fn located(node: Spanned<Node>) -> Document {
    let lines = Lines {
        line: node.referenced.line(),
        parts: node.value.parts,
    };
    Document {
        value: node.value.value,
        lines,
    }
}

fn scalar<E>(value: impl Into<Value>) -> Result<Node, E> {
    Ok(Node {
        value: value.into(),
        parts: Vec::new(),
    })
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
            let Document { value, lines } = located(item);
            parts.push((format!("[{}]", items.len()), lines));
            items.push(value);
        }
        Ok(Node {
            value: items.into(),
            parts,
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let (mut map, mut parts) = (serde_json::Map::new(), Vec::new());
        while let Some((key, node)) = access.next_entry::<Spanned<String>, Node>()? {
            parts.push((
                key.value.clone(),
                Lines {
                    line: key.referenced.line(),
                    parts: node.parts,
                },
            ));
            map.insert(key.value, node.value);
        }
        Ok(Node {
            value: map.into(),
            parts,
        })
    }
}
