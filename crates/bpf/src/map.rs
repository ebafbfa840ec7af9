//! Maps: the memory that programs share and keep between packets.

use std::os::fd::OwnedFd;

use ipnet::{IpNet, Ipv6Net};
use marline_netlink::Error;

use crate::syscall::{bpf, bpf_open, descriptor, object_name, pointer};
use crate::uapi::constants::*;
use crate::uapi::structs::{bpf_attr_map_create, bpf_attr_map_elem, bpf_lpm_trie_key_hdr};

/// The prefix length of `::ffff:0:0/96`, where IPv4 addresses are mapped.
const MAPPED_PREFIX_LEN: u8 = 96;

pub struct Map {
    pub(crate) fd: OwnedFd,
}

#[repr(C)]
struct LpmKey {
    header: bpf_lpm_trie_key_hdr,
    address: [u8; 16],
}

impl LpmKey {
    fn new(range: IpNet) -> Self {
        let range = match range {
            IpNet::V4(v4) => Ipv6Net::new_assert(
                v4.addr().to_ipv6_mapped(),
                MAPPED_PREFIX_LEN + v4.prefix_len(),
            ),
            IpNet::V6(v6) => v6,
        };
        Self {
            header: bpf_lpm_trie_key_hdr {
                prefixlen: range.prefix_len().into(),
            },
            address: range.addr().octets(),
        }
    }
}

impl Map {
    fn create(name: &str, mut attr: bpf_attr_map_create) -> Result<Map, Error> {
        attr.map_name = object_name(name);
        // SAFETY: the request has no pointer.
        let created = unsafe { bpf_open(BPF_MAP_CREATE, attr) };
        created
            .map(|fd| Map { fd })
            .map_err(|errno| Error::from(errno).during(format_args!("create eBPF map {name}")))
    }

    /// Zeroed memory of which each CPU has its own, under the 32-bit key 0. At most 32 KiB.
    pub fn per_cpu_array(name: &str, length: usize) -> Result<Map, Error> {
        let attr = bpf_attr_map_create {
            map_type: BPF_MAP_TYPE_PERCPU_ARRAY,
            key_size: size_of::<u32>() as u32,
            value_size: length as u32,
            max_entries: 1,
            ..Default::default()
        };
        Map::create(name, attr)
    }

    /// A set of ranges. To look an address up, a program gives a `bpf_lpm_trie_key_hdr` with the
    /// prefix length 128, followed by the IPv6 or IPv4-mapped address.
    pub fn lpm_trie(name: &str, ranges: &[IpNet]) -> Result<Map, Error> {
        // Only the keys matter, but the kernel allows no empty value.
        let value = 0u8;
        let attr = bpf_attr_map_create {
            map_type: BPF_MAP_TYPE_LPM_TRIE,
            key_size: size_of::<LpmKey>() as u32,
            value_size: size_of_val(&value) as u32,
            max_entries: ranges.len().max(1) as u32,
            map_flags: BPF_F_NO_PREALLOC,
            ..Default::default()
        };
        let map = Map::create(name, attr)?;
        for range in ranges {
            let key = LpmKey::new(*range);
            let mut attr = bpf_attr_map_elem {
                map_fd: descriptor(&map.fd),
                key: pointer(&raw const key),
                value: pointer(&raw const value),
                ..Default::default()
            };
            // SAFETY: the kernel reads a key and a value of the sizes that the map was made with.
            unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut attr) }.map_err(|errno| {
                Error::from(errno).during(format_args!("add {range} to eBPF map {name}"))
            })?;
        }
        Ok(map)
    }
}
