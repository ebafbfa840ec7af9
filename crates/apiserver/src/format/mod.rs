//! Turns the bytes that clients send into JSON values, within limits.

pub mod json;
mod limits;
pub mod protobuf;

pub use limits::{Extent, MAX_BYTES, MAX_DEPTH, MAX_VALUES, YAML_LIMITS};
