//! Faults that last a while, and that have checks of their own. Each leaves nothing behind.

use std::time::Duration;

use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::objects::{self, POD_PORT, object};
use marline_testbed::traffic::serve;
use marline_testbed::{cni, within};
use serde_json::{Value, json};

use super::{api_outages, firewall_reload, greedy_pod};

pub struct Episode {
    pub name: &'static str,
    /// The time for which the quick faults must have run before it.
    pub due: Duration,
    pub play: Play,
}

type Play = fn(&mut Cluster, &mut fastrand::Rng);

const KINDS: [(&str, Play); 4] = [
    ("silence", api_outages::silence_the_open_connections),
    ("starting", api_outages::forbid_all_while_the_api_starts),
    ("reload", firewall_reload::flush_under_forbidden_traffic),
    ("greed", greedy_pod::flood_dns_and_the_health_port),
];

/// Each kind once in two minutes and at least once, the last to come first. `FAULT_EPISODE` names
/// one kind to the exclusion of the others.
pub fn schedule(length: Duration, random: &mut fastrand::Rng) -> Vec<Episode> {
    let only = std::env::var("FAULT_EPISODE").ok();
    let is_wanted = |(name, _): &&(&str, Play)| only.as_ref().is_none_or(|only| only == name);
    let mut episodes: Vec<_> = (0..length.as_secs().div_ceil(120))
        .flat_map(|_| KINDS.iter().filter(is_wanted))
        .map(|&(name, play)| Episode {
            name,
            due: length.mul_f64(random.f64()),
            play,
        })
        .collect();
    assert!(!episodes.is_empty(), "no episode is called {only:?}");
    episodes.sort_by_key(|episode| std::cmp::Reverse(episode.due));
    episodes
}

/// Calls ADD again for as long as the plugin asks to wait, as a kubelet does.
pub fn start_pod(cluster: &Cluster, node: usize, name: &str) -> Pod {
    let wanted = objects::pod(name, &cluster.nodes[node].name, &format!("app={name}"));
    let mut started = None;
    within(60, 0, || {
        let (host, added) = cluster.add(node, &wanted, Value::Null);
        if added.code == 0 {
            started = Some((host, cni::addresses(&added)));
        } else {
            assert_eq!(added.json()["code"], 11, "{added:?}");
            cluster.api.delete("Pod", name);
        }
        added.code
    });
    let (host, addresses) = started.unwrap();
    cluster.api.patch("Pod", name, objects::running(&addresses));
    Pod {
        server: Some(serve(&host, POD_PORT)),
        host,
        addresses,
    }
}

/// Denies all ingress to the pod that `start_pod` gives this name, by a policy of the same name.
pub fn isolate(cluster: &Cluster, name: &str) {
    let spec = json!({"podSelector": {"matchLabels": {"app": name}}, "policyTypes": ["Ingress"]});
    cluster.api.create(&object("NetworkPolicy", name, spec));
}
