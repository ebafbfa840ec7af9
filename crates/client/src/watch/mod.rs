//! Follows one kind for ever: list, watch, and list again when the history is gone.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::pin::Pin;
use std::time::Duration;

use http_body_util::BodyExt;
use marline_model::net::stable_hash;
use marline_model::objects::Name;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use crate::backoff::Backoff;
use crate::error::{ApiError, root_cause};
use crate::escape::escape;
use crate::kinds::{Kind, Object};
use crate::list::Pager;
use crate::request::Client;
use crate::sink::{Event, Report, Revision, Sink, TypedSink};

/// The API sends a bookmark every minute. A connection that is silent for longer is dead.
const MAX_SILENCE: Duration = Duration::from_secs(100);
/// An attempt that lasted this long has worked, so the pauses start small again.
const STABLE_AFTER: Duration = Duration::from_secs(5);
/// A server that hangs up at once must not be asked again at once.
const MIN_WATCH_TIME: Duration = Duration::from_millis(500);
/// How often to look whether a missing or forbidden optional kind has become available.
const OPTIONAL_RETRY: Duration = Duration::from_secs(600);

impl Client {
    /// Never returns. `sink` is called as each event is read, with no queue between.
    pub async fn watch<K: Kind>(&self, query: &str, mut sink: impl FnMut(Event<K::Slim>)) {
        let mut sink = TypedSink {
            decode: Object::decode::<K>,
            send: &mut sink,
        };
        start(self, K::collection(""), K::OPTIONAL, query, &mut sink).await;
    }
}

fn start<'a>(
    client: &'a Client,
    collection: String,
    optional: bool,
    query: &'a str,
    sink: &'a mut dyn Sink,
) -> Pin<Box<dyn Future<Output = ()> + 'a>> {
    let watcher = Watcher {
        client,
        collection,
        optional,
        query,
        sink,
        known: HashMap::new(),
        resume_from: None,
        in_trouble: false,
        was_opened: false,
    };
    Box::pin(watcher.run())
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: EventType,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
enum EventType {
    Deleted,
    Bookmark,
    Error,
    #[serde(other)]
    AddedOrModified,
}

struct Watcher<'a> {
    client: &'a Client,
    collection: String,
    optional: bool,
    query: &'a str,
    sink: &'a mut dyn Sink,
    /// Each object's fingerprint, to tell after a gap what changed and what went.
    known: HashMap<Name, u64>,
    /// A resource version. `None` calls for a list.
    resume_from: Option<String>,
    /// The sink has been told of a failure, and not yet of a recovery.
    in_trouble: bool,
    /// The API accepted the last attempt's watch, even if that broke later.
    was_opened: bool,
}

/// With the UID in it, an object that was made anew differs even if a restore repeats its version.
fn fingerprint(revision: &Revision) -> u64 {
    stable_hash(&[revision.uid, revision.version])
}

impl Watcher<'_> {
    async fn run(mut self) {
        let mut retry = Backoff::default();
        let mut relist = Backoff::default();
        loop {
            let started = Instant::now();
            self.was_opened = false;
            let outcome = match self.resume_from.clone() {
                None => self.list().await,
                Some(version) => self.follow(&version).await,
            };
            if started.elapsed() > STABLE_AFTER && !self.in_trouble {
                retry = Backoff::default();
                relist = Backoff::default();
            }
            let Err(error) = outcome else {
                continue;
            };
            match error.code() {
                Some(403 | 404) if self.optional => {
                    self.sink.synced();
                    sleep(OPTIONAL_RETRY).await;
                }
                // 410 is for a version that is too old, and 504 for one from the future, as after
                // a restore of etcd.
                Some(410 | 504) => {
                    self.resume_from = None;
                    relist.pause(&error).await;
                }
                _ => {
                    relist = Backoff::default();
                    self.in_trouble = true;
                    self.sink.trouble(Some(error.to_string()));
                    self.pause_after(&error, &mut retry).await;
                }
            }
        }
    }

    /// If the API was unreachable, the pause ends as soon as another watch gets through. Watches
    /// that resumed seconds apart would pair new objects of one kind with stale ones of another.
    async fn pause_after(&self, error: &ApiError, backoff: &mut Backoff) {
        let was_unreachable = matches!(error, ApiError::Unreachable { .. }) && !self.was_opened;
        tokio::select! {
            () = backoff.pause(error) => {}
            () = self.client.reconnected.notified(), if was_unreachable => {}
        }
    }

    /// Reports only how the list differs from what the sink has been told.
    async fn list(&mut self) -> Result<(), ApiError> {
        let mut unseen = self.known.clone();
        let mut pager = Pager::new(&self.collection, self.query);
        while let Some(path) = pager.next_path() {
            let body = self.client.fetch(&path).await?;
            for item in pager.read(&body)? {
                self.sink.object(item, &mut |revision| {
                    let fingerprint = fingerprint(&revision);
                    if unseen.remove(revision.name) == Some(fingerprint) {
                        return Report::Nothing;
                    }
                    self.known.insert(revision.name.clone(), fingerprint);
                    Report::Changed
                })?;
            }
        }
        self.resume_from = Some(pager.into_resource_version());
        for name in unseen.into_keys() {
            self.known.remove(&name);
            self.sink.gone(name);
        }
        self.sink.synced();
        Ok(())
    }

    /// Reads one watch response to its end.
    async fn follow(&mut self, version: &str) -> Result<(), ApiError> {
        // The time is random, so that a fleet's watches do not all end together.
        let seconds = fastrand::u32(1800..3600);
        let path = format!(
            "{}?watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}&{}",
            self.collection,
            escape(version),
            self.query
        );
        let mut body = self.client.stream(&path).await?;
        self.was_opened = true;
        if self.in_trouble {
            self.in_trouble = false;
            self.client.reconnected.notify_waiters();
            self.sink.trouble(None);
        }
        let started = Instant::now();
        let mut line = Vec::new();
        while let Ok(Some(frame)) = timeout(MAX_SILENCE, body.frame()).await {
            let frame = frame.map_err(|error| self.client.unreachable(root_cause(&error)))?;
            let data = frame.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") {
                    self.handle(serde_json::from_slice(&std::mem::take(&mut line))?)?;
                }
            }
        }
        sleep(MIN_WATCH_TIME.saturating_sub(started.elapsed())).await;
        Ok(())
    }

    fn handle(&mut self, event: WatchEvent) -> Result<(), ApiError> {
        if event.r#type == EventType::Error {
            let status = event.object.get().as_bytes();
            return Err(ApiError::from_status(500, status, None));
        }
        self.sink.object(event.object, &mut |revision| {
            self.resume_from = Some(revision.version.to_owned());
            match event.r#type {
                EventType::Bookmark | EventType::Error => Report::Nothing,
                EventType::Deleted => {
                    self.known.remove(revision.name);
                    Report::Gone
                }
                EventType::AddedOrModified => {
                    self.known
                        .insert(revision.name.clone(), fingerprint(&revision));
                    Report::Changed
                }
            }
        })?;
        Ok(())
    }
}
