//! What both programs begin with: from a packet to its flow, and to that flow's slot in the cache.

use marline_bpf::Alu::{Add, And, Mul, Or, Rsh, Sub, Xor};
use marline_bpf::Jump::{Jeq, Jgt, Jne, Jset};
use marline_bpf::Register::{R0, R1, R2, R3, R6, R7, R8, R9};
use marline_bpf::Width::{U8, U16, U32, U64};
use marline_bpf::{Assembler, Helper, Label, Map, Place};

use super::headers::{IPPROTO_TCP, ethernet, ipv4, ipv6, tcp};
use super::layout::{FLOW_LEN, SLOT_BITS, cache, skb, slot, stack};

/// Where a program leaves the packet to the kernel.
pub const PASS: Label = "pass";

/// The start of the frame and of its IP header, after `find_frame`.
pub const FRAME: Place = Place::new(U8, R2, 0);
pub const IP: Place = FRAME.at(U8, ethernet::LEN);

/// 2^64 divided by the golden ratio, for Fibonacci hashing.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Sets `R6` and `R7`. It must come first, while `R1` still has the program's argument.
pub fn find_cache(code: &mut Assembler, cache: &Map) {
    // No flow is on the stack yet, so the key can borrow one of its fields.
    let key = stack::TTL;
    code.mov(R6, R1).store(key, 0);
    code.load_map(R1, cache).point_at(R2, key);
    code.call(Helper::MapLookupElem);
    code.jump_if(R0, Jeq, 0, PASS).mov(R7, R0);
}

/// Points `R2` at the frame. Passes a packet that has fewer than `length` bytes in its linear part.
pub fn find_frame(code: &mut Assembler, length: i16) {
    code.load(R2, skb::DATA).load(R3, skb::DATA_END);
    code.point_at(R1, FRAME.at(U8, length));
    code.jump_if(R1, Jgt, R3, PASS);
}

/// Puts the packet's flow on the stack and sets `R8` and `R9`. Passes all but the plain segments
/// of an open TCP connection. `hops_taken` is what this node has subtracted from the TTL so far.
pub fn find_slot(code: &mut Assembler, hops_taken: i32) {
    code.load(R1, skb::PKT_TYPE);
    for field in [skb::VLAN_PRESENT, skb::MARK, skb::PRIORITY] {
        code.load(R2, field).alu(R1, Or, R2);
    }
    code.jump_if(R1, Jne, 0, PASS);
    code.load(R1, skb::PROTOCOL);
    code.jump_if(R1, Jeq, ethernet::ETH_P_IP, "ipv4");
    code.jump_if(R1, Jne, ethernet::ETH_P_IPV6, PASS);
    read_ipv6(code);
    code.jump("read").label("ipv4");
    read_ipv4(code);
    code.label("read");
    code.alu(R0, Add, hops_taken).store(stack::TTL, R0);
    code.copy(skb::INGRESS_IFINDEX, stack::INGRESS_IFINDEX);
    hash_to_slot(code);
}

fn hash_to_slot(code: &mut Assembler) {
    let low_half = |address: Place| address.at(U64, ipv6::ADDRESS_LEN / 2);
    let ports_and_link = stack::SOURCE_PORT.at(U64, 0);
    code.load_imm64(R2, HASH_MULTIPLIER).mov(R9, 0);
    for word in [
        low_half(stack::SOURCE),
        low_half(stack::DESTINATION),
        ports_and_link,
    ] {
        code.load(R1, word).alu(R9, Xor, R1).alu(R9, Mul, R2);
    }
    // A hash is never 0, since that means "none" in `cache::WATCHED`.
    code.alu(R9, Or, 1).store(stack::HASH, R9);
    code.alu(R9, Rsh, u64::BITS as i32 - SLOT_BITS);
    // The index's lowest bit says which port is the lower. Otherwise the two directions of a
    // connection could share a slot, and would keep taking it from each other.
    code.load(R1, stack::SOURCE_PORT);
    code.load(R2, stack::DESTINATION_PORT);
    code.alu(R1, Sub, R2).alu(R1, Rsh, u64::BITS as i32 - 1);
    code.alu(R9, And, !1).alu(R9, Or, R1);
    code.alu(R9, Mul, slot::LEN);
    code.alu(R9, Add, cache::SLOTS_OFFSET).alu(R9, Add, R7);
}

