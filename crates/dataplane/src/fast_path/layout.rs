//! Where the programs find their data: in the packet's `__sk_buff`, on the stack, and in the cache.
//!
//! `R6` points at the `__sk_buff` throughout, and `R7` at this CPU's cache. After `find_slot`, `R8`
//! is the length that each of the packet's segments has on the wire, and `R9` points at the slot.

use std::mem::offset_of;

use marline_bpf::Register::{Fp, R6, R7, R9};
use marline_bpf::Width::{U8, U16, U32, U64};
use marline_bpf::{__sk_buff, Place, Width};

pub const SLOT_BITS: i32 = 8;

/// One direction of a connection, as it arrives.
#[repr(C)]
struct Flow {
    /// IPv4 addresses are mapped into IPv6.
    source: [u8; 16],
    destination: [u8; 16],
    source_port: u16,
    destination_port: u16,
    ingress_ifindex: u32,
    /// The IP header's first word, with only the version, the DSCP and the flow label left.
    class: u32,
    /// The TTL or hop limit.
    ttl: u32,
}

/// What is known of a flow in the present period.
#[repr(C)]
struct Slot {
    flow: Flow,
    /// When the period ends, in nanoseconds since boot.
    until: u64,
    /// The position from which the flow counts as busy.
    busy_from: u32,
    /// The link by which the kernel sent the flow, or 0 while that is not known.
    egress_ifindex: u32,
    /// The length of a segment that the kernel sent on whole, and that so fits the MTU.
    fitting_len: u32,
    /// The destination and source MAC addresses that the kernel gave the flow.
    macs: [u8; 12],
}

/// The value of the per-CPU map.
#[repr(C)]
struct Cache {
    /// The hash of the packet that the kernel is forwarding now, if it is one to learn from.
    /// Otherwise 0.
    watched: u64,
    slots: [Slot; 1 << SLOT_BITS],
}

/// The programs' stack, which ends at the frame pointer.
#[repr(C)]
struct Stack {
    /// Holds the arguments of one helper call at a time.
    scratch: [u8; 24],
    _pad: u32,
    /// The sequence number plus the acknowledged one, which grows by each byte sent either way.
    position: u32,
    hash: u64,
    flow: Flow,
}

pub const FLOW_LEN: i16 = size_of::<Flow>() as i16;

/// Fields of `__sk_buff`.
pub mod skb {
    use super::*;

    const fn field(offset: usize) -> Place {
        Place::new(U32, R6, offset as i16)
    }

    pub const LEN: Place = field(offset_of!(__sk_buff, len));
    /// `PACKET_HOST`, which is 0, if the frame is addressed to this host.
    pub const PKT_TYPE: Place = field(offset_of!(__sk_buff, pkt_type));
    pub const MARK: Place = field(offset_of!(__sk_buff, mark));
    pub const PROTOCOL: Place = field(offset_of!(__sk_buff, protocol));
    pub const VLAN_PRESENT: Place = field(offset_of!(__sk_buff, vlan_present));
    pub const PRIORITY: Place = field(offset_of!(__sk_buff, priority));
    pub const INGRESS_IFINDEX: Place = field(offset_of!(__sk_buff, ingress_ifindex));
    pub const IFINDEX: Place = field(offset_of!(__sk_buff, ifindex));
    pub const DATA: Place = field(offset_of!(__sk_buff, data));
    pub const DATA_END: Place = field(offset_of!(__sk_buff, data_end));
    /// Each segment's payload, if the packet stands for several. Otherwise 0.
    pub const GSO_SIZE: Place = field(offset_of!(__sk_buff, gso_size));
}

/// Fields of `Stack`, with those of its `Flow`.
pub mod stack {
    use super::*;

    const fn field(width: Width, offset: usize) -> Place {
        Place::new(width, Fp, offset as i16 - size_of::<Stack>() as i16)
    }

    pub const POSITION: Place = field(U32, offset_of!(Stack, position));
    pub const HASH: Place = field(U64, offset_of!(Stack, hash));
    pub const FLOW: Place = field(U8, offset_of!(Stack, flow));
    pub const SOURCE: Place = field(U8, offset_of!(Stack, flow.source));
    pub const DESTINATION: Place = field(U8, offset_of!(Stack, flow.destination));
    pub const SOURCE_PORT: Place = field(U16, offset_of!(Stack, flow.source_port));
    pub const DESTINATION_PORT: Place = field(U16, offset_of!(Stack, flow.destination_port));
    pub const INGRESS_IFINDEX: Place = field(U32, offset_of!(Stack, flow.ingress_ifindex));
    pub const CLASS: Place = field(U32, offset_of!(Stack, flow.class));
    pub const TTL: Place = field(U32, offset_of!(Stack, flow.ttl));

    /// The start of the last `length` bytes of the scratch space.
    pub const fn scratch(length: i16) -> Place {
        field(U8, offset_of!(Stack, _pad) - length as usize)
    }
}

/// Fields of `Slot`.
pub mod slot {
    use super::*;

    const fn field(width: Width, offset: usize) -> Place {
        Place::new(width, R9, offset as i16)
    }

    pub const LEN: i32 = size_of::<Slot>() as i32;
    pub const FLOW: Place = field(U8, offset_of!(Slot, flow));
    pub const UNTIL: Place = field(U64, offset_of!(Slot, until));
    pub const BUSY_FROM: Place = field(U32, offset_of!(Slot, busy_from));
    pub const EGRESS_IFINDEX: Place = field(U32, offset_of!(Slot, egress_ifindex));
    pub const FITTING_LEN: Place = field(U32, offset_of!(Slot, fitting_len));
    pub const MACS: Place = field(U8, offset_of!(Slot, macs));
}

/// Fields of `Cache`.
pub mod cache {
    use super::*;

    pub const LEN: usize = size_of::<Cache>();
    pub const WATCHED: Place = Place::new(U64, R7, offset_of!(Cache, watched) as i16);
    pub const SLOTS_OFFSET: i32 = offset_of!(Cache, slots) as i32;
}
