//! Prometheus metrics, under kube-proxy's names where they mean the same.

use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use marline_model::policy::Direction;
use marline_netlink::nftables::Nftables;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

type Labelled = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Metrics {
    pub service_changes: Counter,
    pub endpoint_changes: Counter,
    pub failures: Counter,
    pub healthz: Labelled,
    pub livez: Labelled,
    pub repairs: Labelled,
    pub route_readings: Counter,
    pub dns_queries: Labelled,
    pub watches_all_pods: Gauge,
    pub fast_path_links: Gauge,
    sync: Histogram,
    programming: Histogram,
    own_time: Histogram,
    kernel_time: Histogram,
    last_sync: Gauge<f64, AtomicU64>,
    last_queued: Gauge<f64, AtomicU64>,
    registry: Registry,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn seconds_now() -> f64 {
    jiff::Timestamp::now().as_duration().as_secs_f64()
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let all = &mut registry;
        let fine = || Histogram::new(exponential_buckets(0.000_01, 2.0, 20));
        let programming = [0.25, 0.5].into_iter().chain(
            (1..60)
                .chain((60..120).step_by(5))
                .chain((120..=300).step_by(30))
                .map(f64::from),
        );
        let started: Gauge<f64, AtomicU64> = Gauge::default();
        add(
            all,
            "process_start_time_seconds",
            "When the process started",
            started,
        )
        .set(seconds_now());
        Metrics {
            service_changes: add(
                all,
                "kubeproxy_sync_proxy_rules_service_changes",
                "Changes to Services",
                Counter::default(),
            ),
            endpoint_changes: add(
                all,
                "kubeproxy_sync_proxy_rules_endpoint_changes",
                "Changes to EndpointSlices",
                Counter::default(),
            ),
            failures: add(
                all,
                "kubeproxy_sync_proxy_rules_nftables_sync_failures",
                "Commits that the kernel refused",
                Counter::default(),
            ),
            healthz: add(
                all,
                "kubeproxy_proxy_healthz",
                "Answers on /healthz",
                Labelled::default(),
            ),
            livez: add(
                all,
                "kubeproxy_proxy_livez",
                "Answers on /livez",
                Labelled::default(),
            ),
            repairs: add(
                all,
                "marline_repairs",
                "Times that something of marline's was changed by others and put back",
                Labelled::default(),
            ),
            route_readings: add(
                all,
                "marline_route_readings",
                "Times that all routes were read back from the kernel",
                Counter::default(),
            ),
            dns_queries: add(
                all,
                "marline_dns_queries",
                "DNS queries, by where the answer came from",
                Labelled::default(),
            ),
            watches_all_pods: add(
                all,
                "marline_policy_watches_all_pods",
                "Whether other nodes' pods are watched",
                Gauge::default(),
            ),
            fast_path_links: add(
                all,
                "marline_fast_path_links",
                "Links that have the fast path's programs",
                Gauge::default(),
            ),
            sync: add(
                all,
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "Time for one update",
                Histogram::new(exponential_buckets(0.001, 2.0, 15)),
            ),
            programming: add(
                all,
                "kubeproxy_network_programming_duration_seconds",
                "Time from a pod's change to its rules",
                Histogram::new(programming),
            ),
            own_time: add(
                all,
                "marline_update_own_seconds",
                "marline's share of an update",
                fine(),
            ),
            kernel_time: add(
                all,
                "marline_update_kernel_seconds",
                "The kernel's share of an update",
                fine(),
            ),
            last_sync: add(
                all,
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When the rules were last known to be current",
                Gauge::default(),
            ),
            last_queued: add(
                all,
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When the last update began",
                Gauge::default(),
            ),
            registry,
        }
    }

    pub fn note_queued(&self) {
        self.last_queued.set(seconds_now());
    }

    /// The kernel has all that was asked of it.
    pub fn note_current(&self) {
        self.last_sync.set(seconds_now());
    }

    pub fn note_update(&self, total: Duration, kernel: Duration, triggers: Vec<jiff::Timestamp>) {
        let now = jiff::Timestamp::now();
        self.sync.observe(total.as_secs_f64());
        self.own_time
            .observe(total.saturating_sub(kernel).as_secs_f64());
        self.kernel_time.observe(kernel.as_secs_f64());
        self.note_current();
        triggers.into_iter().for_each(|time| {
            self.programming
                .observe(now.duration_since(time).as_secs_f64().max(0.0))
        });
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &self.registry);
        // These are read from the kernel when asked for.
        if let Ok(drops) =
            Nftables::open().and_then(|mut kernel| marline_dataplane::read_drops(&mut kernel))
        {
            text += "# TYPE marline_policy_dropped_packets_total counter\n";
            for (direction, count) in Direction::BOTH.into_iter().zip(drops) {
                let _ = writeln!(
                    text,
                    "marline_policy_dropped_packets_total{{direction=\"{direction}\"}} {count}"
                );
            }
        }
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let _ = writeln!(
            text,
            "# TYPE process_cpu_seconds_total counter\nprocess_cpu_seconds_total {}.{:09}",
            cpu.tv_sec, cpu.tv_nsec
        );
        let pages = std::fs::read_to_string("/proc/self/statm")
            .ok()
            .and_then(|sizes| sizes.split(' ').nth(1)?.parse::<usize>().ok());
        if let Some(bytes) = pages.map(|pages| pages * rustix::param::page_size()) {
            let _ = writeln!(
                text,
                "# TYPE process_resident_memory_bytes gauge\nprocess_resident_memory_bytes {bytes}"
            );
        }
        text
    }
}
