//! The commands that a finding offers as its fix.

use std::fmt::Display;

use marline_model::objects::Name;
use marline_model::text::quoted;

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
