//! Checks every node, pool and Service.

use std::collections::HashSet;

use super::{Explanation, Snapshot};
use marline_model::finding::{Code, Finding, Severity};
use marline_model::objects::Name;
use marline_model::text::count;

impl Snapshot {
    /// The findings about one Service, as seen from the node where the question is asked.
    pub fn check_service(&self, name: &Name) -> Vec<Finding> {
        let mut findings = self
            .explain_service(name, None, None)
            .map(|explanation| explanation.findings)
            .unwrap_or_default();
        // Whoever chose that policy does not expect an answer on every node.
        findings
            .iter_mut()
            .filter(|finding| finding.code == Code::NoLocalEndpoint)
            .for_each(|finding| finding.severity = Severity::Info);
        findings
    }

    /// The findings that are about no Service.
    pub fn check_infrastructure(&self) -> Vec<Finding> {
        let mut out = Explanation::default();
        self.inspections
            .keys()
            .for_each(|node| self.check_node(&mut out, node));
        if self.inspections.len() < self.nodes.len() {
            out.not_inspected(format!(
                "the kernels of {}",
                count(self.nodes.len() - self.inspections.len(), "node")
            ));
        }
        for pool in self.pools.iter().filter(|pool| {
            self.blocks
                .within(pool.cidr)
                .filter(|block| block.loan.is_none())
                .count() as u128
                >= pool.block_count()
        }) {
            let message = format!(
                "all {} blocks of pool {} ({}) are claimed, so further nodes have to borrow",
                pool.block_count(),
                pool.name,
                pool.cidr
            );
            out.find(Finding::warning(
                Code::PoolExhausted,
                message,
                "Add an AddressPool.",
            ));
        }
        out.findings
    }

    pub fn explain_cluster(&self, mut progress: impl FnMut(usize)) -> Explanation {
        let sizes = [
            (self.nodes.len(), "node"),
            (self.pods.len(), "pod"),
            (self.services.len(), "Service"),
        ]
        .map(|(number, noun)| count(number, noun));
        let mut out = Explanation {
            findings: self.check_infrastructure(),
            ..Explanation::new(
                "cluster",
                format!("Checked {}, {} and {}.", sizes[0], sizes[1], sizes[2]),
            )
        };
        for (done, name) in self.services.keys().enumerate() {
            progress(done);
            out.findings.extend(
                self.check_service(name)
                    .into_iter()
                    .filter(|finding| finding.code != Code::Isolated),
            );
        }
        let mut seen = HashSet::new();
        out.findings
            .retain(|finding| seen.insert(finding.message.clone()));
        out
    }
}
