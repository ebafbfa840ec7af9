//! Explains addresses, nodes and connections. It reads everything and changes nothing.

pub mod diagnosis;
