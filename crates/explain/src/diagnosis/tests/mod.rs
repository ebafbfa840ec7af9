//! Tables of a cluster, a question, and the findings that it must get.

mod dns;
mod nodes;
mod pods;
mod policy;
mod routing;
mod row;
mod scale;
mod services;
mod setup;
