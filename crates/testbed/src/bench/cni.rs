//! ADD beside the reference plugins, each with `host-local`.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use marline_testbed::cluster::Cluster;
use marline_testbed::{Host, World, cni};
use serde_json::{Value, json};

use crate::report::{heading, median, milliseconds, row};

pub struct Plugin {
    program: PathBuf,
    pub node: Host,
    pub config: Value,
}

impl Plugin {
    pub fn marline(cluster: &Cluster, node: usize) -> Plugin {
        Plugin {
            program: cluster.world.marline.clone(),
            node: cluster.nodes[node].host.clone(),
            config: cluster.cni_config(node),
        }
    }

    /// On a new host, whose addresses end in `last`.
    pub fn reference(world: &World, kind: &str, last: u8, subnet: &str) -> Plugin {
        let node = world.host(&format!("{kind}{last}"), last);
        let ipam = json!({
            "type": "host-local",
            "subnet": subnet,
            "routes": [{"dst": "0.0.0.0/0"}],
            "dataDir": world.path(&node.name),
        });
        Plugin {
            program: Path::new("/usr/lib/cni").join(kind),
            node,
            config: json!({
                "cniVersion": "1.0.0",
                "name": kind,
                "type": kind,
                "isGateway": true,
                "ipam": ipam,
            }),
        }
    }

    pub fn add(&self, sandbox: &Host) -> IpAddr {
        cni::addresses(&cni::call(
            &self.program,
            &self.node,
            "ADD",
            sandbox,
            &self.config,
            &[],
        ))[0]
    }

    fn sandboxes(&self, prefix: &str, count: usize) -> Vec<Host> {
        (0..count)
            .map(|number| cni::sandbox(&format!("{prefix}{number}")))
            .collect()
    }
}

pub fn run(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let plugins = [
        Plugin::marline(&cluster, 0),
        Plugin::reference(world, "ptp", 21, "10.244.0.0/22"),
        Plugin::reference(world, "bridge", 22, "10.244.0.0/22"),
    ];
    heading(&["marline", "ptp", "bridge"]);
    let kept = plugins
        .each_ref()
        .map(|plugin| plugin.sandboxes("single", 50));
    let time = |index: usize, number: usize| {
        milliseconds(
            (Instant::now(), plugins[index].add(&kept[index][number]))
                .0
                .elapsed(),
        )
    };
    let rounds: Vec<_> = (0..50)
        .map(|number| [0, 1, 2].map(|index| time(index, number)))
        .collect();
    row(
        "ADD, p50, ms",
        &[0, 1, 2].map(|index| median(rounds.iter().map(|round| round[index]))),
    );

    let bursts = plugins.each_ref().map(|plugin| {
        let (sandboxes, started) = (plugin.sandboxes("burst", 110), Instant::now());
        std::thread::scope(|scope| {
            for sandbox in sandboxes.iter() {
                scope.spawn(|| plugin.add(sandbox));
            }
        });
        (started.elapsed().as_secs_f64(), sandboxes)
    });
    row(
        "110 at once, s",
        &bursts.each_ref().map(|(seconds, _)| *seconds),
    );
}
