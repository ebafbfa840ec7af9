//! Tells an object's owner that something about it was ignored.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use marline_client::{Backoff, Client, Kind};
use marline_model::net::stable_hash;
use marline_model::objects::Name;
use marline_model::text::inert;
use serde_json::{Value, json};

use crate::agent::Agent;

/// Events go out one at a time, so that a cluster full of bad objects does not make every node
/// flood the API. This many may wait.
const MAX_WAITING: usize = 1000;
/// An object with hundreds of faults must leave room for the others.
const MAX_FOR_ONE_OBJECT: usize = 10;
/// Within this time a warning is not repeated. The API keeps an Event for an hour by default.
const QUIET_TIME: Duration = Duration::from_secs(600);
/// With the pauses between them, these tries outlast a restart of the API.
const TRIES: usize = 16;

/// The Events that wait to be sent, and what has been said lately.
#[derive(Default)]
pub struct Outbox {
    /// The first is being sent.
    waiting: VecDeque<Value>,
    /// The hashes of the messages about each object, by the hash of that object.
    said: HashMap<u64, Vec<u64>>,
    said_since: Option<Instant>,
}

impl Outbox {
    /// Notes a warning, and returns whether it is to be passed on.
    fn admits(&mut self, object: u64, message: u64, now: Instant) -> bool {
        if self.said_since.is_none_or(|it| now - it > QUIET_TIME) {
            (self.said, self.said_since) = (HashMap::new(), Some(now));
        }
        let said = self.said.entry(object).or_default();
        let is_news = said.len() < MAX_FOR_ONE_OBJECT && !said.contains(&message);
        if is_news {
            said.push(message);
        }
        is_news
    }
}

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
    let object = stable_hash(&[kind, &name.to_string(), uid]);
    // Every node comes to the same name, so the cluster gets one Event and not one from each.
    let hash = stable_hash(&[kind, &name.to_string(), uid, message]);
    let mut outbox = agent.events.borrow_mut();
    if !outbox.admits(object, hash, Instant::now()) {
        return;
    }
    tracing::warn!("{kind} {name}: {}", inert(message));
    if outbox.waiting.len() >= MAX_WAITING {
        return;
    }
    let namespace = Some(name.namespace())
        .filter(|namespace| !namespace.is_empty())
        .unwrap_or("default");
    let now = format!("{:.0}", jiff::Timestamp::now());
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
    outbox.waiting.push_back(event);
    if outbox.waiting.len() == 1 {
        tokio::task::spawn_local(send_all(agent.client.clone(), agent.events.clone()));
    }
}

async fn send_all(client: Client, outbox: Rc<RefCell<Outbox>>) {
    let next = || outbox.borrow().waiting.front().cloned();
    while let Some(event) = next() {
        send(&client, &event).await;
        outbox.borrow_mut().waiting.pop_front();
    }
}

async fn send(client: &Client, event: &Value) {
    let namespace = event["metadata"]["namespace"].as_str().unwrap_or_default();
    let path = format!("/api/v1/namespaces/{namespace}/events");
    let mut backoff = Backoff::default();
    for _ in 0..TRIES {
        let sent = client.send(http::Method::POST, &path, "application/json", event);
        let Err(error) = sent.await else { return };
        tracing::debug!("no Event was recorded: {error}");
        // A refusal is final. Mostly it says that another node was first.
        if !matches!(error.code(), None | Some(429 | 500..)) {
            return;
        }
        backoff.pause(&error).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_has_its_share_of_warnings_and_none_is_repeated_soon() {
        let (mut outbox, start) = (Outbox::default(), Instant::now());
        let admitted = (0..500).filter(|message| outbox.admits(1, *message, start));
        assert_eq!(admitted.count(), MAX_FOR_ONE_OBJECT);
        assert!(outbox.admits(2, 0, start));
        assert!(!outbox.admits(2, 0, start + QUIET_TIME / 2));
        assert!(outbox.admits(2, 0, start + QUIET_TIME * 2));
    }
}
