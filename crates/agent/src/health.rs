//! The agent's health, as other threads and HTTP clients see it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use http::{Response, StatusCode, header};
use http_body_util::Full;
use hyper_util::rt::{TokioIo, TokioTimer};
use marline_model::finding::Finding;
use marline_model::text::inert;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::metrics::Metrics;

/// One round of the main loop that takes longer has hung.
const LONGEST_ROUND: Duration = Duration::from_secs(60);
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(5);

pub type Reply = Response<Full<bytes::Bytes>>;

pub struct Status {
    pub started: jiff::Timestamp,
    pub metrics: Metrics,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    /// By who found them.
    findings: BTreeMap<String, Vec<Finding>>,
    last_commit: Option<jiff::Timestamp>,
    commit_failed: bool,
    busy_since: Option<Instant>,
    leaving: bool,
}

impl marline_model::finding::Reporter for Status {
    fn report(&self, topic: marline_model::finding::Topic, findings: Vec<Finding>) {
        self.set_findings(&format!("{topic:?}"), findings);
    }
}

impl Status {
    pub fn dns_telemetry(self: &Arc<Self>) -> marline_dns::Telemetry {
        marline_dns::Telemetry {
            findings: self.clone(),
            queries: self.metrics.dns_queries.clone(),
            started: self.started.as_second(),
        }
    }

    pub fn new() -> Self {
        Status {
            started: jiff::Timestamp::now(),
            metrics: Metrics::new(),
            inner: Mutex::default(),
        }
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces what `source` found before. Each finding is logged once, when it appears.
    pub fn set_findings(&self, source: &str, findings: impl IntoIterator<Item = Finding>) {
        let (findings, mut inner): (Vec<_>, _) = (findings.into_iter().collect(), self.inner());
        let before = inner.findings.remove(source).unwrap_or_default();
        for finding in findings.iter().filter(|finding| {
            !before.contains(finding)
                && !inner
                    .findings
                    .values()
                    .flatten()
                    .any(|other| other == *finding)
        }) {
            tracing::warn!(
                "{}. {}",
                inert(&finding.message).replace("\\n", "\n"),
                finding.fix
            );
        }
        if !findings.is_empty() {
            inner.findings.insert(source.to_owned(), findings);
        }
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut all: Vec<_> = self.inner().findings.values().flatten().cloned().collect();
        all.sort_by(|a, b| (a.severity, &a.message).cmp(&(b.severity, &b.message)));
        all.dedup();
        all
    }

    pub fn set_leaving(&self, leaving: bool) {
        self.inner().leaving = leaving;
    }

    pub fn note_busy(&self, since: Option<Instant>) {
        self.inner().busy_since = since;
    }

    pub fn note_commit(&self, succeeded: bool) {
        let mut inner = self.inner();
        inner.commit_failed = !succeeded;
        if succeeded {
            inner.last_commit = Some(jiff::Timestamp::now());
        } else {
            self.metrics.failures.inc();
        }
    }

    pub fn is_alive(&self) -> bool {
        let inner = self.inner();
        !inner.commit_failed
            && inner
                .busy_since
                .is_none_or(|since| since.elapsed() < LONGEST_ROUND)
    }

    pub fn answer_health(&self, path: &str) -> Reply {
        let alive = self.is_alive();
        let (last_commit, eligible) = {
            let inner = self.inner();
            (inner.last_commit, !inner.leaving)
        };
        let (healthy, counter) = match path {
            "/livez" => (alive, Some(&self.metrics.livez)),
            "/healthz" => (
                alive && last_commit.is_some() && eligible,
                Some(&self.metrics.healthz),
            ),
            "/readyz" => (alive && last_commit.is_some(), None),
            _ => {
                return reply(
                    StatusCode::NOT_FOUND,
                    "text/plain",
                    "try /healthz, /livez or /readyz\n".to_owned(),
                );
            }
        };
        let code = if healthy {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        if let Some(counter) = counter {
            counter
                .get_or_create(&[("code", if healthy { "200" } else { "503" })])
                .inc();
        }
        let body = json!({
            "lastUpdated": last_commit.map(|time| time.to_string()),
            "currentTime": jiff::Timestamp::now().to_string(),
            "healthy": alive,
            "nodeEligible": eligible,
        });
        reply(code, "application/json", body.to_string())
    }

    pub fn answer_metrics(&self, path: &str) -> Reply {
        // There is no periodic sync to move this on, and alerts watch its age.
        if self.is_alive() && self.inner().last_commit.is_some() {
            self.metrics.note_current();
        }
        match path {
            "/metrics" => reply(
                StatusCode::OK,
                "text/plain; version=0.0.4",
                self.metrics.render(),
            ),
            "/proxyMode" => reply(StatusCode::OK, "text/plain", "nftables".to_owned()),
            _ => self.answer_health(path),
        }
    }
}

pub fn reply(code: StatusCode, content_type: &'static str, body: String) -> Reply {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static(content_type),
    );
    response
}

/// Plain HTTP, one request a connection, answered by path alone.
pub async fn serve(
    listener: std::net::TcpListener,
    answer: impl Fn(&str) -> Reply + Clone + Send + 'static,
) {
    let Ok(listener) = listener
        .set_nonblocking(true)
        .and_then(|()| TcpListener::from_std(listener))
    else {
        return;
    };
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let answer = answer.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
            });
            let connection = hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
            drop(place);
        });
    }
}
