//! Each kind as it is on the wire, and its way into the model's types.

mod addressing;
mod policy;
mod services;
mod shared;
mod workloads;

use std::collections::BTreeMap;

pub use addressing::{AddressBlock, AddressPool, ServiceCidr};
use marline_model::objects::Name;
use marline_model::objects::labels::Labels;
pub use policy::NetworkPolicy;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
pub use services::{EndpointSlice, Service};
pub use workloads::{Namespace, Node, Pod};

use crate::escape;

pub trait Kind: DeserializeOwned {
    const API_VERSION: &'static str;
    const KIND: &'static str;
    const PLURAL: &'static str;
    /// A cluster may lack it, or keep it from us, and then counts as having none.
    const OPTIONAL: bool = false;
    type Slim;

    fn metadata(&self) -> &Metadata;

    /// A field that cannot be used is left out and named in `faults`.
    fn slim(self, faults: &mut Vec<String>) -> Option<Self::Slim>;

    fn collection(namespace: &str) -> String {
        let root = if Self::API_VERSION.contains('/') {
            "apis"
        } else {
            "api"
        };
        let scope = if namespace.is_empty() {
            String::new()
        } else {
            format!("namespaces/{}/", escape(namespace))
        };
        format!("/{root}/{}/{scope}{}", Self::API_VERSION, Self::PLURAL)
    }

    fn path(name: &Name) -> String {
        format!(
            "{}/{}",
            Self::collection(name.namespace()),
            escape(name.name())
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: Option<Labels>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Metadata {
    fn label(&self, key: &str) -> Option<&str> {
        Some(self.labels.as_ref()?.get(key)?)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }
}

#[derive(Debug)]
pub struct Object<T> {
    pub name: Name,
    pub uid: String,
    pub version: String,
    /// When the change behind this version happened, if a controller noted it.
    pub triggered: Option<jiff::Timestamp>,
    pub slim: Option<T>,
    pub faults: Vec<String>,
}

impl<T> Object<T> {
    pub(crate) fn gone(name: Name) -> Self {
        Object {
            name,
            uid: String::new(),
            version: String::new(),
            triggered: None,
            slim: None,
            faults: Vec::new(),
        }
    }

    /// An object that does not fit its kind harms only itself.
    pub(crate) fn decode<K: Kind<Slim = T>>(json: &RawValue) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct Bare {
            metadata: Metadata,
        }
        let named = |metadata: &Metadata| Object {
            uid: metadata.uid.clone(),
            version: metadata.resource_version.clone(),
            triggered: metadata
                .annotation("endpoints.kubernetes.io/last-change-trigger-time")
                .and_then(|time| time.parse().ok()),
            ..Object::gone(Name::new(&metadata.namespace, &metadata.name))
        };
        Ok(match serde_json::from_str::<K>(json.get()) {
            Ok(wire) => {
                let mut object = named(wire.metadata());
                object.slim = wire.slim(&mut object.faults);
                object
            }
            Err(error) => Object {
                faults: vec![format!("it cannot be read: {error}")],
                ..named(&serde_json::from_str::<Bare>(json.get())?.metadata)
            },
        })
    }
}

/// Kind `K` as whole JSON, for code that must keep what it does not understand.
pub struct Whole<K> {
    metadata: Metadata,
    value: Value,
    kind: std::marker::PhantomData<K>,
}

impl<'de, K> Deserialize<'de> for Whole<K> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let metadata =
            Metadata::deserialize(&value["metadata"]).map_err(serde::de::Error::custom)?;
        Ok(Whole {
            metadata,
            value,
            kind: std::marker::PhantomData,
        })
    }
}

impl<K: Kind> Kind for Whole<K> {
    const API_VERSION: &'static str = K::API_VERSION;
    const KIND: &'static str = K::KIND;
    const PLURAL: &'static str = K::PLURAL;
    type Slim = Value;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn slim(self, _: &mut Vec<String>) -> Option<Value> {
        Some(self.value)
    }
}

/// The part of a `Kind` implementation that only names the kind.
macro_rules! named {
    ($api_version:literal, $kind:literal, $plural:literal) => {
        const API_VERSION: &'static str = $api_version;
        const KIND: &'static str = $kind;
        const PLURAL: &'static str = $plural;

        fn metadata(&self) -> &super::Metadata {
            &self.metadata
        }
    };
}
use named;

/// Kubernetes' older fields allow leading zeros, which are decimal.
fn without_leading_zeros(text: &str) -> String {
    let parts = text.split_inclusive(['.', '/']).map(|part| {
        let digits = part.trim_end_matches(['.', '/']).len();
        &part[part
            .bytes()
            .take(digits.saturating_sub(1))
            .take_while(|byte| *byte == b'0')
            .count()..]
    });
    parts.collect()
}

pub fn parse_address(text: &str) -> Option<std::net::IpAddr> {
    parse_all("", [text], &mut Vec::new()).pop()
}

fn parse_all<T: std::str::FromStr>(
    field: &str,
    texts: impl IntoIterator<Item = impl AsRef<str>>,
    faults: &mut Vec<String>,
) -> Vec<T> {
    let parse = |text: &str| {
        let parsed = text
            .parse()
            .or_else(|_| without_leading_zeros(text.trim()).parse())
            .ok();
        faults.extend(
            parsed
                .is_none()
                .then(|| format!("{field}: {text:?} is malformed and is left out")),
        );
        parsed
    };
    let texts: Vec<_> = texts.into_iter().collect();
    texts.iter().map(AsRef::as_ref).filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decode<K: Kind>(mut object: Value) -> Object<K::Slim> {
        object["metadata"] = json!({"namespace": "a", "name": "b"});
        Object::decode::<K>(&serde_json::value::to_raw_value(&object).unwrap()).unwrap()
    }

    #[test]
    fn leading_zeros_are_decimal() {
        let service = decode::<Service>(json!({"spec": {"clusterIPs": ["10.096.0.051"]}}));
        assert_eq!(
            service.slim.unwrap().cluster_ips[0].to_string(),
            "10.96.0.51"
        );
    }

    #[test]
    fn an_unreadable_object_keeps_its_name() {
        let service = decode::<Service>(json!({"spec": {"ports": 7}}));
        assert_eq!(
            (service.name.to_string(), service.slim, service.faults.len()),
            ("a/b".to_owned(), None, 1)
        );
    }

    #[test]
    fn a_source_range_that_is_skipped_opens_nothing() {
        let spec = json!({
            "type": "LoadBalancer",
            "clusterIPs": ["10.96.0.2"],
            "loadBalancerSourceRanges": ["nonsense", "fd00::/8"],
        });
        let service = decode::<Service>(json!({"spec": spec}));
        assert_eq!(
            service.slim.unwrap().exposure.unwrap().source_ranges,
            Some(Vec::new())
        );
        assert_eq!(service.faults.len(), 2);
    }
}
