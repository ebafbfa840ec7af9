//! From Services and their EndpointSlices to what one node does with their traffic.

mod catalog;
mod dispatch;
mod endpoints;
mod node_view;
mod planner;
mod settings;
mod targets;

pub use catalog::{Catalog, Entry};
pub use dispatch::{Backends, Dispatch, FrontendType, Source, dispatches};
pub use node_view::NodeView;
pub use planner::{Conflict, HealthCheck, Planner, Update};
pub use settings::Settings;
pub use targets::Targets;

pub use crate::net::{Frontend, PodSources};
