//! The name of an object.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// `namespace/name`, or the name alone for an object that has no namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Name(if namespace.is_empty() {
            name.into()
        } else {
            [namespace, "/", name].concat().into()
        })
    }

    pub fn global(name: &str) -> Self {
        Name(name.into())
    }

    pub fn namespace(&self) -> &str {
        self.0
            .split_once('/')
            .map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The entries of one namespace, found without a walk through the others.
pub fn in_namespace<'a, T>(
    map: &'a BTreeMap<Name, T>,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a Name, &'a T)> + Clone {
    map.range(Name::new(namespace, "")..)
        .take_while(move |(name, _)| name.namespace() == namespace)
}
