//! Connects a network namespace to the node. The CNI plugin and `marline run` both come this way.

use std::path::Path;
use std::time::Duration;

use marline_model::pods::leases::Lease;
use marline_netlink::namespace::NetNamespace;

use crate::protocol::{Attached, Connection, Failure, Request};
use crate::veth::Veth;

/// Runtimes wait for a minute or two, and should hear the reason before they give up.
const ADD_TIMEOUT: Duration = Duration::from_secs(45);

/// Leaves nothing behind if it fails.
pub fn attach(
    state_dir: &Path,
    lease: Lease,
    namespace: &NetNamespace,
) -> Result<(Veth, Attached), Failure> {
    let agent = Connection::open(state_dir)?;
    let mut veth = Veth::create(&lease, namespace).map_err(Failure::lasting)?;
    let configured = agent
        .ask::<Attached>(&Request::Add(Box::new(lease)), ADD_TIMEOUT)
        .and_then(|attached| {
            veth.configure(&attached.addresses, attached.mtu)
                .map_err(Failure::lasting)?;
            Ok(attached)
        });
    match configured {
        Ok(attached) => Ok((veth, attached)),
        Err(failure) => {
            detach(state_dir, &veth.host_end.name)?;
            Err(failure)
        }
    }
}

/// Needs neither the namespace nor the agent, which frees the lease when it finds the link gone.
pub fn detach(state_dir: &Path, link: &str) -> Result<(), Failure> {
    Veth::remove(link).map_err(Failure::lasting)?;
    if let Ok(agent) = Connection::open(state_dir) {
        let _ = agent.ask::<()>(&Request::Release(link.to_owned()), Duration::from_secs(1));
    }
    Ok(())
}
