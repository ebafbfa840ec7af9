//! The agent's findings and health, as all its threads see them.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use marline_model::finding::{Finding, Reporter, Topic};

use super::metrics::Metrics;

/// One round of the main loop that takes longer has hung.
const LONGEST_ROUND: Duration = Duration::from_secs(60);

pub struct Status {
    pub started: jiff::Timestamp,
    pub metrics: Metrics,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    findings: BTreeMap<Topic, Vec<Finding>>,
    last_commit: Option<jiff::Timestamp>,
    commit_failed: bool,
    busy_since: Option<Instant>,
    leaving: bool,
}

impl Reporter for Status {
    /// Each finding is logged once, when it appears.
    fn report(&self, topic: Topic, findings: Vec<Finding>) {
        let mut inner = self.inner();
        let before = inner.findings.remove(&topic).unwrap_or_default();
        for finding in &findings {
            let mut known = before.iter().chain(inner.findings.values().flatten());
            if !known.any(|other| other == finding) {
                tracing::warn!("{}. {}", finding.message, finding.fix);
            }
        }
        if !findings.is_empty() {
            inner.findings.insert(topic, findings);
        }
    }
}

impl Status {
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

    /// For a topic that has one finding at most.
    pub fn set_finding(&self, topic: Topic, finding: Option<Finding>) {
        self.report(topic, finding.into_iter().collect());
    }

    pub fn last_commit(&self) -> Option<jiff::Timestamp> {
        self.inner().last_commit
    }

    pub fn is_leaving(&self) -> bool {
        self.inner().leaving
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
            self.metrics.kube_proxy.failures.inc();
        }
    }

    pub fn is_alive(&self) -> bool {
        let inner = self.inner();
        !inner.commit_failed
            && inner
                .busy_since
                .is_none_or(|since| since.elapsed() < LONGEST_ROUND)
    }
}
