//! YAML to and from `serde_json::Value`.
//!
//! serde-saphyr is generic throughout, and is compiled again for every type and crate that uses it.
//! These functions are not generic, so it is compiled once.

mod parse;
mod print;

pub use parse::{Document, Limits, Lines, YamlError, parse, parse_with_repeats};
pub use print::to_string;
