//! What both programs begin with: from a packet to its flow, and to that flow's slot in the cache.
//!
//! `R6` is the packet's `__sk_buff` throughout, and `R7` this CPU's cache. After `find_slot`, `R8`
//! is the length that each of the packet's segments has on the wire, and `R9` is the slot.

use marline_netlink::bpf::Operation::{Add, And, Multiply, Or, ShiftRight, Subtract, Xor};
use marline_netlink::bpf::Register::{Frame, R0, R1, R2, R3, R6, R7, R8, R9};
use marline_netlink::bpf::Test::{Above, Differs, Equals, HasAnyOf};
use marline_netlink::bpf::Width::{U8, U16, U32, U64};
use marline_netlink::bpf::{Code, Helper, Label, Map, Place, Width};

/// Where a program leaves the packet alone.
pub const PASS: Label = "pass";

/// Fields of `__sk_buff`.
pub mod packet {
    use super::{Place, R6, U32};

    pub const LENGTH: Place = Place(U32, R6, 0);
    /// 0 if the frame is addressed to this host.
    pub const RECIPIENT: Place = Place(U32, R6, 4);
    pub const MARK: Place = Place(U32, R6, 8);
    pub const ETHER_TYPE: Place = Place(U32, R6, 16);
    pub const HAS_VLAN_TAG: Place = Place(U32, R6, 20);
    pub const PRIORITY: Place = Place(U32, R6, 32);
    pub const INPUT_LINK: Place = Place(U32, R6, 36);
    pub const LINK: Place = Place(U32, R6, 40);
    pub const START: Place = Place(U32, R6, 76);
    pub const END: Place = Place(U32, R6, 80);
    /// Each segment's payload, if the packet stands for several. Otherwise 0.
    pub const SEGMENT: Place = Place(U32, R6, 176);
}

/// One direction of a connection, as it arrives. It is on the stack.
pub mod flow {
    use super::{Frame, Place, U32, U64};

    pub const LEN: i16 = 48;
    /// Both addresses take 16 bytes, with IPv4 mapped into IPv6.
    pub const SOURCE: i16 = -48;
    pub const DESTINATION: i16 = -32;
    pub const PORTS: Place = Place(U32, Frame, -16);
    pub const INPUT_LINK: Place = Place(U32, Frame, -12);
    /// The header's first word, with only the IP version, the DSCP and the flow label left.
    pub const CLASS: Place = Place(U32, Frame, -8);
    pub const HOPS: Place = Place(U32, Frame, -4);

    pub const HASH: Place = Place(U64, Frame, -56);
    /// The sequence number plus the acknowledged one, which grows by each byte sent either way.
    pub const POSITION: Place = Place(U32, Frame, -60);
    /// The stack is free below this.
    pub const BELOW: i16 = -64;
}

/// A slot starts with its flow.
pub mod slot {
    use super::{Place, R9, U32, U64, flow};

    /// When its period ends, in nanoseconds since boot.
    pub const UNTIL: Place = Place(U64, R9, flow::LEN);
    /// The position from which the flow counts as busy in this period.
    pub const BUSY_FROM: Place = Place(U32, R9, flow::LEN + 8);
    /// Where the kernel sent the flow in this period, or 0.
    pub const OUTPUT_LINK: Place = Place(U32, R9, flow::LEN + 12);
    /// The length of a segment that went through whole.
    pub const FITS: Place = Place(U32, R9, flow::LEN + 16);
    /// The offset of the two MAC addresses that the kernel gave it.
    pub const MACS: i16 = flow::LEN + 20;
    pub const LEN: i32 = flow::LEN as i32 + 32;
}

/// The hash of the packet that is on the ordinary way now, if it is one to learn from. Otherwise 0.
pub const WATCHED: Place = Place(U64, R7, 0);
const FIRST_SLOT: i32 = 8;
const SLOT_BITS: i32 = 8;
pub const CACHE_LEN: usize = (FIRST_SLOT + (slot::LEN << SLOT_BITS)) as usize;

pub const ETHERNET_LEN: i16 = 14;
pub const IPV4: i32 = 0x0800u16.to_be() as i32;
const IPV6: i32 = 0x86ddu16.to_be() as i32;
pub const TCP: i32 = 6;
/// Offsets in the frame.
pub const IPV4_HOPS: i16 = ETHERNET_LEN + 8;
pub const IPV6_HOPS: i16 = ETHERNET_LEN + 7;

pub fn find_cache(code: &mut Code, cache: &Map) {
    let key = Place(U32, Frame, -4);
    code.set(R6, R1).store(key, 0);
    code.set_map(R1, cache).point_at(R2, key);
    code.call(Helper::MapLookupElem);
    code.jump_if(R0, Equals, 0, PASS).set(R7, R0);
}

/// Points `R2` at the frame, unless fewer than `length` bytes are in its first buffer.
pub fn find_frame(code: &mut Code, length: i16) {
    code.load(R2, packet::START).load(R3, packet::END);
    code.point_at(R1, Place(U8, R2, length));
    code.jump_if(R1, Above, R3, PASS);
}

