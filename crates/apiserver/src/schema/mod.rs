//! The shape of each kind. One description serves type checks, unknown-field reports, protobuf
//! decoding and the merging of lists.

mod conform;
pub mod definitions;
mod shape;
mod zeroed;

pub use conform::conform;
pub use shape::{Field, Merge, Message, Presence, Shape};
pub use zeroed::Zeroed;
