//! Single packets in the midst of a busy flow, written by hand.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::traffic::count;
use marline_testbed::{Run, World, eventually};
use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::links::await_links;
use crate::services::DUAL_STACK;

tests! { "root curl" => [only_a_flows_own_plain_segments_skip] }

const ROUNDS: u64 = 20;
const PLAIN_IN_A_ROUND: u64 = 30;
const ACK: u8 = 0x10;

/// A TCP segment to port 2000.
#[derive(Clone, Copy)]
struct Packet {
    port: u16,
    sequence: u32,
    /// In the window field, for the counters.
    tag: u8,
    flags: u8,
    hops: u8,
    payload: usize,
    /// The IP protocol number, which a test may set to another than TCP's.
    protocol: u8,
    damaged: bool,
}

const PLAIN: Packet = Packet {
    port: 0,
    sequence: 0,
    tag: 100,
    flags: ACK,
    hops: 64,
    payload: 100,
    protocol: 6,
    damaged: false,
};

impl Packet {
    /// The kernel fills in the length and checksum of IPv4.
    fn bytes(&self, from: IpAddr, to: IpAddr) -> Vec<u8> {
        let [high, low] = (20 + self.payload as u16).to_be_bytes();
        let (start, addresses) = match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => (
                vec![0x45, 0, 0, 0, 0, 0, 0x40, 0, self.hops, self.protocol, 0, 0],
                [from.octets(), to.octets()].concat(),
            ),
            (IpAddr::V6(from), IpAddr::V6(to)) => (
                vec![0x60, 0, 0, 0, high, low, self.protocol, self.hops],
                [from.octets(), to.octets()].concat(),
            ),
            _ => panic!("{from} and {to} are of two families"),
        };
        let mut segment = [self.port, 2000].map(u16::to_be_bytes).concat();
        segment.extend(self.sequence.to_be_bytes());
        segment.extend([0, 0, 0, 1, 0x50, self.flags, 0, self.tag]);
        segment.resize(20 + self.payload, 0);
        let summed = [&addresses[..], &[0, 6, high, low], &segment].concat();
        let words = summed
            .chunks(2)
            .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]));
        let checksum = 0xffff - (words.sum::<u32>() + u32::from(self.damaged)) % 0xffff;
        segment[16..18].copy_from_slice(&(checksum as u16).to_be_bytes());
        [start, addresses, segment].concat()
    }
}

fn raw_socket(pod: &Pod, like: IpAddr) -> OwnedFd {
    let family = if like.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let open = || rustix::net::socket(family, SocketType::RAW, Some(ipproto::RAW));
    pod.namespace.run(open).unwrap().unwrap()
}

fn only_a_flows_own_plain_segments_skip(world: &World) {
    let cluster = Cluster::start(world, 1, DUAL_STACK);
    let [a, b, forger] = ["a", "b", "forger"].map(|name| cluster.pod(0, name, ""));
    let link = format!("$(ip -o route get {} | cut -d' ' -f3)", b.ip());
    cluster.sh(0, &format!("ip link set {link} mtu 1300"));
    // Without an answer the sender learns no smaller MTU, and gets no resets.
    let deaf = "nft 'add table inet deaf { chain c { type filter hook prerouting priority 0; \
                icmpv6 type < 128 drop; meta l4proto { icmp, tcp } drop; }; }'";
    for pod in [&a, &b] {
        world.shell(pod, deaf).ok();
    }
    await_links(&cluster, 0, 4);
    // Each CPU has a cache of its own.
    let mut cpu = CpuSet::new();
    cpu.set(sched_getcpu());
    sched_setaffinity(None, &cpu).unwrap();

    let with = |change: fn(&mut Packet)| {
        let mut packet = PLAIN;
        change(&mut packet);
        packet
    };
    let odd = [
        ("SYN", &a, with(|it| it.flags |= 2)),
        ("FIN", &a, with(|it| it.flags |= 1)),
        ("RST", &a, with(|it| it.flags |= 4)),
        ("no ACK", &a, with(|it| it.flags = 0)),
        ("its last hop", &a, with(|it| it.hops = 1)),
        ("too large", &a, with(|it| it.payload = 1300)),
        ("not TCP", &a, with(|it| it.protocol = 253)),
        ("forged", &forger, PLAIN),
    ];
    for (from, to) in a.addresses.iter().zip(&b.addresses) {
        odd_packets_reach_netfilter(&cluster, &a, *from, *to, &odd);
    }
}

/// Counts the packets with this tag, in the family of `like`, that the node's netfilter sees.
fn count_tagged(cluster: &Cluster, like: IpAddr, tag: u8) -> impl Fn() -> u64 + use<> {
    let (family, offset) = if like.is_ipv4() {
        ("ipv4", 34)
    } else {
        ("ipv6", 54)
    };
    let rule = format!("meta nfproto {family} @nh,{},16 {tag}", 8 * offset);
    count(cluster.world, &cluster.nodes[0], "prerouting", &rule)
}

/// Each of `odd` has a name, a sender and a packet. It is sent amid a flow of `owner`'s.
fn odd_packets_reach_netfilter(
    cluster: &Cluster,
    owner: &Pod,
    from: IpAddr,
    to: IpAddr,
    odd: &[(&str, &Pod, Packet)],
) {
    let send = |socket: &OwnedFd, packet: Packet| {
        let target = std::net::SocketAddr::new(to, 0);
        rustix::net::sendto(socket, &packet.bytes(from, to), SendFlags::empty(), &target).unwrap();
    };
    let own = raw_socket(owner, from);
    let plain_seen = count_tagged(cluster, from, PLAIN.tag);
    // Returns how many of the plain packets netfilter saw. Their sequence numbers are far apart, so
    // that the flow looks busy.
    let mut sequence = 0u32;
    let mut flood = |plain: Packet, socket: &OwnedFd, odd: Packet| {
        let before = plain_seen();
        for _ in 0..ROUNDS {
            for _ in 0..PLAIN_IN_A_ROUND {
                sequence = sequence.wrapping_add(64 << 10);
                send(&own, Packet { sequence, ..plain });
            }
            send(
                socket,
                Packet {
                    sequence,
                    port: plain.port,
                    ..odd
                },
            );
        }
        plain_seen() - before
    };
    for (tag, &(name, sender, packet)) in (101..).zip(odd) {
        let seen = count_tagged(cluster, from, tag);
        let (socket, mut sent) = (raw_socket(sender, from), 0);
        let plain = Packet {
            port: tag.into(),
            ..PLAIN
        };
        eventually((name, true), || {
            sent += ROUNDS;
            (
                name,
                flood(plain, &socket, Packet { tag, ..packet }) < ROUNDS * PLAIN_IN_A_ROUND / 2,
            )
        });
        eventually((name, from, sent), || (name, from, seen()));
    }

    // conntrack finds a packet with a bad checksum invalid, so it gets no NAT. The fast path must
    // learn nothing from it.
    let damaged = Packet {
        port: 99,
        damaged: true,
        ..PLAIN
    };
    let before = plain_seen();
    flood(damaged, &own, damaged);
    eventually(ROUNDS * (PLAIN_IN_A_ROUND + 1), || plain_seen() - before);
}
