//! The `CNI_*` variables that a runtime sets.

use marline_model::objects::Name;
use marline_model::pods::leases::Attachment;
use marline_netlink::namespace::NetNamespace;

use super::error::{CniError, ErrorCode};

/// The kernel's `IFNAMSIZ`, which counts the final NUL.
const IFNAMSIZ: usize = 16;

pub fn variable(name: &str) -> Result<String, CniError> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.is_empty())
        .ok_or_else(|| CniError::new(ErrorCode::InvalidEnvironment, format!("{name} is not set")))
}

pub fn attachment() -> Result<Attachment, CniError> {
    let (container, interface) = (variable("CNI_CONTAINERID")?, variable("CNI_IFNAME")?);
    if !container.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !container
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    {
        return Err(CniError::new(
            ErrorCode::InvalidEnvironment,
            format!("CNI_CONTAINERID {container:?} may hold letters, digits, '_', '.' and '-'"),
        ));
    }
    if interface.len() >= IFNAMSIZ
        || matches!(interface.as_str(), "." | "..")
        || interface.contains(|c: char| c.is_whitespace() || "/:%".contains(c))
    {
        return Err(CniError::new(
            ErrorCode::InvalidEnvironment,
            format!("CNI_IFNAME {interface:?} cannot name an interface"),
        ));
    }
    Ok(Attachment {
        container,
        interface,
    })
}

pub fn namespace() -> Result<NetNamespace, CniError> {
    let path = variable("CNI_NETNS")?;
    NetNamespace::open(&path).map_err(|error| {
        CniError::new(
            ErrorCode::InvalidEnvironment,
            format!("cannot open CNI_NETNS {path}: {error}"),
        )
    })
}

/// A value in `CNI_ARGS`, which has the form `KEY=VALUE;KEY=VALUE`.
fn argument(wanted: &str) -> Option<String> {
    variable("CNI_ARGS")
        .ok()?
        .split(';')
        .filter_map(|pair| pair.split_once('='))
        .find(|(key, value)| *key == wanted && !value.is_empty())
        .map(|(_, value)| value.to_owned())
}

/// Only Kubernetes' runtimes pass this, and the UID.
pub fn pod_name() -> Option<Name> {
    Some(Name::new(
        &argument("K8S_POD_NAMESPACE")?,
        &argument("K8S_POD_NAME")?,
    ))
}

pub fn pod_uid() -> Option<String> {
    argument("K8S_POD_UID")
}
