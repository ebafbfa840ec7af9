//! Watches. One reads from the store's history only as fast as its client takes the events, and
//! ends with 410 if the history has moved on meanwhile.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use marline_seats::Seat;
use marline_tls::Body;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::api::{Api, MAX_WATCHES, RESERVED_WATCHES};
use super::request::RequestInfo;
use super::response::streamed;
use super::table;
use crate::selector::Selection;
use crate::status::StatusError;
use crate::store::{Change, Object, to_json};

const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
const LONGEST_SECONDS: u64 = 3600;
const CHUNK_BYTES: usize = 64 << 10;
const CHANGES_AT_ONCE: usize = 256;

struct Watch {
    api: Arc<Api>,
    request: RequestInfo,
    selection: Selection,
    changed: watch::Receiver<()>,
    /// What exists at the start and is still to be sent, for a client that asked for it.
    initial: Option<std::vec::IntoIter<Arc<Object>>>,
    revision: u64,
    next_bookmark: Instant,
    end: Instant,
    ended: bool,
}

fn take_seat(api: &Api, request: &RequestInfo) -> Result<Seat, StatusError> {
    let (most, reservation) = if request.text("fieldSelector").contains("metadata.name=") {
        (
            MAX_WATCHES - RESERVED_WATCHES,
            ", and the rest are not for single objects",
        )
    } else {
        (MAX_WATCHES, "")
    };
    let seat = api.watches.try_take_within(request.client, most);
    seat.ok_or_else(|| {
        StatusError::too_many(format_args!("{most} watches are open already{reservation}"))
    })
}

pub fn start(api: Arc<Api>, request: RequestInfo) -> Result<Response<Body>, StatusError> {
    let selection = request.selection()?;
    let seat = take_seat(&api, &request)?;
    let changed = api.store.subscribe(request.kind);
    let view = api.store.view();
    let (revision, initial) = match request.number("resourceVersion")? {
        Some(revision) if revision > 0 && !request.flag("sendInitialEvents") => (revision, None),
        _ if request.text("sendInitialEvents") == "false" => (view.revision, None),
        _ => (
            view.revision,
            Some(view.snapshot(&selection, view.revision, "")?.into_iter()),
        ),
    };
    drop(view);
    let seconds = request
        .number("timeoutSeconds")?
        .filter(|seconds| *seconds > 0)
        .map_or(LONGEST_SECONDS, |seconds| seconds.min(LONGEST_SECONDS));
    let (next_bookmark, end) = (
        Instant::now() + BOOKMARK_INTERVAL,
        Instant::now() + Duration::from_secs(seconds),
    );
    let watch = Watch {
        api,
        request,
        selection,
        changed,
        initial,
        revision,
        next_bookmark,
        end,
        ended: false,
    };
    Ok(streamed(futures_util::stream::unfold(
        Some((watch, seat)),
        next_while_seated,
    )))
}

type Running = Option<(Watch, Seat)>;

async fn next_while_seated(running: Running) -> Option<(Vec<u8>, Running)> {
    let (mut watch, seat) = running?;
    if let Some(chunk) = seat.hold(watch.next_chunk()).await {
        return Some((chunk?, Some((watch, seat))));
    }
    let error = StatusError::too_many("this client has the most watches, and another needs one");
    let mut chunk = Vec::new();
    event(&mut chunk, "ERROR", &to_json(&error.to_status()));
    Some((chunk, None))
}

fn event(chunk: &mut Vec<u8>, verb: &str, object: &[u8]) {
    for piece in [
        br#"{"type":""#,
        verb.as_bytes(),
        br#"","object":"#,
        object,
        b"}\n",
    ] {
        chunk.extend_from_slice(piece);
    }
}

impl Watch {
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        let mut chunk = Vec::new();
        while chunk.is_empty() && !self.ended {
            if self.initial.is_some() {
                self.send_initial(&mut chunk);
                continue;
            }
            let caught_up = self.send_changes(&mut chunk).unwrap_or_else(|error| {
                event(&mut chunk, "ERROR", &to_json(&error.to_status()));
                self.ended = true;
                false
            });
            if !self.ended && Instant::now() >= self.next_bookmark.min(self.end) {
                self.ended = Instant::now() >= self.end;
                self.next_bookmark = Instant::now() + BOOKMARK_INTERVAL;
                self.send_bookmark(&mut chunk, Value::Null);
            } else if caught_up && chunk.is_empty() {
                tokio::select! {
                    _ = self.changed.changed() => {}
                    () = sleep_until(self.next_bookmark.min(self.end)) => {}
                }
            }
        }
        (!chunk.is_empty()).then_some(chunk)
    }

    fn send_initial(&mut self, chunk: &mut Vec<u8>) {
        while chunk.len() < CHUNK_BYTES {
            match self.initial.as_mut().and_then(Iterator::next) {
                Some(object) if self.selection.matches(&object) => {
                    self.send(chunk, "ADDED", &object)
                }
                Some(_) => {}
                None => {
                    self.initial = None;
                    if self.request.flag("sendInitialEvents") {
                        self.send_bookmark(chunk, json!({"k8s.io/initial-events-end": "true"}));
                    }
                    return;
                }
            }
        }
    }

    /// Returns whether nothing is left to send.
    fn send_changes(&mut self, chunk: &mut Vec<u8>) -> Result<bool, StatusError> {
        self.changed.mark_unchanged();
        let view = self.api.store.view();
        let changes: Vec<Change> = view
            .changes_after(self.request.kind, self.revision)?
            .take(CHANGES_AT_ONCE)
            .cloned()
            .collect();
        if changes.is_empty() {
            self.revision = view.revision;
            return Ok(true);
        }
        drop(view);
        for change in changes {
            let seen = |version: Option<Arc<Object>>| {
                version.filter(|object| self.selection.matches(object))
            };
            match (seen(change.old), seen(change.new)) {
                (None, Some(new)) => self.send(chunk, "ADDED", &new),
                (Some(_), Some(new)) => self.send(chunk, "MODIFIED", &new),
                (Some(old), None) => {
                    let mut last = old.value();
                    last["metadata"]["resourceVersion"] = change.revision.to_string().into();
                    self.send(
                        chunk,
                        "DELETED",
                        &Object::new(change.kind, change.revision, &last),
                    );
                }
                (None, None) => {}
            }
            self.revision = change.revision;
            if chunk.len() >= CHUNK_BYTES {
                break;
            }
        }
        Ok(false)
    }

    fn send(&self, chunk: &mut Vec<u8>, verb: &str, object: &Object) {
        if self.request.wants_table {
            event(
                chunk,
                verb,
                &to_json(&table::of_one(&self.request, &object.value())),
            );
        } else if self.request.wants_metadata {
            event(
                chunk,
                verb,
                &self.metadata_only(&object.value()["metadata"]),
            );
        } else {
            event(chunk, verb, &object.json);
        }
    }

    fn send_bookmark(&self, chunk: &mut Vec<u8>, annotations: Value) {
        if self.request.flag("allowWatchBookmarks") && !self.request.wants_table {
            let metadata =
                json!({"resourceVersion": self.revision.to_string(), "annotations": annotations});
            event(chunk, "BOOKMARK", &self.metadata_only(&metadata));
        }
    }

    fn metadata_only(&self, metadata: &Value) -> Vec<u8> {
        let resource = self.request.kind.resource();
        let (kind, version) = match self.request.wants_metadata {
            true => ("PartialObjectMetadata", "meta.k8s.io/v1"),
            false => (resource.kind, resource.api_version),
        };
        to_json(&json!({"kind": kind, "apiVersion": version, "metadata": metadata}))
    }
}
