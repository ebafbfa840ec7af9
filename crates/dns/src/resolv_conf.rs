//! The host's resolver configuration.

use std::net::{IpAddr, SocketAddr};

use resolv_conf::{Config, ScopedIp};

use crate::wire::PORT;

#[derive(Debug, PartialEq)]
struct ResolvConf {
    nameservers: Vec<SocketAddr>,
    search: Vec<String>,
}

impl ResolvConf {
    fn read() -> Self {
        Self::parse(&std::fs::read("/etc/resolv.conf").unwrap_or_default())
    }

    /// Skips what it cannot understand and keeps the rest, as the C library does.
    fn parse(bytes: &[u8]) -> Self {
        let (config, _skipped) = Config::parse_with_errors(bytes);
        // A scoped address, such as fe80::1%eth0, is no use without its link, which queries lack.
        let nameservers = config
            .nameservers
            .iter()
            .filter(|address| !matches!(address, ScopedIp::V6(_, Some(_))))
            .map(|address| SocketAddr::new(IpAddr::from(address), PORT))
            .collect();
        // Like the kubelet, this ignores a `domain` line. systemd writes "search ." for none.
        let mut search = config.get_search().cloned().unwrap_or_default();
        search.retain(|domain| domain != ".");
        ResolvConf {
            nameservers,
            search,
        }
    }
}

pub fn nameservers() -> Vec<SocketAddr> {
    ResolvConf::read().nameservers
}

/// The suffixes that the host's resolver tries, which pods inherit.
pub fn search_domains() -> Vec<String> {
    ResolvConf::read().search
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_line_loses_no_other() {
        let text = b"nameserver 192.0.2.1 # the first\n\
            nameserver nonsense\n\
            options ndots:many unheard-of\n\
            frobnicate \xff\n\
            nameserver fe80::1%eth0\n\
            ; nameserver 192.0.2.9\n\
            nameserver 2001:db8::1\n\
            search corp.example\n";
        let expected = ResolvConf {
            nameservers: vec![
                "192.0.2.1:53".parse().unwrap(),
                "[2001:db8::1]:53".parse().unwrap(),
            ],
            search: vec!["corp.example".to_owned()],
        };
        assert_eq!(ResolvConf::parse(text), expected);
    }

    #[test]
    fn the_last_search_line_counts() {
        for (text, expected) in [
            ("", ""),
            ("search .", ""),
            ("search a\nsearch b\tc.", "b c."),
            ("search a # b", "a"),
            ("search a\ndomain b", "a"),
        ] {
            assert_eq!(
                ResolvConf::parse(text.as_bytes()).search.join(" "),
                expected,
                "{text:?}"
            );
        }
    }
}
