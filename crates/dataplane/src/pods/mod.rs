//! The table `marline-pods`: what happens to pods' packets apart from Services and NetworkPolicy.

mod anti_spoof;
mod dns_steering;
mod fast_path_marks;
mod host_ports;
mod masquerade;
mod public_link;
mod read;
mod strays;
mod table;

pub use read::read_routed_links;
pub use table::PodTable;
