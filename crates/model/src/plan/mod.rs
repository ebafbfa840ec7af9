//! One plan for the node.

mod report;

pub use report::Report;
