//! Kubernetes objects, cut down to what a network needs.

pub mod labels;
mod name;
mod nodes;
mod services;
pub mod well_known;
mod workloads;

pub use name::{Name, in_namespace};
pub use nodes::Nodes;
pub use services::{Endpoint, EndpointExtra, Exposure, NamedPort, Service, ServicePort, Slice};
pub use workloads::{IpamRequest, Namespace, Node, Pod};
