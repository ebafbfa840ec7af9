//! The two programs. They decide nothing themselves: `learn` sees how the kernel forwarded one of a
//! flow's packets, and `forward` does the same with the flow's next ones, until the period ends.

use std::net::Ipv6Addr;
use std::time::Duration;

use ipnet::IpNet;
use marline_bpf::Alu::{Add, Rsh, Sub};
use marline_bpf::Jump::{Jeq, Jge, Jgt, Jlt, Jne, Jset};
use marline_bpf::Register::{R0, R1, R2, R3, R4, R5, R6, R8};
use marline_bpf::Width::{U8, U16, U32};
use marline_bpf::{
    Assembler, AttachType, BPF_F_RECOMPUTE_CSUM, Helper, Label, Map, Place, Program, TCX_DROP,
    TCX_NEXT, bpf_lpm_trie_key_hdr,
};
use marline_netlink::Error;

use super::headers::{ethernet, ipv4, ipv6};
use super::layout::{cache, skb, slot, stack};
use super::lookup::{FRAME, IP, PASS, check_slot, claim_slot, find_cache, find_frame, find_slot};

const FORWARD: &str = "marline_forward";
const LEARN: &str = "marline_learn";

/// How long a flow can outlast a change to a route, a neighbour or anyone's firewall.
const PERIOD: Duration = Duration::from_millis(100);
/// The kernel forwards this much of a flow in each period, so most connections never take the fast
/// path.
const BUSY_BYTES: i32 = 512 << 10;

/// nftables gives this priority to a packet whose way through the node says nothing about its
/// flow's, since the programs pass any packet with a priority. It is the tc class `6d6c:0` ("ml"),
/// which no qdisc is likely to have.
pub const DO_NOT_LEARN_PRIORITY: u32 = 0x6d6c_0000;

const DROP: Label = "drop";

pub struct Programs {
    forward: Program,
    learn: Program,
}

impl Programs {
    /// Loads both programs, with an empty cache of their own.
    pub fn load(pools: &[IpNet]) -> Result<Self, Error> {
        let cache = Map::per_cpu_array("marline_flows", cache::LEN)?;
        let pools = Map::lpm_trie("marline_pools", pools)?;
        Ok(Self {
            forward: Program::load(FORWARD, &forward(&cache))?,
            learn: Program::load(LEARN, &learn(&cache, &pools))?,
        })
    }

    pub fn attach(&self, link: u32) -> Result<(), Error> {
        self.forward.attach(link, AttachType::TcxIngress)?;
        self.learn.attach(link, AttachType::TcxEgress)
    }

    /// Returns whether the link had either program, from this agent or an earlier one.
    pub fn detach(link: u32) -> Result<bool, Error> {
        let had_forward = Program::detach(FORWARD, link, AttachType::TcxIngress)?;
        let had_learn = Program::detach(LEARN, link, AttachType::TcxEgress)?;
        Ok(had_forward || had_learn)
    }
}

/// Redirects a packet whose flow is learned. Otherwise it tells `learn` whether to watch for it.
fn forward(cache: &Map) -> Assembler {
    let mut code = Assembler::default();
    find_cache(&mut code, cache);
    code.store(cache::WATCHED, 0);
    find_slot(&mut code, 0);
    code.call(Helper::KtimeGetCoarseNs);
    code.load(R1, slot::UNTIL).jump_if(R0, Jge, R1, "claim");
    check_slot(&mut code, "collision");
    code.load(R1, slot::EGRESS_IFINDEX);
    code.jump_if(R1, Jeq, 0, "watch if busy");
    code.load(R1, slot::FITTING_LEN);
    code.jump_if(R8, Jgt, R1, "watch if busy");
    redirect(&mut code);

    // Another flow has the slot. Once learned, that flow keeps it until its period ends.
    code.label("collision");
    code.load(R1, slot::EGRESS_IFINDEX)
        .jump_if(R1, Jne, 0, PASS);

    // A new period starts. `R0` still has the time.
    code.label("claim");
    claim_slot(&mut code);
    code.alu(R0, Add, PERIOD.as_nanos() as i32);
    code.store(slot::UNTIL, R0);
    code.load(R1, stack::POSITION).alu(R1, Add, BUSY_BYTES);
    code.store(slot::BUSY_FROM, R1)
        .store(slot::EGRESS_IFINDEX, 0);

    // Positions wrap round, so the difference has its sign in bit 31.
    code.label("watch if busy");
    code.load(R1, stack::POSITION).load(R2, slot::BUSY_FROM);
    code.alu(R1, Sub, R2).alu(R1, Rsh, u32::BITS as i32 - 1);
    code.jump_if(R1, Jset, 1, PASS);
    code.copy(stack::HASH, cache::WATCHED);
    code.label(PASS).mov(R0, TCX_NEXT).exit();
    code
}

