//! Makes sure that one process alone is in charge of the node's tables.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use marline_dataplane::requirements;
use marline_netlink::Errno;

use crate::error::Error;

/// Netfilter says EINVAL when it lacks a whole subsystem.
fn missing_feature(error: marline_netlink::Error) -> Error {
    match error.errno {
        Errno::INVAL => Error::Unsupported(error),
        _ => error.into(),
    }
}

fn lock(part: &'static str) -> Result<UnixDatagram, Error> {
    let bound = SocketAddr::from_abstract_name(format!("marline/{part}"))
        .and_then(|name| UnixDatagram::bind_addr(&name));
    bound.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Error::Running(part),
        _ => Error::Setup(error),
    })
}

/// Two processes in charge of one table would undo each other's work for ever. The locks are
/// abstract sockets, which belong to the network namespace as the tables do.
pub fn take_charge(services: bool, pods: bool) -> Result<Vec<UnixDatagram>, Error> {
    requirements::check_netfilter().map_err(missing_feature)?;
    let mut locks = Vec::new();
    if services {
        locks.push(lock("Services")?);
    }
    if pods {
        locks.push(lock("pods")?);
    }
    Ok(locks)
}
