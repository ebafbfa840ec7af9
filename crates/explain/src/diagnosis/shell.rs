//! The commands that a finding offers as its fix.

use std::fmt::Display;

use marline_model::objects::Name;

/// Names come from the cluster and end up in commands that people paste.
pub fn quoted(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=:".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// A JSON patch of one field below the Service's `spec`, in backticks. `value` is JSON.
pub fn patch_service(service: &Name, operation: &str, path: &str, value: impl Display) -> String {
    let patch = format!(r#"[{{"op":"{operation}","path":"/spec/{path}","value":{value}}}]"#);
    format!(
        "`kubectl -n {} patch service {} --type json -p {}`",
        quoted(service.namespace()),
        quoted(service.name()),
        quoted(&patch)
    )
}
