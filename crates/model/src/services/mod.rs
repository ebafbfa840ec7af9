//! From Services and their slices to what one node does with their traffic.

mod catalog;
mod dispatch;
mod endpoints;
mod planner;
mod targets;

pub use catalog::{Catalog, Entry};
pub use dispatch::{
    Backends, Dispatch, Frontend, FrontendType, NodeView, PodSources, Source, dispatches,
};
pub use planner::{HealthCheck, Planner, Update};
pub use targets::Targets;
