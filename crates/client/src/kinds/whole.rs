//! Objects with all of their fields.

use serde::Deserialize;
use serde_json::Value;

use super::{Kind, Metadata};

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