/// Leaves the TTL in `R0`.
fn read_ipv4(code: &mut Assembler) {
    const IS_FRAGMENT: i32 = (ipv4::IP_MF | ipv4::IP_OFFSET).to_be() as i32;
    find_frame(code, ethernet::LEN + ipv4::LEN + tcp::LEN);
    code.load(R1, IP.at(U8, ipv4::VERSION_IHL));
    code.jump_if(R1, Jne, ipv4::WITHOUT_OPTIONS, PASS);
    code.load(R1, IP.at(U16, ipv4::FRAG_OFF));
    code.jump_if(R1, Jset, IS_FRAGMENT, PASS);
    code.load(R1, IP.at(U8, ipv4::PROTOCOL));
    code.jump_if(R1, Jne, IPPROTO_TCP, PASS);
    read_tcp(code, ipv4::LEN, "ipv4 measured");
    for (from, to) in [
        (ipv4::SADDR, stack::SOURCE),
        (ipv4::DADDR, stack::DESTINATION),
    ] {
        code.store(to.at(U64, 0), 0);
        code.store(to.at(U32, ipv6::MAPPED_MARKER), 0xffffi32.to_be());
        code.copy(IP.at(U32, from), to.at(U32, ipv6::MAPPED_IPV4));
    }
    read_class(code, ipv4::CLASS_MASK);
    code.load(R0, IP.at(U8, ipv4::TTL));
}

/// Leaves the hop limit in `R0`.
fn read_ipv6(code: &mut Assembler) {
    find_frame(code, ethernet::LEN + ipv6::LEN + tcp::LEN);
    code.load(R1, IP.at(U8, ipv6::NEXTHDR));
    code.jump_if(R1, Jne, IPPROTO_TCP, PASS);
    read_tcp(code, ipv6::LEN, "ipv6 measured");
    for offset in (0..2 * ipv6::ADDRESS_LEN).step_by(size_of::<u32>()) {
        let from = IP.at(U32, ipv6::SADDR + offset);
        code.copy(from, stack::SOURCE.at(U32, offset));
    }
    read_class(code, ipv6::CLASS_MASK);
    code.load(R0, IP.at(U8, ipv6::HOP_LIMIT));
}

fn read_class(code: &mut Assembler, mask: u32) {
    code.load(R1, IP.at(U32, 0));
    code.alu(R1, And, mask.to_be() as i32);
    code.store(stack::CLASS, R1);
}

/// Reads the ports and the position, and sets `R8`. `measured` is a label for its own use.
fn read_tcp(code: &mut Assembler, ip_header_len: i16, measured: Label) {
    use tcp::{TCPHDR_ACK, TCPHDR_FIN, TCPHDR_RST, TCPHDR_SYN};
    let header = IP.at(U8, ip_header_len);
    code.load(R1, header.at(U8, tcp::FLAGS));
    code.alu(R1, And, TCPHDR_ACK | TCPHDR_RST | TCPHDR_SYN | TCPHDR_FIN);
    code.jump_if(R1, Jne, TCPHDR_ACK, PASS);
    code.copy(header.at(U32, tcp::PORTS), stack::SOURCE_PORT.at(U32, 0));
    code.load(R0, header.at(U32, tcp::SEQ)).be32_to_cpu(R0);
    code.load(R1, header.at(U32, tcp::ACK_SEQ)).be32_to_cpu(R1);
    code.alu(R0, Add, R1).store(stack::POSITION, R0);

    code.load(R8, skb::LEN);
    code.alu(R8, Sub, i32::from(ethernet::LEN));
    code.load(R1, skb::GSO_SIZE).jump_if(R1, Jeq, 0, measured);
    // Each segment of a GSO packet has the TCP header, the IP header and `gso_size` bytes.
    code.load(R8, header.at(U8, tcp::DOFF));
    code.alu(R8, Rsh, 4).alu(R8, Mul, size_of::<u32>() as i32);
    code.alu(R8, Add, i32::from(ip_header_len)).alu(R8, Add, R1);
    code.label(measured);
}

/// The offsets of a flow's 64-bit words.
fn flow_words() -> impl Iterator<Item = i16> {
    (0..FLOW_LEN).step_by(size_of::<u64>())
}

/// Jumps to `otherwise` unless the slot holds the packet's flow.
pub fn check_slot(code: &mut Assembler, otherwise: Label) {
    for offset in flow_words() {
        code.load(R1, stack::FLOW.at(U64, offset));
        code.load(R2, slot::FLOW.at(U64, offset));
        code.jump_if(R1, Jne, R2, otherwise);
    }
}

/// Writes the packet's flow to the slot.
pub fn claim_slot(code: &mut Assembler) {
    for offset in flow_words() {
        code.copy(stack::FLOW.at(U64, offset), slot::FLOW.at(U64, offset));
    }
}
