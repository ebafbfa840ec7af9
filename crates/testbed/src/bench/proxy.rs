//! marline beside kube-proxy in each of its modes.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use marline_testbed::process::group_mebibytes;
use marline_testbed::{Daemon, Host, Run, World};

use crate::probe;
use crate::report::{figure, heading, median, milliseconds, row};
use crate::rig::{ENDPOINTS, Rig, TIMEOUT, frontend};
use crate::turns::Turns;

/// Longer than kube-proxy's default pause between syncs, which therefore costs it nothing.
const SPACING: Duration = Duration::from_millis(1300);
const ROUNDS: usize = 600;
const PROXIES: [(&str, &str); 7] = [
    ("marline", "marline proxy"),
    ("nftables", "kube-proxy --proxy-mode nftables"),
    (
        "nftables-0s",
        "kube-proxy --proxy-mode nftables --iptables-min-sync-period 0s",
    ),
    ("iptables-nft", "kube-proxy --proxy-mode iptables"),
    (
        "iptables-nft-0s",
        "kube-proxy --proxy-mode iptables --iptables-min-sync-period 0s",
    ),
    ("iptables-legacy", "kube-proxy --proxy-mode iptables"),
    (
        "iptables-legacy-0s",
        "kube-proxy --proxy-mode iptables --iptables-min-sync-period 0s",
    ),
];

impl Rig<'_> {
    /// Returns the proxy's figures, and a client of the rules that it leaves.
    fn measure(&self, name: &str, command: &str) -> Option<(Vec<f64>, Host)> {
        let (group, done) = (AtomicU32::new(0), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                let mut peak: f64 = 0.0;
                while !done.load(Ordering::Relaxed) {
                    sleep(Duration::from_millis(100));
                    match group.load(Ordering::Relaxed) {
                        0 => {}
                        group => peak = peak.max(group_mebibytes(group)),
                    }
                }
                peak
            });
            let proxy = self.start(name, command, &group);
            let figures = proxy
                .cold_start
                .map(|cold_start| self.measure_running(&proxy.daemon, cold_start));
            done.store(true, Ordering::Relaxed);
            let peak = watcher.join().unwrap().max(proxy.daemon.peak_mebibytes());
            // Probes from before the rules were there have left conntrack entries without DNAT.
            // A later probe with the same source port would match one.
            self.world.shell(&proxy.node, "conntrack -F").ok();
            Some(([figures?, vec![peak]].concat(), proxy.client))
        })
    }

    fn measure_running(&self, daemon: &Daemon, cold_start: f64) -> Vec<f64> {
        sleep(Duration::from_secs(3));
        let steady = daemon.mebibytes();
        // A quick proxy can be done before the writer has the API's answer, so the write is
        // timed too.
        let spaced = |number: usize, write: &dyn Fn() -> Vec<IpAddr>| {
            sleep(SPACING);
            let started = Instant::now();
            let addresses = write();
            let writing = milliseconds(started.elapsed());
            (writing, Rig::delay(number, &addresses))
        };
        let changes: Vec<_> = self
            .probed()
            .map(|number| spaced(number, &|| self.repoint(number)))
            .collect();
        let added = self.services..self.services + 9;
        let create = |number| {
            let addresses = self.addresses(ENDPOINTS, true);
            self.create(number, &addresses);
            addresses
        };
        let creations: Vec<_> = added
            .clone()
            .map(|number| spaced(number, &|| create(number)))
            .collect();
        let cpu = self.churn(daemon, |step| self.change_some_service(step));
        for number in added {
            self.control.api.delete("Service", &format!("s{number}"));
            self.control
                .api
                .delete("EndpointSlice", &format!("s{number}-4"));
        }
        let delays = [changes, creations].into_iter().flat_map(|samples| {
            [
                median(samples.iter().map(|(_, after)| *after)),
                median(samples.iter().map(|(writing, after)| writing + after)),
            ]
        });
        delays.chain([cpu, cold_start, steady]).collect()
    }

    /// In each turn, the median microseconds of five connections to each probed Service.
    fn connect_times(&self, clients: &[&Host]) -> Turns {
        Turns::take(clients.len(), ROUNDS, |index| {
            clients[index].namespace.enter().unwrap();
            let targets = self.probed().cycle().take(45);
            median(targets.map(frontend).map(probe::connect_microseconds))
        })
    }
}

pub fn run(world: &World, services: usize, names: &[&str]) {
    let mut rig = Rig::build(world);
    rig.grow_to(services);
    let mut measured = Vec::new();
    heading(&[
        "Endpoint change, ms",
        "With the write",
        "New Service, ms",
        "With the write",
        "CPU a change, ms",
        "Cold start, s",
        "Steady, MiB",
        "Peak, MiB",
    ]);
    for (name, command) in PROXIES
        .into_iter()
        .filter(|(name, _)| names.is_empty() || names.contains(name))
    {
        match rig.measure(name, command) {
            Some((figures, client)) => {
                row(name, &figures);
                measured.push((name, client));
            }
            None => println!("| {name} | not up after {} s |", TIMEOUT.as_secs()),
        }
    }
    heading(&["Connect through a ClusterIP, µs", "Times the first's"]);
    let clients: Vec<_> = measured.iter().map(|(_, client)| client).collect();
    let times = rig.connect_times(&clients);
    for (index, (name, _)) in measured.iter().enumerate() {
        println!(
            "| {name} | {} | {} |",
            figure(times.median(index)),
            times.ratio(index, 0)
        );
    }
}
