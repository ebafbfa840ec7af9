//! YAML output.

use serde_json::Value;

/// One document, with the keys of each map sorted, as kubectl prints them.
pub fn to_string(value: &Value) -> std::io::Result<String> {
    serde_saphyr::to_string(value).map_err(std::io::Error::other)
}
