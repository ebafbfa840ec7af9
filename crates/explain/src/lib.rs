//! Explains addresses, nodes and connections. It reads everything and changes nothing.
//!
//! `evidence` does all the I/O and fills a snapshot. `diagnosis` is pure: it asks each node's
//! planner what should happen, and holds that against the snapshot.

pub mod diagnosis;
pub mod evidence;
mod inquiry;
mod question;

pub use inquiry::explain;
pub use question::{Origin, Question, QuestionError};
