//! Create, update and delete: what is common to all kinds, and the order in which it happens.

mod endpoints;
mod metadata;
mod network_policy;
mod ranges;
mod service;
pub mod syntax;
mod workloads;

use std::net::SocketAddr;

use ipnet::IpNet;
use marline_model::objects::well_known::SANDBOX_ANNOTATION;
pub use metadata::generate_name;
use serde_json::{Value, json};

use crate::format::Extent;
use crate::kind::Kind;
use crate::schema::Zeroed;
use crate::status::{Faults, Refusal};
use crate::store::{Transaction, key};

const PERMANENT_NAMESPACES: [&str; 3] = ["default", "kube-public", "kube-system"];
const DEFAULT_GRACE_SECONDS: i64 = 30;

/// How this server was started.
#[derive(Clone, Debug)]
pub struct Settings {
    /// One range for each family; the first is the default.
    pub service_ranges: Vec<IpNet>,
    /// Services wait for someone else to give them addresses and node ports.
    pub external_assignment: bool,
    /// Where the `kubernetes` Service leads.
    pub advertised: SocketAddr,
}

/// One request's access to the store.
pub struct Registry<'a, 'b> {
    pub store: &'a mut Transaction<'b>,
    pub settings: &'a Settings,
    pub dry_run: bool,
    pub warnings: Vec<String>,
    /// How many of the transaction's changes the controllers have answered.
    pub settled: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Main,
    Status,
}

#[derive(Clone, Default)]
pub struct Deletion {
    /// What the object owns is to stay.
    pub orphans: bool,
    pub grace_seconds: Option<i64>,
    pub uid: Option<String>,
    pub resource_version: Option<String>,
}

pub fn timestamp(seconds_from_now: i64) -> Value {
    let second = jiff::Timestamp::now()
        .as_second()
        .saturating_add(seconds_from_now);
    jiff::Timestamp::from_second(second)
        .unwrap_or(jiff::Timestamp::MAX)
        .to_string()
        .into()
}

fn key_of(object: &Value) -> String {
    key(
        object["metadata"]["namespace"].text(),
        object["metadata"]["name"].text(),
    )
}

/// Gives a new object the fields that only the server sets.
pub fn christen(kind: Kind, object: &mut Value) {
    object["apiVersion"] = kind.resource().api_version.into();
    object["kind"] = kind.resource().kind.into();
    let metadata = &mut object["metadata"];
    for field in [
        "deletionTimestamp",
        "deletionGracePeriodSeconds",
        "selfLink",
    ] {
        metadata.unset(field);
    }
    metadata["uid"] = metadata::new_uid().into();
    metadata["creationTimestamp"] = timestamp(0);
    if counts_generations(kind) {
        metadata["generation"] = 1.into();
    }
}

pub fn is_permanent(kind: Kind, name: &str) -> bool {
    kind == Kind::Namespace && PERMANENT_NAMESPACES.contains(&name)
}

fn counts_generations(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::EndpointSlice | Kind::NetworkPolicy | Kind::AddressPool | Kind::AddressBlock
    )
}

impl<'a, 'b> Registry<'a, 'b> {
    pub fn new(store: &'a mut Transaction<'b>, settings: &'a Settings) -> Self {
        Registry {
            store,
            settings,
            dry_run: false,
            warnings: Vec::new(),
            settled: 0,
        }
    }

    pub fn get(&self, kind: Kind, key: &str) -> Option<Value> {
        Some(self.store.get(kind, key)?.value())
    }

    pub fn create(&mut self, kind: Kind, mut object: Value) -> Result<Value, Refusal> {
        self.admit_to_namespace(kind, &object)?;
        christen(kind, &mut object);
        generate_name(&mut object, |object| {
            self.store.get(kind, &key_of(object)).is_none()
        });
        // A Node or a Pod is a record of something that runs elsewhere, so it comes with its
        // status.
        if kind.has_status() && !matches!(kind, Kind::Node | Kind::Pod) {
            object["status"] = json!({});
        }
        let name = object["metadata"]["name"].text().to_owned();
        self.prepare(kind, &mut object, None)?;
        if !object["metadata"]["resourceVersion"].is_null() && !self.dry_run {
            let message = "resourceVersion should not be set on objects to be created";
            return Err(Refusal::new(
                http::StatusCode::INTERNAL_SERVER_ERROR,
                "",
                message,
            ));
        }
        if self.store.get(kind, &key_of(&object)).is_some() {
            return Err(Refusal::already_exists(kind, &name));
        }
        self.put(kind, object)
    }

