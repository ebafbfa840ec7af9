//! Tells an object's owner that something about it was ignored.

use std::sync::atomic::{AtomicUsize, Ordering};

use marline_client::Kind;
use marline_model::net::stable_hash;
use marline_model::objects::Name;
use marline_model::text::inert;
use serde_json::json;

use crate::agent::Agent;

/// A cluster full of bad objects must not make every node flood the API.
const MAX_IN_FLIGHT: usize = 8;
static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// The object that an Event is about.
pub struct Subject<'a> {
    api_version: &'static str,
    kind: &'static str,
    name: &'a Name,
    uid: &'a str,
}

impl<'a> Subject<'a> {
    pub fn of<K: Kind>(name: &'a Name, uid: &'a str) -> Self {
        Subject {
            api_version: K::API_VERSION,
            kind: K::KIND,
            name,
            uid,
        }
    }
}

pub fn warn(agent: &Agent, subject: Subject, reason: &str, message: &str) {
    let Subject {
        api_version,
        kind,
        name,
        uid,
    } = subject;
    tracing::warn!("{kind} {name}: {}", inert(message));
    if IN_FLIGHT.load(Ordering::Relaxed) >= MAX_IN_FLIGHT {
        return;
    }
    let namespace = Some(name.namespace())
        .filter(|namespace| !namespace.is_empty())
        .unwrap_or("default");
    let now = format!("{:.0}", jiff::Timestamp::now());
    // Every node comes to the same name, so the cluster gets one Event and not one from each.
    let hash = stable_hash(&[kind, &name.to_string(), uid, message]);
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "namespace": namespace,
            "name": format!("marline.{hash:016x}"),
        },
        "involvedObject": {
            "apiVersion": api_version,
            "kind": kind,
            "namespace": name.namespace(),
            "name": name.name(),
            "uid": uid,
        },
        "type": "Warning",
        "reason": reason,
        "message": message,
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "source": {"component": "marline", "host": agent.name()},
    });
    let (client, path) = (
        agent.client.clone(),
        format!("/api/v1/namespaces/{namespace}/events"),
    );
    IN_FLIGHT.fetch_add(1, Ordering::Relaxed);
    tokio::task::spawn_local(async move {
        if let Err(error) = client
            .send(http::Method::POST, &path, "application/json", &event)
            .await
        {
            tracing::debug!("no Event was recorded: {error}");
        }
        IN_FLIGHT.fetch_sub(1, Ordering::Relaxed);
    });
}
