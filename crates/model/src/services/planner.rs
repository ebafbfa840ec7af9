//! Turns changes to objects into changes to frontends. Updates only record; `take_update` works
//! out the Services that they touched, and no others.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::dispatch::dispatches_from;
use super::endpoints::SliceCache;
use super::{Catalog, Dispatch, NodeView, Settings};
use crate::net::Frontend;
use crate::objects::{Name, Service, Slice};

#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    pub port: u16,
    pub local_endpoints: usize,
}

#[derive(Debug, Default)]
pub struct Update {
    /// Set if they have changed.
    pub settings: Option<Settings>,
    /// Each Service that has changed, with its `healthCheckNodePort` if it has one.
    pub services: Vec<(Name, Option<HealthCheck>)>,
    pub frontends: Vec<(Frontend, Option<Arc<Dispatch>>)>,
    pub conflicts: Vec<Conflict>,
}

/// Two Services claim one frontend.
#[derive(Debug, PartialEq)]
pub struct Conflict {
    pub frontend: Frontend,
    pub winner: Name,
    pub loser: Name,
}

#[derive(Default)]
pub struct Planner {
    catalog: Catalog,
    node: NodeView,
    settings: Settings,
    settings_dirty: bool,
    dirty: BTreeSet<Name>,
    /// Only for Services with several slices.
    slice_caches: HashMap<Name, SliceCache>,
    frontends_of: HashMap<Name, Box<[Frontend]>>,
    /// The winner first.
    claims: HashMap<Frontend, Vec<Arc<Dispatch>>>,
}

impl Planner {
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Every Service's claim to a frontend. The first is the one in force.
    pub fn claims(&self, frontend: &Frontend) -> &[Arc<Dispatch>] {
        self.claims.get(frontend).map_or(&[], Vec::as_slice)
    }

    /// The frontends that a Service claims, whether it has won them or not.
    pub fn frontends_of(&self, service: &Name) -> &[Frontend] {
        self.frontends_of.get(service).map_or(&[], |all| all)
    }

    pub fn configure(&mut self, settings: Settings) {
        self.settings_dirty |= self.settings != settings;
        self.settings = settings;
    }

    pub fn set_service(&mut self, name: Name, service: Option<Service>) {
        self.catalog.set_service(&name, service);
        self.dirty.insert(name);
    }

    pub fn set_slice(&mut self, name: &Name, slice: Option<Slice>) {
        self.dirty.extend(self.catalog.set_slice(name, slice));
    }

    /// A node's zone or addresses bear on every Service, and seldom change.
    pub fn set_node(&mut self, node: NodeView) {
        if self.node != node {
            self.node = node;
            self.slice_caches.clear();
            self.dirty
                .extend(self.catalog.iter().map(|(name, _)| name.clone()));
        }
    }

    fn claims_of(&mut self, name: &Name) -> Vec<(Frontend, Dispatch)> {
        let mut cache = self.slice_caches.remove(name).unwrap_or_default();
        let Some(entry) = self.catalog.get(name) else {
            return Vec::new();
        };
        let claimed = dispatches_from(&mut cache, name, entry, &self.node);
        if entry.shared_slices().len() > 1 {
            self.slice_caches.insert(name.clone(), cache);
        }
        claimed
    }

    pub fn take_update(&mut self) -> Update {
        let mut update = Update {
            settings: std::mem::take(&mut self.settings_dirty).then(|| self.settings.clone()),
            ..Update::default()
        };
        let mut winners_before = BTreeMap::new();
        for name in std::mem::take(&mut self.dirty) {
            self.renew_claims(&name, &mut winners_before);
            let health_check = self.health_check(&name);
            update.services.push((name, health_check));
        }
        for (frontend, before) in winners_before {
            self.settle_claims(frontend, before, &mut update);
        }
        update
    }

    /// Replaces a Service's claims, and notes who had each frontend that this touches.
    fn renew_claims(
        &mut self,
        name: &Name,
        winners_before: &mut BTreeMap<Frontend, Option<Arc<Dispatch>>>,
    ) {
        let claimed = self.claims_of(name);
        let frontends: Box<[_]> = claimed.iter().map(|(frontend, _)| *frontend).collect();
        let old = self.frontends_of.remove(name).unwrap_or_default();
        for frontend in old.iter().chain(&frontends) {
            // Nearly every frontend has one claim, and an empty `Vec` would make room for four.
            let claims = self.claims.entry(*frontend);
            let claims = claims.or_insert_with(|| Vec::with_capacity(1));
            let winner = winners_before.entry(*frontend);
            winner.or_insert_with(|| claims.first().cloned());
            claims.retain(|claim| claim.service != *name);
        }
        for (frontend, dispatch) in claimed {
            let claims = self.claims.entry(frontend).or_default();
            claims.push(Arc::new(dispatch));
        }
        if !frontends.is_empty() {
            self.frontends_of.insert(name.clone(), frontends);
        }
    }

