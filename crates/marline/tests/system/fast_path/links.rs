//! Waiting for the fast path to be attached.

use marline_testbed::cluster::Cluster;
use marline_testbed::eventually;

#[track_caller]
pub fn await_links(cluster: &Cluster, node: usize, links: u8) {
    eventually(f64::from(links), || {
        cluster
            .world
            .metric(&cluster.nodes[node], "marline_fast_path_links")
    });
}
