//! `marline run`

mod args;
mod command;
mod lifecycle;
mod record;
mod sandbox;

pub use args::Args;
pub use command::run;
pub use sandbox::{INIT_COMMAND, InitArgs, init};
