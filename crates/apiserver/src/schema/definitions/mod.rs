//! The fields of each built-in kind, with the numbers that Kubernetes' protobuf encoding uses.

mod cluster;
mod common;
mod networking;
mod services;

pub use cluster::*;
pub use common::{API_VERSION, DELETE_OPTIONS, KIND, META, SELECTOR};
pub use networking::*;
pub use services::*;