    pub fn update(
        &mut self,
        kind: Kind,
        part: Part,
        mut object: Value,
        old: &Value,
    ) -> Result<Value, Refusal> {
        let name = old["metadata"]["name"].text();
        let stated = |field: &str| object["metadata"][field].as_str().map(str::to_owned);
        if let Some(uid) = stated("uid") {
            require_same(kind, old, "UID", "uid", &uid)?;
        }
        if stated("resourceVersion")
            .is_some_and(|version| old["metadata"]["resourceVersion"] != version)
        {
            let why = "the object has been modified; please apply your changes to the latest \
                       version and try again";
            return Err(Refusal::conflict(kind, name, why));
        }
        metadata::carry_over(&mut object, old);
        match part {
            Part::Main if kind.has_status() => object["status"] = old["status"].clone(),
            Part::Main => {}
            Part::Status => object["spec"] = old["spec"].clone(),
        }
        self.prepare(kind, &mut object, Some(old))?;
        if object == *old {
            return Ok(object);
        }
        if counts_generations(kind) && differs_beyond_metadata(&object, old) {
            object["metadata"]["generation"] = (old["metadata"]["generation"].int() + 1).into();
        }
        if is_finalized(kind, &object) {
            self.remove(kind, old);
            return Ok(object);
        }
        self.put(kind, object)
    }

    /// Returns the object as it was last, and whether it is gone.
    pub fn delete(
        &mut self,
        kind: Kind,
        key: &str,
        deletion: &Deletion,
    ) -> Result<(Value, bool), Refusal> {
        let name = crate::store::split_key(key).1;
        if is_permanent(kind, name) {
            return Err(Refusal::forbidden(
                kind,
                name,
                "this namespace may not be deleted",
            ));
        }
        let old = self
            .get(kind, key)
            .ok_or_else(|| Refusal::not_found(kind, name))?;
        if let Some(uid) = &deletion.uid {
            require_same(kind, &old, "UID", "uid", uid)?;
        }
        if let Some(version) = &deletion.resource_version {
            require_same(kind, &old, "ResourceVersion", "resourceVersion", version)?;
        }
        if deletion.orphans && !self.dry_run {
            self.disown(old["metadata"]["uid"].text());
        }
        let mut object = old.clone();
        if counts_generations(kind) && old["metadata"]["deletionTimestamp"].is_null() {
            object["metadata"]["generation"] = (old["metadata"]["generation"].int() + 1).into();
        }
        let grace = grace_seconds(kind, &old, deletion);
        if old["metadata"]["deletionGracePeriodSeconds"]
            .as_i64()
            .is_none_or(|earlier| grace < earlier)
        {
            object["metadata"]["deletionTimestamp"] = timestamp(grace);
            object["metadata"]["deletionGracePeriodSeconds"] = grace.into();
        }
        if is_finalized(kind, &object) {
            self.remove(kind, &old);
            return Ok((old, true));
        }
        if kind == Kind::Namespace {
            object["status"]["phase"] = "Terminating".into();
        }
        if object != old {
            object = self.put(kind, object)?;
        }
        Ok((object, false))
    }

    /// Removes every reference to the owner that has this UID.
    pub fn disown(&mut self, owner: &str) {
        for (kind, dependent) in self.store.dependents_of(owner) {
            let mut object = dependent.value();
            let mut others = object["metadata"]["ownerReferences"].items().to_vec();
            others.retain(|reference| reference["uid"] != owner);
            let others = Some(others).filter(|others| !others.is_empty());
            object["metadata"].set("ownerReferences", others.into());
            self.store.put(kind, object);
        }
    }

