//! Findings: the faults and remarks that `explain`, `status` and the agent's log show.

mod code;
mod entry;
mod topic;

pub use code::Code;
pub use entry::{Finding, Severity};
pub use topic::{Findings, Reporter, Topic};
