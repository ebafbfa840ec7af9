//! Follows one kind for ever: list, watch, and list again when the history is gone.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use http::Method;
use http_body_util::BodyExt;
use marline_model::net::stable_hash;
use marline_model::objects::Name;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::kinds::{Kind, Object};
use crate::{ApiError, Client, escape};

/// The API sends a bookmark every minute. A connection that is silent for longer is dead.
const SILENCE: Duration = Duration::from_secs(100);

pub enum Event<T> {
    /// With no `slim`, the object is gone or unreadable.
    Changed(Object<T>),
    /// All that exists has been sent.
    Synced,
    /// Sent when the watch fails, and with `None` when it works again.
    Trouble(Option<String>),
}

/// Pauses that double, with jitter, so that a fleet does not return all at once.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        self.0 = (self.0 + 1).min(8);
        Duration::from_millis(20 << self.0).mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub async fn pause(&mut self, error: &ApiError) {
        let asked = if let ApiError::Refused { retry_after, .. } = error {
            *retry_after
        } else {
            None
        };
        tokio::time::sleep(
            self.next_pause() + asked.unwrap_or_default().min(Duration::from_secs(60)),
        )
        .await;
    }
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

struct Watcher<'a, F> {
    client: &'a Client,
    query: &'a str,
    sink: F,
    /// A hash of each object's version, to tell after a gap what changed and what went.
    known: HashMap<Name, u64>,
    /// Where to resume; `None` calls for a list.
    version: Option<String>,
    troubled: bool,
    /// The last attempt got no answer at all.
    unopened: bool,
}

impl Client {
    pub async fn watch<K: Kind>(&self, query: &str, sink: impl FnMut(Event<K::Slim>)) {
        let mut watcher = Watcher {
            client: self,
            query,
            sink,
            known: HashMap::new(),
            version: None,
            troubled: false,
            unopened: true,
        };
        let (mut backoff, mut relisting) = (Backoff::default(), Backoff::default());
        loop {
            let started = Instant::now();
            watcher.unopened = true;
            let outcome = match watcher.version.clone() {
                None => watcher.list::<K>().await,
                Some(version) => watcher.follow::<K>(&version).await,
            };
            if started.elapsed() > Duration::from_secs(5) && !watcher.troubled {
                (backoff, relisting) = Default::default();
            }
            match outcome {
                Ok(()) => {}
                Err(error) if K::OPTIONAL && matches!(error.code(), Some(403 | 404)) => {
                    (watcher.sink)(Event::Synced);
                    tokio::time::sleep(Duration::from_secs(600)).await;
                }
                // 504 is the answer to a version from the future, as after a restore.
                Err(error) if matches!(error.code(), Some(410 | 504)) => {
                    watcher.version = None;
                    relisting.pause(&error).await;
                }
                Err(error) => {
                    (watcher.troubled, relisting) = (true, Backoff::default());
                    (watcher.sink)(Event::Trouble(Some(error.to_string())));
                    // Watches that returned seconds apart would give a picture of two moments.
                    let is_back = async {
                        match error {
                            ApiError::Unreachable { .. } if watcher.unopened => {
                                self.returned.notified().await
                            }
                            _ => std::future::pending().await,
                        }
                    };
                    tokio::select! {
                        () = backoff.pause(&error) => {}
                        () = is_back => {}
                    }
                }
            }
        }
    }
}

impl<F> Watcher<'_, F> {
    async fn list<K: Kind>(&mut self) -> Result<(), ApiError>
    where
        F: FnMut(Event<K::Slim>),
    {
        let mut unseen = self.known.clone();
        let listed = self.client.list_each::<K>(self.query, |object| {
            let version = stable_hash(&[&object.uid, &object.version]);
            if unseen.remove(&object.name) != Some(version) {
                self.known.insert(object.name.clone(), version);
                (self.sink)(Event::Changed(object));
            }
        });
        self.version = Some(listed.await?);
        for name in unseen.into_keys() {
            self.known.remove(&name);
            (self.sink)(Event::Changed(Object::gone(name)));
        }
        (self.sink)(Event::Synced);
        Ok(())
    }

    async fn follow<K: Kind>(&mut self, version: &str) -> Result<(), ApiError>
    where
        F: FnMut(Event<K::Slim>),
    {
        let seconds = fastrand::u32(1800..3600);
        let path = format!(
            "{}?watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}&{}",
            K::collection(""),
            escape(version),
            self.query
        );
        let mut body = self
            .client
            .open(Method::GET, &path, "application/json", Vec::new())
            .await?
            .into_body();
        self.unopened = false;
        if std::mem::take(&mut self.troubled) {
            self.client.returned.notify_waiters();
            (self.sink)(Event::Trouble(None));
        }
        let (mut line, started) = (Vec::new(), Instant::now());
        while let Ok(Some(frame)) = tokio::time::timeout(SILENCE, body.frame()).await {
            let data = frame
                .map_err(|error| self.client.unreachable(crate::request::root_cause(&error)))?
                .into_data()
                .unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") {
                    self.take::<K>(serde_json::from_slice(&std::mem::take(&mut line))?)?;
                }
            }
        }
        // A server that hangs up at once must not be asked again at once.
        tokio::time::sleep(Duration::from_millis(500).saturating_sub(started.elapsed())).await;
        Ok(())
    }

    fn take<K: Kind>(&mut self, line: Line) -> Result<(), ApiError>
    where
        F: FnMut(Event<K::Slim>),
    {
        if line.r#type == "ERROR" {
            return Err(ApiError::from_status(
                500,
                line.object.get().as_bytes(),
                None,
            ));
        }
        let object = Object::decode::<K>(line.object)?;
        self.version = Some(object.version.clone());
        match line.r#type {
            "BOOKMARK" => {}
            "DELETED" => {
                self.known.remove(&object.name);
                (self.sink)(Event::Changed(Object::gone(object.name)));
            }
            _ => {
                self.known.insert(
                    object.name.clone(),
                    stable_hash(&[&object.uid, &object.version]),
                );
                (self.sink)(Event::Changed(object));
            }
        }
        Ok(())
    }
}
