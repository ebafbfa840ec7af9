//! Tells the DNS server what to answer from, and where to listen.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::objects::Name;
use crate::services::{Catalog, Entry};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServerSettings {
    /// `None` while the Service range is unknown.
    pub address: Option<IpAddr>,
    /// The pod and Service ranges, whose reverse names no upstream knows.
    pub ranges: Vec<IpNet>,
}

#[derive(Debug, Default)]
pub struct Update {
    pub services: Vec<(Name, Option<Arc<Entry>>)>,
    /// Set if they have changed.
    pub settings: Option<ServerSettings>,
}

#[derive(Default)]
pub struct Planner {
    settings: ServerSettings,
    dirty: bool,
}

impl Planner {
    pub fn configure(&mut self, settings: ServerSettings) {
        self.dirty |= self.settings != settings;
        self.settings = settings;
    }

    pub fn take_update<'a>(
        &mut self,
        catalog: &Catalog,
        changed: impl Iterator<Item = &'a Name>,
    ) -> Update {
        let with_entry = |name: &Name| (name.clone(), catalog.get(name).cloned());
        Update {
            services: changed.map(with_entry).collect(),
            settings: std::mem::take(&mut self.dirty).then(|| self.settings.clone()),
        }
    }
}
