//! The flags that the whole cluster must agree on, or that running pods depend on.
//!
//! Each agent records them on its Node. The next agent there takes those that it is not given from
//! the record, and refuses a change that would cut pods off, so that an upgrade cannot do so by
//! accident. A Node's annotation needs no further kind or right, so it also works where only the
//! image was upgraded, or the API is an earlier release's embedded one.

mod evidence;
mod harm;
mod record;
mod settle;
#[cfg(test)]
mod tests;

pub use evidence::{Evidence, OwnHost};
pub use record::{BadValue, Setting, Settings};
pub use settle::{Refusal, Request, Settled, settle};
