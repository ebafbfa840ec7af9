//! The objects that every cluster has.

use serde_json::{Value, json};

use crate::allocation::{address, usable};
use crate::kind::Kind;
use crate::registry::{Registry, Subresource};
use crate::status::StatusError;
use crate::store::Change;

const NAMESPACES: [&str; 3] = ["default", "kube-public", "kube-system"];
const NAME: &str = "kubernetes";
const KEY: &str = "default/kubernetes";

pub fn is_lost(change: &Change) -> bool {
    change.new.is_none()
        && matches!(
            (change.kind, &*change.object().key),
            (Kind::Service | Kind::Endpoints, KEY) | (Kind::ServiceCidr, NAME)
        )
}

pub fn ensure_builtin(registry: &mut Registry) -> Result<(), StatusError> {
    let settings = registry.settings;
    for name in NAMESPACES {
        if registry.store.get(Kind::Namespace, name).is_none() {
            registry.create(Kind::Namespace, json!({"metadata": {"name": name}}))?;
        }
    }
    ensure(
        registry,
        Kind::ServiceCidr,
        NAME,
        json!({"metadata": {"name": NAME}, "spec": {"cidrs": settings.service_ranges}}),
    )?;
    let metadata = json!({
        "namespace": "default",
        "name": NAME,
        "labels": {"component": "apiserver", "provider": NAME},
    });
    let (host, port) = (settings.advertised.ip(), settings.advertised.port());
    let first = settings
        .service_ranges
        .first()
        .map(|range| address(*usable(*range).start()));
    let spec =
        json!({"clusterIP": first, "ports": [{"name": "https", "port": 443, "targetPort": port}]});
    ensure(
        registry,
        Kind::Service,
        KEY,
        json!({"metadata": metadata, "spec": spec}),
    )?;
    let mut endpoints = json!({"metadata": metadata});
    // A Service cannot lead to a loopback address.
    if !host.is_loopback() {
        endpoints["subsets"] =
            json!([{"addresses": [{"ip": host}], "ports": [{"name": "https", "port": port}]}]);
    }
    ensure(registry, Kind::Endpoints, KEY, endpoints)
}

fn ensure(
    registry: &mut Registry,
    kind: Kind,
    key: &str,
    mut wanted: Value,
) -> Result<(), StatusError> {
    match registry.get(kind, key) {
        None => registry.create(kind, wanted)?,
        Some(old) => {
            wanted["metadata"] = old["metadata"].clone();
            registry.update(kind, Subresource::None, wanted, &old)?
        }
    };
    Ok(())
}
