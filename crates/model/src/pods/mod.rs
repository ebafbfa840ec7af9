//! The pods: which of them holds which address.

pub mod leases;
