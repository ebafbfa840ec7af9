//! Both ends of the CNI plugin.
//!
//! The agent puts the plugin in place with [`install`]. A container runtime then starts [`plugin`]
//! for each pod, which comes to [`attach`]: make the pod's [`veth`], ask the agent's IPAM for
//! addresses by the [`protocol`], and configure them. The agent adds the node's route and rules.
//!
//! A lease lives as long as its veth. So DEL only removes the link, and works without the agent.

pub mod attach;
pub mod install;
pub mod plugin;
pub mod protocol;
pub mod veth;