    fn admit_to_namespace(&self, kind: Kind, object: &Value) -> Result<(), Refusal> {
        if !kind.resource().namespaced {
            return Ok(());
        }
        let namespace = object["metadata"]["namespace"].text();
        match self.store.get(Kind::Namespace, namespace) {
            None => Err(Refusal::not_found(Kind::Namespace, namespace)),
            Some(found) if found.terminating => {
                let why = format!(
                    "unable to create new content in namespace {namespace} because it is being \
                     terminated"
                );
                let cause = crate::status::Cause {
                    reason: "NamespaceTerminating",
                    message: format!("namespace {namespace} is being terminated"),
                    field: "metadata.namespace".to_owned(),
                };
                Err(
                    Refusal::forbidden(kind, object["metadata"]["name"].text(), why)
                        .because(vec![cause]),
                )
            }
            Some(_) => Ok(()),
        }
    }

    /// Fills in defaults, assigns what is to be assigned, and validates.
    fn prepare(
        &mut self,
        kind: Kind,
        object: &mut Value,
        old: Option<&Value>,
    ) -> Result<(), Refusal> {
        if kind == Kind::Service {
            service::prepare(self, object, old)?;
        }
        let mut faults = Faults::default();
        metadata::validate(kind, object, old, &mut faults);
        match kind {
            Kind::Service => service::validate(self.settings, object, old, &mut faults),
            Kind::Endpoints => endpoints::prepare_endpoints(object, &mut faults),
            Kind::EndpointSlice => endpoints::prepare_slice(object, old, &mut faults),
            Kind::NetworkPolicy => network_policy::prepare(object, &mut faults),
            Kind::ServiceCidr => ranges::prepare_service_cidr(object, old, &mut faults),
            Kind::IpAddress => ranges::validate_ip_address(object, old, &mut faults),
            Kind::AddressPool => ranges::prepare_pool(object, old, &mut faults),
            Kind::AddressBlock => ranges::validate_block(object, old, &mut faults),
            Kind::Namespace => workloads::prepare_namespace(object, old),
            Kind::Node => workloads::prepare_node(object, old, &mut faults),
            Kind::Pod => workloads::prepare_pod(object, old, &mut faults),
            Kind::Event => {}
        }
        faults.into_result(kind, object["metadata"]["name"].text())
    }

    fn put(&mut self, kind: Kind, mut object: Value) -> Result<Value, Refusal> {
        Extent::of(&object).check().map_err(Refusal::too_large)?;
        if self.dry_run {
            return Ok(object);
        }
        if kind == Kind::Service {
            let old = self.get(kind, &key_of(&object));
            service::record_addresses(self.store, old.as_ref(), Some(&object));
        }
        let revision = self.store.put(kind, object.clone()).revision;
        object["metadata"]["resourceVersion"] = revision.to_string().into();
        Ok(object)
    }

    fn remove(&mut self, kind: Kind, old: &Value) {
        if self.dry_run {
            return;
        }
        if kind == Kind::Service {
            service::record_addresses(self.store, Some(old), None);
        }
        self.store.remove(kind, &key_of(old));
    }
}

fn require_same(
    kind: Kind,
    old: &Value,
    label: &str,
    field: &str,
    wanted: &str,
) -> Result<(), Refusal> {
    let found = old["metadata"][field].text();
    if found == wanted {
        return Ok(());
    }
    let why = format!(
        "Precondition failed: {label} in precondition: {wanted}, {label} in object meta: {found}"
    );
    Err(Refusal::conflict(kind, old["metadata"]["name"].text(), why))
}

fn differs_beyond_metadata(new: &Value, old: &Value) -> bool {
    let mut fields = new.as_object().into_iter().flatten();
    fields.any(|(name, value)| name != "metadata" && old[name] != *value)
}

/// Only a Pod that `marline run` stands behind has someone to end it gracefully.
fn grace_seconds(kind: Kind, object: &Value, deletion: &Deletion) -> i64 {
    if kind != Kind::Pod || object["metadata"]["annotations"][SANDBOX_ANNOTATION].is_null() {
        return 0;
    }
    let own = object["spec"]["terminationGracePeriodSeconds"].as_i64();
    deletion
        .grace_seconds
        .or(own)
        .unwrap_or(DEFAULT_GRACE_SECONDS)
        .max(0)
}

/// Whether the object was deleted and nothing holds it back any longer.
fn is_finalized(kind: Kind, object: &Value) -> bool {
    let metadata = &object["metadata"];
    metadata["deletionGracePeriodSeconds"] == 0
        && metadata["finalizers"].items().is_empty()
        && (kind != Kind::Namespace || object["spec"]["finalizers"].items().is_empty())
}
