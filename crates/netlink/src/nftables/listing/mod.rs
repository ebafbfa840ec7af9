//! Prints what batches would leave in the kernel, much as `nft list ruleset` does. It is for tests.
//!
//! The text comes from the encoded messages alone, so it cannot differ from what is sent. Only the
//! expressions that [`Rule`](super::Rule) can write are understood, and anything else is an error.

mod constants;
mod ruleset;
mod sets;
mod statements;

pub use ruleset::Listing;
