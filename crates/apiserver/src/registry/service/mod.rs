//! Defaults, allocation and validation for Services.

mod addresses;
mod context;
mod defaults;
mod families;
mod node_ports;
mod prepare;
mod spec;
mod validation;

pub use addresses::record_addresses;
pub use context::Context;
pub use prepare::prepare;
pub use validation::validate;
