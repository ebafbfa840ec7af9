//! Both ends of the CNI plugin.
//!
//! A container runtime starts [`plugin`] for each pod. It makes the pod's [`veth`], and asks the
//! node's agent for addresses by the [`protocol`]. The agent puts the plugin in place with
//! [`install`].

pub mod attach;
pub mod install;
pub mod plugin;
pub mod protocol;
pub mod veth;
