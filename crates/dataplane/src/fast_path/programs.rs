//! The two programs. They decide nothing: one sees what the kernel did with a flow's packet, and
//! the other does the same with the flow's next packets, until the period ends.

use std::time::Duration;

use ipnet::IpNet;
use marline_netlink::Error;
use marline_netlink::bpf::Operation::{Add, ShiftRight, Subtract};
use marline_netlink::bpf::Register::{Frame, R0, R1, R2, R3, R4, R5, R6, R8, R9};
use marline_netlink::bpf::Test::{Above, AtLeast, Below, Differs, Equals, HasAnyOf};
use marline_netlink::bpf::Width::{U8, U16, U32};
use marline_netlink::bpf::{Code, Helper, Map, Place, Program, Side};

use super::cache::{
    CACHE_LEN, ETHERNET_LEN, IPV4, IPV4_HOPS, IPV6_HOPS, PASS, WATCHED, check_slot, find_cache,
    find_frame, find_slot, flow, packet, slot, words,
};

pub const NAMES: [(&str, Side); 2] = [
    ("marline_forward", Side::Arriving),
    ("marline_learn", Side::Leaving),
];

/// How long a flow can outlast a change to a route, a neighbour or anyone's firewall.
const PERIOD: Duration = Duration::from_millis(100);
/// So much of each period's traffic takes the ordinary way, which most connections thus never
/// leave.
const BUSY_BYTES: i32 = 512 << 10;

const MACS_LEN: i16 = 12;
/// Verdicts.
const NEXT: i32 = -1;
const DROP: i32 = 2;

/// In the order of `NAMES`, with an empty cache of their own.
pub fn load(pools: &[IpNet]) -> Result<[Program; 2], Error> {
    let cache = Map::for_each_cpu("marline_flows", CACHE_LEN)?;
    let pools = Map::of_ranges("marline_pools", pools)?;
    Ok([
        Program::load(NAMES[0].0, &forward(&cache))?,
        Program::load(NAMES[1].0, &learn(&cache, &pools))?,
    ])
}

fn forward(cache: &Map) -> Code {
    let mut code = Code::default();
    find_cache(&mut code, cache);
    code.store(WATCHED, 0);
    find_slot(&mut code, 0);
    code.call(Helper::KtimeGetCoarseNs);
    code.load(R1, slot::UNTIL).jump_if(R0, AtLeast, R1, "take");
    check_slot(&mut code, "contest");
    code.load(R1, slot::OUTPUT_LINK)
        .jump_if(R1, Equals, 0, "measure");
    code.load(R1, slot::FITS).jump_if(R8, Above, R1, "measure");
    send(&mut code);

    code.label("contest");
    code.load(R1, slot::OUTPUT_LINK)
        .jump_if(R1, Differs, 0, PASS);
    code.label("take");
    words().for_each(|(own, kept)| _ = code.copy(own, kept));
    code.compute(R0, Add, PERIOD.as_nanos() as i32);
    code.store(slot::UNTIL, R0);
    code.load(R1, flow::POSITION).compute(R1, Add, BUSY_BYTES);
    code.store(slot::BUSY_FROM, R1).store(slot::OUTPUT_LINK, 0);

    // Positions wrap round, so the difference has its sign in bit 31.
    code.label("measure");
    code.load(R1, flow::POSITION).load(R2, slot::BUSY_FROM);
    code.compute(R1, Subtract, R2).compute(R1, ShiftRight, 31);
    code.jump_if(R1, HasAnyOf, 1, PASS);
    code.copy(flow::HASH, WATCHED);
    code.label(PASS).set(R0, NEXT).exit();
    code
}

/// Does a router's work. A program that wrote to the frame directly would have the kernel make
/// every packet on the link writable first.
fn send(code: &mut Code) {
    const KEEP_SUM: i32 = 1;
    let [hops, protocol, checksum] = [(U8, -4), (U8, -3), (U16, -2)]
        .map(|(width, offset)| Place(width, Frame, flow::BELOW + offset));
    code.load(R1, flow::HOPS).compute(R1, Subtract, 1);
    code.store(hops, R1);
    code.load(R1, packet::ETHER_TYPE);
    code.jump_if(R1, Equals, IPV4, "checksum");
    // Nothing in IPv6's header makes up for the change in a sum that the NIC has taken.
    write(code, IPV6_HOPS, hops, 1, KEEP_SUM);
    code.jump("address");

    code.label("checksum");
    find_frame(code, ETHERNET_LEN + 20);
    code.copy(Place(U8, R2, IPV4_HOPS + 1), protocol);
    code.load(R1, Place(U16, R2, IPV4_HOPS + 2));
    code.compute(R1, Add, i32::from(0x0100u16.to_be()));
    code.jump_if(R1, Below, 0xffff, "summed")
        .compute(R1, Add, 1);
    code.label("summed").store(checksum, R1);
    write(code, IPV4_HOPS, hops, 4, 0);

    code.label("address");
    write(code, 0, Place(U8, R9, slot::MACS), MACS_LEN, 0);
    code.load(R1, slot::OUTPUT_LINK).set(R2, 0);
    code.call(Helper::Redirect).exit();
    code.label("drop").set(R0, DROP).exit();
}

fn write(code: &mut Code, offset: i16, from: Place, length: i16, flags: i32) {
    code.set(R1, R6).set(R2, i32::from(offset));
    code.point_at(R3, from).set(R4, i32::from(length));
    code.set(R5, flags).call(Helper::SkbStoreBytes);
    code.jump_if(R0, Differs, 0, "drop");
}

/// A packet that was translated, marked, given a priority or cut up on the way teaches nothing.
fn learn(cache: &Map, pools: &Map) -> Code {
    let mut code = Code::default();
    find_cache(&mut code, cache);
    code.load(R1, WATCHED).jump_if(R1, Equals, 0, PASS);
    find_slot(&mut code, 1);
    code.load(R1, WATCHED).load(R2, flow::HASH);
    code.jump_if(R1, Differs, R2, PASS).store(WATCHED, 0);
    check_slot(&mut code, PASS);

    let key = |offset: i16| Place(U32, Frame, flow::BELOW - 20 + offset);
    for address in [flow::SOURCE, flow::DESTINATION] {
        code.store(key(0), 128);
        for offset in (0..16).step_by(4) {
            code.copy(Place(U32, Frame, address + offset), key(4 + offset));
        }
        code.set_map(R1, pools).point_at(R2, key(0));
        code.call(Helper::MapLookupElem)
            .jump_if(R0, Equals, 0, PASS);
    }

    find_frame(&mut code, MACS_LEN);
    for offset in (0..MACS_LEN).step_by(2) {
        let to = Place(U16, R9, slot::MACS + offset);
        code.copy(Place(U16, R2, offset), to);
    }
    code.store(slot::FITS, R8);
    code.copy(packet::LINK, slot::OUTPUT_LINK);
    code.label(PASS).set(R0, NEXT).exit();
    code
}
