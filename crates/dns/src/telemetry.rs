//! How the server tells the agent what it does and what is wrong.

use std::sync::Arc;

use marline_model::finding::{Finding, Reporter, Topic};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

#[derive(Clone)]
pub struct Telemetry {
    pub findings: Arc<dyn Reporter>,
    /// Labelled with the `source` of the answer.
    pub queries: Family<[(&'static str, &'static str); 1], Counter>,
    /// When the agent started, in Unix seconds. It is the zone's SOA serial.
    pub started: i64,
}

impl Telemetry {
    /// The count of queries that `source` has answered.
    pub(crate) fn answered_from(&self, source: &'static str) -> Counter {
        self.queries.get_or_create(&[("source", source)]).clone()
    }

    pub(crate) fn report(&self, topic: Topic, finding: Option<Finding>) {
        self.findings.report(topic, finding.into_iter().collect());
    }
}
