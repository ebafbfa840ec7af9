//! The part of the kernel's `linux/bpf.h` that this crate uses, under the same names.

pub mod constants;
pub mod structs;
