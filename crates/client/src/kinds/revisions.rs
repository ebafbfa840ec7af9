//! The earlier templates of a DaemonSet.

use serde::Deserialize;
use serde_json::Value;

use super::kind::named;
use super::{Kind, Metadata};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ControllerRevision {
    metadata: Metadata,
    revision: i64,
    data: Value,
}

/// How the first container of a revision is started.
pub struct Revision {
    pub number: i64,
    pub container: Container,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Container {
    pub args: Vec<String>,
    pub env: Vec<Variable>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
}

impl Kind for ControllerRevision {
    named!("apps/v1", "ControllerRevision", "controllerrevisions");
    type Slim = Revision;

    fn slim(self, _: &mut Vec<String>) -> Option<Revision> {
        let container = &self.data["spec"]["template"]["spec"]["containers"][0];
        Some(Revision {
            number: self.revision,
            container: Container::deserialize(container).ok()?,
        })
    }
}