/// Passes all but the plain segments of an open TCP connection. `hops_taken` is how many of the
/// packet's hops this node has used up.
pub fn find_slot(code: &mut Code, hops_taken: i32) {
    code.load(R1, packet::RECIPIENT);
    for field in [packet::HAS_VLAN_TAG, packet::MARK, packet::PRIORITY] {
        code.load(R2, field).compute(R1, Or, R2);
    }
    code.jump_if(R1, Differs, 0, PASS);
    code.load(R1, packet::ETHER_TYPE);
    code.jump_if(R1, Equals, IPV4, "ipv4");
    code.jump_if(R1, Differs, IPV6, PASS);
    read_ipv6(code);
    code.jump("read").label("ipv4");
    read_ipv4(code);
    code.label("read");
    code.compute(R0, Add, hops_taken).store(flow::HOPS, R0);
    code.copy(packet::INPUT_LINK, flow::INPUT_LINK);

    code.set_wide(R2, 0x9e37_79b9_7f4a_7c15).set(R9, 0);
    for offset in [flow::SOURCE + 8, flow::DESTINATION + 8, flow::PORTS.2] {
        code.load(R1, Place(U64, Frame, offset));
        code.compute(R9, Xor, R1).compute(R9, Multiply, R2);
    }
    code.compute(R9, Or, 1).store(flow::HASH, R9);
    code.compute(R9, ShiftRight, 64 - SLOT_BITS);
    // The two directions of a connection would keep taking one slot from each other.
    code.load(R1, Place(U16, Frame, flow::PORTS.2));
    code.load(R2, Place(U16, Frame, flow::PORTS.2 + 2));
    code.compute(R1, Subtract, R2).compute(R1, ShiftRight, 63);
    code.compute(R9, And, !1).compute(R9, Or, R1);
    code.compute(R9, Multiply, slot::LEN);
    code.compute(R9, Add, FIRST_SLOT).compute(R9, Add, R7);
}

fn header(width: Width, offset: i16) -> Place {
    Place(width, R2, ETHERNET_LEN + offset)
}

/// Like `read_ipv6`, it leaves the hop count in `R0`.
fn read_ipv4(code: &mut Code) {
    const WITHOUT_OPTIONS: i32 = 0x45;
    const FRAGMENT: i32 = 0x3fffu16.to_be() as i32;
    find_frame(code, ETHERNET_LEN + 20 + 20);
    code.load(R1, header(U8, 0));
    code.jump_if(R1, Differs, WITHOUT_OPTIONS, PASS);
    code.load(R1, header(U16, 6));
    code.jump_if(R1, HasAnyOf, FRAGMENT, PASS);
    code.load(R1, header(U8, 9)).jump_if(R1, Differs, TCP, PASS);
    read_tcp(code, 20, "ipv4 measured");
    for (from, to) in [(12, flow::SOURCE), (16, flow::DESTINATION)] {
        code.store(Place(U64, Frame, to), 0);
        code.store(Place(U32, Frame, to + 8), 0xffffi32.to_be());
        code.copy(header(U32, from), Place(U32, Frame, to + 12));
    }
    read_class(code, 0xfffc_0000);
    code.load(R0, Place(U8, R2, IPV4_HOPS));
}

fn read_ipv6(code: &mut Code) {
    find_frame(code, ETHERNET_LEN + 40 + 20);
    code.load(R1, header(U8, 6)).jump_if(R1, Differs, TCP, PASS);
    read_tcp(code, 40, "ipv6 measured");
    for offset in (0..32).step_by(4) {
        let to = Place(U32, Frame, flow::SOURCE + offset);
        code.copy(header(U32, 8 + offset), to);
    }
    read_class(code, 0xffcf_ffff);
    code.load(R0, Place(U8, R2, IPV6_HOPS));
}

/// `kept` leaves out the congestion bits, which differ from packet to packet.
fn read_class(code: &mut Code, kept: u32) {
    code.load(R1, header(U32, 0));
    code.compute(R1, And, kept.to_be() as i32);
    code.store(flow::CLASS, R1);
}

fn read_tcp(code: &mut Code, start: i16, measured: Label) {
    const ACK: i32 = 0x10;
    const RST_SYN_FIN: i32 = 0x07;
    code.load(R1, header(U8, start + 13));
    code.compute(R1, And, ACK | RST_SYN_FIN);
    code.jump_if(R1, Differs, ACK, PASS);
    code.copy(header(U32, start), flow::PORTS);
    code.load(R0, header(U32, start + 4)).reorder_bytes(R0);
    code.load(R1, header(U32, start + 8)).reorder_bytes(R1);
    code.compute(R0, Add, R1).store(flow::POSITION, R0);

    code.load(R8, packet::LENGTH);
    code.compute(R8, Subtract, i32::from(ETHERNET_LEN));
    code.load(R1, packet::SEGMENT)
        .jump_if(R1, Equals, 0, measured);
    code.load(R8, header(U8, start + 12));
    code.compute(R8, ShiftRight, 4).compute(R8, Multiply, 4);
    code.compute(R8, Add, i32::from(start)).compute(R8, Add, R1);
    code.label(measured);
}

/// Each word of the flow, on the stack and in the slot.
pub fn words() -> impl Iterator<Item = (Place, Place)> {
    let word = |offset| {
        (
            Place(U64, Frame, offset - flow::LEN),
            Place(U64, R9, offset),
        )
    };
    (0..flow::LEN).step_by(8).map(word)
}

/// Jumps unless the slot is this flow's.
pub fn check_slot(code: &mut Code, otherwise: Label) {
    for (own, kept) in words() {
        code.load(R1, own).load(R2, kept);
        code.jump_if(R1, Differs, R2, otherwise);
    }
}