    /// The earlier type of frontend wins, then the older Service.
    fn settle_claims(
        &mut self,
        frontend: Frontend,
        before: Option<Arc<Dispatch>>,
        update: &mut Update,
    ) {
        let mut claims = self.claims.remove(&frontend).unwrap_or_default();
        claims.sort_by_key(|claim| (claim.frontend_type, claim.created, claim.service.clone()));
        if claims.first() != before.as_ref() {
            update.frontends.push((frontend, claims.first().cloned()));
        }
        if let [winner, others @ ..] = &claims[..] {
            for loser in others.iter().filter(|it| it.service != winner.service) {
                update.conflicts.push(Conflict {
                    frontend,
                    winner: winner.service.clone(),
                    loser: loser.service.clone(),
                });
            }
            self.claims.insert(frontend, claims);
        }
    }

    fn health_check(&self, name: &Name) -> Option<HealthCheck> {
        let entry = self.catalog.get(name)?;
        let port = entry
            .service
            .as_ref()
            .filter(|service| !service.foreign)?
            .exposure
            .as_ref()?
            .health_check_port?;
        let local: HashSet<_> = entry
            .endpoints()
            .filter(|endpoint| endpoint.ready && endpoint.is_on(&self.node.name))
            .map(|endpoint| endpoint.address)
            .collect();
        let v4 = local.iter().filter(|address| address.is_ipv4()).count();
        Some(HealthCheck {
            port,
            local_endpoints: v4.max(local.len() - v4),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::{IpFamily, Protocol};
    use crate::objects::{Endpoint, Exposure, NamedPort, ServicePort};

    fn service(last: u8, created: i64) -> Service {
        Service {
            created,
            cluster_ips: [[10, 96, 0, last].into()].into(),
            ports: [ServicePort {
                port: 80,
                ..ServicePort::default()
            }]
            .into(),
            exposure: Some(Box::new(Exposure {
                external_ips: vec![[198, 51, 100, 1].into()],
                ..Exposure::default()
            })),
            ..Service::default()
        }
    }

    #[test]
    fn the_older_service_has_a_contested_address_until_it_goes() {
        let (old, young) = (Name::new("b", "old"), Name::new("a", "young"));
        let owner = |update: &Update| {
            update
                .frontends
                .last()
                .and_then(|(_, dispatch)| Some(dispatch.as_ref()?.service.clone()))
        };
        let mut planner = Planner::default();
        planner.set_service(young.clone(), Some(service(2, 200)));
        planner.set_service(old.clone(), Some(service(1, 100)));
        let update = planner.take_update();
        assert_eq!(
            (owner(&update), &update.conflicts[0].loser),
            (Some(old.clone()), &young)
        );
        planner.set_service(old, None);
        assert_eq!(owner(&planner.take_update()), Some(young));
    }

    #[test]
    fn what_is_remembered_of_slices_never_shows_in_the_plan() {
        let (mut random, name) = (fastrand::Rng::with_seed(5), Name::new("a", "b"));
        let (mut planner, mut planned) = (Planner::default(), BTreeMap::new());
        planner.set_service(
            name.clone(),
            Some(Service {
                external_local: true,
                ..service(1, 1)
            }),
        );
        for step in 0..2000 {
            if random.u8(0..10) == 0 {
                planner.set_node(NodeView {
                    name: random.u8(0..2).to_string(),
                    ..NodeView::default()
                });
            }
            let endpoints = (0..random.u8(0..4)).map(|_| Endpoint {
                ready: random.bool(),
                terminating: random.bool(),
                node: Some(random.u8(0..2).to_string().into()),
                ..Endpoint::ready([10, 0, 0, random.u8(0..9)].into())
            });
            let slice = Slice {
                service: name.clone(),
                family: IpFamily::V4,
                endpoints: endpoints.collect(),
                ports: [NamedPort {
                    name: "".into(),
                    protocol: Protocol::Tcp,
                    port: random.u16(1..3),
                }]
                .into(),
            };
            let slice_name = Name::new("a", &random.u8(0..4).to_string());
            planner.set_slice(&slice_name, (random.u8(0..5) > 0).then_some(slice));
            planned.extend(planner.take_update().frontends);
            let entry = planner.catalog.get(&name).unwrap();
            for (frontend, fresh) in crate::services::dispatches(&name, entry, &planner.node) {
                assert_eq!(planned[&frontend].as_deref(), Some(&fresh), "step {step}");
            }
        }
    }

    #[test]
    fn an_update_that_changes_nothing_gives_no_work() {
        let mut planner = Planner::default();
        planner.set_service(Name::new("a", "b"), Some(service(1, 1)));
        assert_eq!(planner.take_update().frontends.len(), 2);
        planner.set_service(Name::new("a", "b"), Some(service(1, 1)));
        assert_eq!(planner.take_update().frontends.len(), 0);
    }
}
