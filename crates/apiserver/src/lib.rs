//! The embedded Kubernetes API: a fixed list of kinds, answered as kube-apiserver answers them.
//!
//! A request is decoded (`format`, `schema`) by its connection (`http`) and then queued for the one
//! thread that writes (`store`). There `registry` decides on it and `controllers` add whatever
//! follows from it, in one transaction. Reads and watches see only what is on disk.
//!
//! marline's own kinds are defined only by the chart's CRDs, which `crd` reads.

mod allocation;
mod controllers;
mod crd;
mod credentials;
mod format;
mod http;
mod kind;
mod manifests;
mod patch;
mod registry;
mod resource;
mod schema;
mod selector;
mod server;
mod status;
mod store;

pub use crd::CRDS;
pub use manifests::{ManifestError, Manifests, STDIN, Skipped, Unserved};
pub use server::{Config, Folder, Server, StartError};
