//! The table `marline-pods`: what happens to pods' packets apart from Services and NetworkPolicy.

mod anti_spoof;
mod dns_steering;
mod fast_path_marks;
mod host_ports;
mod masquerade;
mod public_link;
mod table;

pub use table::PodTable;
