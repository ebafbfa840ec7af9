//! Sets the size and the timeouts of the conntrack table, as kube-proxy does.
//!
//! NAT lasts only as long as a connection's entry. The kernel forgets a half-closed connection
//! after a minute, so an answer that takes longer would be lost.

use std::fs;

use marline_model::config::ConntrackConfig;
use marline_netlink::conntrack::Conntrack;
use marline_netlink::sysctl;

/// A full table has this many entries in each bucket, which is kube-proxy's choice too.
const ENTRIES_PER_BUCKET: u64 = 4;

/// The one table that all namespaces of a machine share.
struct MachineTable {
    cores: u64,
    max: u64,
    buckets: u64,
}

fn sysctl_name(name: &str) -> String {
    format!("net/netfilter/nf_conntrack_{name}")
}

impl MachineTable {
    /// `None` outside the initial network namespace. Every kernel shows the number of buckets as
    /// read-only there, whereas older ones let a namespace change the whole machine's limit.
    fn read() -> Option<MachineTable> {
        let buckets = fs::metadata(format!("/proc/sys/{}", sysctl_name("buckets"))).ok()?;
        if buckets.permissions().readonly() {
            return None;
        }
        let number = |name| sysctl::get(&sysctl_name(name))?.parse().ok();
        // The machine's cores count, and not the share of them that this container may use.
        let online = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
        Some(MachineTable {
            cores: count_cores(&online).unwrap_or(1),
            max: number("max")?,
            buckets: number("buckets")?,
        })
    }
}

/// Reads a list such as `0-3,8`.
fn count_cores(list: &str) -> Option<u64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let span = last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)?;
        Some(span + 1)
    };
    list.trim().split(',').map(count).sum()
}

/// The sysctls to set, by their names after `nf_conntrack_`. The table only ever grows.
fn wanted(config: &ConntrackConfig, table: Option<&MachineTable>) -> Vec<(&'static str, u64)> {
    let mut values = vec![
        ("tcp_timeout_established", config.tcp_established.as_secs()),
        ("tcp_timeout_close_wait", config.tcp_close_wait.as_secs()),
        ("udp_timeout", config.udp.as_secs()),
        ("udp_timeout_stream", config.udp_stream.as_secs()),
    ];
    values.retain(|(_, seconds)| *seconds > 0);
    // A limit of zero is no limit.
    if let Some(table) = table.filter(|table| config.max_per_core > 0 && table.max > 0) {
        let for_cores = u64::from(config.max_per_core) * table.cores;
        let max = for_cores.clamp(config.min.into(), u32::MAX.into());
        if max > table.max {
            values.push(("max", max));
        }
        if max / ENTRIES_PER_BUCKET > table.buckets {
            values.push(("buckets", max / ENTRIES_PER_BUCKET));
        }
    }
    values
}

/// Returns the failures. Traffic flows in spite of them.
pub fn tune_conntrack(config: &ConntrackConfig) -> Vec<sysctl::Error> {
    // The sysctls exist only once nf_conntrack is loaded, which a conntrack request brings about.
    let _ = Conntrack::open().and_then(|mut conntrack| conntrack.check());
    let mut failures = Vec::new();
    for (name, value) in wanted(config, MachineTable::read().as_ref()) {
        match sysctl::ensure(&sysctl_name(name), &value.to_string()) {
            Ok(true) => tracing::info!("set nf_conntrack_{name} to {value}"),
            Ok(false) => {}
            Err(error) => failures.push(error),
        }
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_grows_with_the_cores_and_only_from_the_initial_namespace() {
        let sizes = |max_per_core, table: Option<(u64, u64, u64)>| {
            let config = ConntrackConfig {
                max_per_core,
                min: 131_072,
                ..ConntrackConfig::default()
            };
            let table = table.map(|(cores, max, buckets)| MachineTable {
                cores,
                max,
                buckets,
            });
            wanted(&config, table.as_ref())
        };
        assert_eq!(
            sizes(32_768, Some((64, 262_144, 262_144))),
            [("max", 2_097_152), ("buckets", 524_288)]
        );
        assert_eq!(sizes(32_768, Some((1, 65_536, 65_536))), [("max", 131_072)]);
        assert_eq!(sizes(32_768, Some((2, 262_144, 262_144))), []);
        assert_eq!(sizes(32_768, Some((64, 0, 262_144))), []);
        assert_eq!(sizes(0, Some((64, 65_536, 16_384))), []);
        assert_eq!(sizes(32_768, None), []);
    }

    #[test]
    fn cores_are_counted_from_the_kernels_list() {
        let counts = ["0\n", "0-63\n", "0-3,8,10-11", "", "3-1"].map(count_cores);
        assert_eq!(counts, [Some(1), Some(64), Some(7), None, None]);
    }
}
