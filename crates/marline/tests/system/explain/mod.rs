//! `explain` and `map`.

pub mod addresses;
mod case;
pub mod faults;
pub mod firewalls;
pub mod large_firewall;
pub mod map;
pub mod paths;
pub mod quoting;

pub use case::command_in;
