//! Chooses free addresses and node ports. What is taken follows from the stored objects.

mod allocated;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

pub use allocated::Allocated;
use ipnet::IpNet;

pub const NODE_PORTS: RangeInclusive<i64> = 30000..=32767;
/// The ports below this are assigned only when the rest are gone, so that they stay free for
/// people who ask for one by number.
const FIRST_DYNAMIC_PORT: u128 = 30086;
/// Cluster DNS has the tenth address of the range, by convention.
const DNS_OFFSET: u128 = 10;

pub fn free_node_port(taken: &Allocated) -> Option<i64> {
    let (first, last) = (*NODE_PORTS.start() as u128, *NODE_PORTS.end() as u128);
    let port = taken
        .any_free(FIRST_DYNAMIC_PORT..=last)
        .or_else(|| taken.any_free(first..=FIRST_DYNAMIC_PORT - 1))?;
    i64::try_from(port).ok()
}

/// Both families on one number line: IPv4 takes its IPv4-mapped place, which no range may use.
pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn address(number: u128) -> IpAddr {
    Ipv6Addr::from_bits(number).to_canonical()
}

/// The addresses of `range` that a Service may have: not the first, nor IPv4's broadcast address.
pub fn usable(range: IpNet) -> RangeInclusive<u128> {
    let broadcast = u128::from(range.addr().is_ipv4());
    number(range.network()).saturating_add(1)..=number(range.broadcast()) - broadcast
}

/// A free address of `ranges`. As with node ports, the low end of each range goes last.
pub fn free_address(taken: &Allocated, ranges: &[IpNet]) -> Option<IpAddr> {
    let bands = |range: &IpNet| {
        let (first, last) = usable(*range).into_inner();
        let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
        let dynamic = first.saturating_add(1 << host_bits.saturating_sub(4).clamp(4, 8));
        let dns = first.saturating_add(DNS_OFFSET - 1);
        [
            dynamic..=last,
            dns.saturating_add(1)..=last.min(dynamic - 1),
            first..=last.min(dns - 1),
            dns..=last.min(dns),
        ]
    };
    let bands: Vec<_> = ranges.iter().map(bands).collect();
    (0..4)
        .find_map(|rank| {
            bands
                .iter()
                .find_map(|bands| taken.any_free(bands[rank].clone()))
        })
        .map(address)
}

/// Parses an address as Kubernetes does in its older fields, which allow leading zeros.
pub fn parse_lenient(text: &str) -> Option<IpAddr> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(address.to_canonical());
    }
    let octet = |part: &str| part.parse::<u8>().ok().filter(|_| !part.starts_with('+'));
    let octets: [u8; 4] = text
        .split('.')
        .map(octet)
        .collect::<Option<Vec<_>>>()?
        .try_into()
        .ok()?;
    Some(Ipv4Addr::from(octets).into())
}

pub fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(range: &str) -> Vec<u128> {
        let range: IpNet = range.parse().unwrap();
        let mut taken = Allocated::default();
        let mut order = Vec::new();
        while let Some(address) = free_address(&taken, &[range]) {
            assert!(!taken.contains(number(address)));
            taken.insert(number(address));
            order.push(number(address) - number(range.network()));
        }
        order
    }

    #[test]
    fn the_static_band_goes_last_and_the_dns_address_last_of_all() {
        for (range, count, dynamic) in [
            ("10.0.0.0/28", 14, 0),
            ("10.0.0.0/24", 254, 238),
            ("10.0.0.0/22", 1022, 958),
            ("fd00::/120", 255, 239),
        ] {
            let order = fill(range);
            assert_eq!(order.len(), count, "{range}");
            let static_band = (count - dynamic) as u128;
            assert!(
                order[..dynamic].iter().all(|offset| *offset > static_band),
                "{range}"
            );
            assert_eq!(order.last(), Some(&10), "{range}");
        }
    }

    #[test]
    fn tiny_ranges_have_few_addresses_or_none() {
        assert_eq!(fill("10.0.0.0/30").len(), 2);
        assert_eq!(fill("10.0.0.0/31").len(), 0);
        assert_eq!(fill("10.0.0.0/32").len(), 0);
    }

    #[test]
    fn the_last_free_address_of_a_full_slash_12_is_found() {
        let range: IpNet = "10.96.0.0/12".parse().unwrap();
        let last: IpAddr = "10.101.7.9".parse().unwrap();
        let mut taken = Allocated::default();
        for n in usable(range).filter(|n| *n != number(last)) {
            taken.insert(n);
        }
        assert_eq!(free_address(&taken, &[range]), Some(last));
    }
}
