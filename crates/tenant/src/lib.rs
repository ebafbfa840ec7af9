//! Gives a tenant's Services their addresses from a super cluster, here called the host.
//!
//! Each Service with an address has a counterpart in the host, which the host's API server assigns
//! to. A webhook makes the counterpart before the tenant stores the Service. A loop then keeps the
//! counterpart like the stored Service, or removes it. Both clusters together are the only state.

mod counterpart;
mod ranges;
mod reconcile;
mod registration;
mod slices;
mod webhook;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use marline_client::kinds::{Namespace, Whole};
use marline_client::{ApiError, Client, Kind};
use marline_model::net::stable_hash;
use marline_model::objects::Name;
use marline_model::objects::well_known::{TENANT_CLUSTER_ANNOTATION, TENANT_LABEL};
use serde_json::{Value, json};
use tokio::sync::Notify;

pub struct Config {
    pub name: String,
    pub tenant: Client,
    pub host: Client,
    pub listen: Option<SocketAddr>,
    pub webhook_url: Option<String>,
    /// Empty for anywhere.
    pub endpoint_ranges: Vec<IpNet>,
    pub orphan_grace: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Tls(#[from] marline_apiserver::tls::TlsError),
    #[error("{0}")]
    Other(String),
}

struct Delegate {
    config: Config,
    /// In the host.
    namespace: String,
    started: Instant,
    /// When the webhook last wrote to the host for a Service, until the tenant has stored that.
    admitted: Mutex<HashMap<Name, Instant>>,
    /// The node ports of the tenant's Services from before the delegation.
    older_ports: Mutex<HashMap<Name, Vec<Value>>>,
    /// The Services to look at, each not before its time.
    due: Mutex<BTreeMap<Name, Instant>>,
    wake: Notify,
    /// The webhook and the loop never work on one Service at once.
    locks: [tokio::sync::Mutex<()>; 32],
    webhook_called: AtomicBool,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

async fn get<K: Kind>(client: &Client, name: &Name) -> Result<Option<Value>, ApiError> {
    Ok(client
        .get::<Whole<K>>(name)
        .await?
        .and_then(|object| object.slim))
}

/// Deletes the very object that was read.
async fn delete<K: Kind>(client: &Client, object: &Value) -> Result<(), ApiError> {
    let metadata = &object["metadata"];
    client
        .delete::<K>(
            &Name::new(text(&metadata["namespace"]), text(&metadata["name"])),
            text(&metadata["uid"]),
            None,
            0,
        )
        .await
}

impl Delegate {
    async fn lock(&self, service: &Name) -> tokio::sync::MutexGuard<'_, ()> {
        self.locks[stable_hash(&[&service.to_string()]) as usize % self.locks.len()]
            .lock()
            .await
    }

    fn look_at(&self, service: Name, when: Instant) {
        locked(&self.due)
            .entry(service)
            .and_modify(|due| *due = when.min(*due))
            .or_insert(when);
        self.wake.notify_one();
    }

    async fn claim_namespace(&self) -> Result<(), Error> {
        let (host, name) = (&self.config.host, &self.config.name);
        let namespace = match get::<Namespace>(host, &Name::global(&self.namespace)).await? {
            Some(namespace) => namespace,
            None => {
                host.create::<Namespace>(
                    json!({"metadata": {"name": self.namespace, "labels": {TENANT_LABEL: name}}}),
                )
                .await?
            }
        };
        if namespace["metadata"]["labels"][TENANT_LABEL] != *name {
            return Err(Error::Other(format!(
                "the super cluster's namespace {} is not this tenant's: it lacks the label \
                 {TENANT_LABEL}={name}",
                self.namespace
            )));
        }
        self.claim_for_this_cluster(&namespace).await
    }

    /// Two clusters under one name would each remove the other's counterparts.
    async fn claim_for_this_cluster(&self, namespace: &Value) -> Result<(), Error> {
        let system = get::<Namespace>(&self.config.tenant, &Name::global("kube-system")).await?;
        let own = system.unwrap_or_default()["metadata"]["uid"].take();
        match &namespace["metadata"]["annotations"][TENANT_CLUSTER_ANNOTATION] {
            known if *known == own => Ok(()),
            Value::Null => {
                let metadata = json!({
                    "resourceVersion": namespace["metadata"]["resourceVersion"],
                    "annotations": {TENANT_CLUSTER_ANNOTATION: own},
                });
                let path = Namespace::path(&Name::global(&self.namespace));
                self.config
                    .host
                    .merge(&path, &json!({"metadata": metadata}))
                    .await?;
                Ok(())
            }
            _ => Err(Error::Other(format!(
                "the super cluster's namespace {} belongs to another cluster; choose another \
                 --name, or if this one replaces it, remove the namespace's annotation \
                 {TENANT_CLUSTER_ANNOTATION}",
                self.namespace
            ))),
        }
    }
}

/// Runs until it fails to start or is dropped. The webhook stays registered, so that the tenant
/// refuses new Services meanwhile instead of assigning the host's addresses itself.
pub async fn run(config: Config) -> Result<(), Error> {
    let namespace = format!("tenant-{}", config.name);
    let delegate = Arc::new(Delegate {
        config,
        namespace,
        started: Instant::now(),
        admitted: Mutex::default(),
        older_ports: Mutex::default(),
        due: Mutex::default(),
        wake: Notify::new(),
        locks: Default::default(),
        webhook_called: AtomicBool::new(false),
    });
    delegate.claim_namespace().await?;
    if delegate.config.endpoint_ranges.is_empty() {
        tracing::warn!(
            "the tenant's endpoints may point anywhere in the super cluster; limit them with \
             --endpoint-cidr"
        );
    }
    let registration = registration::start(&delegate).await?;
    ranges::mirror(&delegate).await?;
    tracing::info!(
        "tenant {} gets its Service addresses from {}",
        delegate.config.name,
        delegate.config.host.server()
    );
    tokio::join!(
        reconcile::run(&delegate),
        ranges::follow(&delegate),
        registration::keep(&delegate, registration)
    );
    Ok(())
}
