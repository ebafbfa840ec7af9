//! Bounds on what a client can make the server hold in memory.

use serde_json::Value;

/// The largest request body and the largest object, as in Kubernetes.
pub const MAX_BYTES: usize = 3 << 20;
/// Real objects stay under 20. Everything that walks a value recurses, and relies on this.
pub const MAX_DEPTH: usize = 64;
/// A parsed value takes up to a hundred times the room of its text, so size alone is no bound.
pub const MAX_VALUES: usize = 100_000;
pub const YAML_LIMITS: marline_yaml::Limits = marline_yaml::Limits {
    depth: MAX_DEPTH,
    values: MAX_VALUES,
    alias_bytes: MAX_BYTES,
};

/// How much room a value takes.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub depth: usize,
    pub values: usize,
    pub bytes: usize,
}

impl Extent {
    pub fn of(value: &Value) -> Extent {
        let mut extent = Extent {
            depth: 0,
            values: 1,
            bytes: value.as_str().map_or(1, str::len),
        };
        let mut include = |key: &str, child| {
            let child = Extent::of(child);
            extent.depth = extent.depth.max(child.depth + 1);
            extent.values += child.values;
            extent.bytes += key.len() + child.bytes;
        };
        match value {
            Value::Array(items) => {
                for item in items {
                    include("", item);
                }
            }
            Value::Object(map) => {
                for (key, member) in map {
                    include(key, member);
                }
            }
            _ => {}
        }
        extent
    }

    pub fn check(self) -> Result<(), String> {
        if self.depth > MAX_DEPTH {
            Err(format!("nested more than {MAX_DEPTH} deep"))
        } else if self.values > MAX_VALUES {
            Err(format!("more than {MAX_VALUES} values"))
        } else if self.bytes > MAX_BYTES {
            Err(format!("limit is {MAX_BYTES}"))
        } else {
            Ok(())
        }
    }
}