/// Does a router's work: lowers the TTL, sets the MAC addresses, and sends the packet.
fn redirect(code: &mut Assembler) {
    // IPv4's TTL, protocol and checksum are adjacent, so one call writes all three.
    const REWRITTEN_LEN: i16 = ipv4::SADDR - ipv4::TTL;
    let ttl = stack::scratch(REWRITTEN_LEN);
    let protocol = ttl.at(U8, ipv4::PROTOCOL - ipv4::TTL);
    let checksum = ttl.at(U16, ipv4::CHECK - ipv4::TTL);
    code.load(R1, stack::TTL).alu(R1, Sub, 1);
    code.store(ttl, R1);
    code.load(R1, skb::PROTOCOL);
    code.jump_if(R1, Jeq, ethernet::ETH_P_IP, "checksum");
    // IPv6 has no header checksum to cancel the change out, so `skb->csum` must be corrected.
    store_bytes(
        code,
        IP.at(U8, ipv6::HOP_LIMIT),
        ttl,
        1,
        BPF_F_RECOMPUTE_CSUM,
    );
    code.jump("macs");

    // The TTL is the upper byte of its 16-bit word, so the checksum rises by 0x0100, with an
    // end-around carry (RFC 1141).
    code.label("checksum");
    find_frame(code, ethernet::LEN + ipv4::LEN);
    code.copy(IP.at(U8, ipv4::PROTOCOL), protocol);
    code.load(R1, IP.at(U16, ipv4::CHECK));
    code.alu(R1, Add, i32::from(0x0100u16.to_be()));
    code.jump_if(R1, Jlt, i32::from(u16::MAX), "summed");
    code.alu(R1, Add, 1);
    code.label("summed").store(checksum, R1);
    store_bytes(code, IP.at(U8, ipv4::TTL), ttl, REWRITTEN_LEN, 0);

    code.label("macs");
    let addresses = FRAME.at(U8, ethernet::ADDRESSES);
    store_bytes(code, addresses, slot::MACS, ethernet::ADDRESSES_LEN, 0);
    code.load(R1, slot::EGRESS_IFINDEX).mov(R2, 0);
    code.call(Helper::Redirect).exit();
    code.label(DROP).mov(R0, TCX_DROP).exit();
}

/// Writes to the frame through a helper. For a program that writes to it directly, the kernel
/// makes every packet on the link writable first.
fn store_bytes(code: &mut Assembler, in_frame: Place, from: Place, length: i16, flags: i32) {
    code.mov(R1, R6).mov(R2, i32::from(in_frame.offset));
    code.point_at(R3, from).mov(R4, i32::from(length));
    code.mov(R5, flags).call(Helper::SkbStoreBytes);
    code.jump_if(R0, Jne, 0, DROP);
}

/// Records the link and MAC addresses that the kernel chose for the watched packet. Nothing is
/// learned from one that was translated, marked, given a priority or segmented on the way.
fn learn(cache: &Map, pools: &Map) -> Assembler {
    let mut code = Assembler::default();
    find_cache(&mut code, cache);
    code.load(R1, cache::WATCHED).jump_if(R1, Jeq, 0, PASS);
    find_slot(&mut code, 1);
    code.load(R1, cache::WATCHED).load(R2, stack::HASH);
    code.jump_if(R1, Jne, R2, PASS).store(cache::WATCHED, 0);
    check_slot(&mut code, PASS);
    pass_unless_in_pools(&mut code, stack::SOURCE, pools);
    pass_unless_in_pools(&mut code, stack::DESTINATION, pools);

    find_frame(&mut code, ethernet::ADDRESSES_LEN);
    for offset in (0..ethernet::ADDRESSES_LEN).step_by(size_of::<u16>()) {
        let from = FRAME.at(U16, ethernet::ADDRESSES + offset);
        code.copy(from, slot::MACS.at(U16, offset));
    }
    code.store(slot::FITTING_LEN, R8);
    code.copy(skb::IFINDEX, slot::EGRESS_IFINDEX);
    code.label(PASS).mov(R0, TCX_NEXT).exit();
    code
}

fn pass_unless_in_pools(code: &mut Assembler, address: Place, pools: &Map) {
    const HEADER_LEN: i16 = size_of::<bpf_lpm_trie_key_hdr>() as i16;
    let key = stack::scratch(HEADER_LEN + ipv6::ADDRESS_LEN);
    code.store(key.at(U32, 0), Ipv6Addr::BITS as i32);
    for offset in (0..ipv6::ADDRESS_LEN).step_by(size_of::<u32>()) {
        code.copy(address.at(U32, offset), key.at(U32, HEADER_LEN + offset));
    }
    code.load_map(R1, pools).point_at(R2, key);
    code.call(Helper::MapLookupElem).jump_if(R0, Jeq, 0, PASS);
}
