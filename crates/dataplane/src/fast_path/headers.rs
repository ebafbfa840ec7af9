//! The Ethernet, IP and TCP headers. Each module has the offsets of one header's fields.

pub const IPPROTO_TCP: i32 = 6;

pub mod ethernet {
    pub const LEN: i16 = 14;
    /// The destination and the source address, with which the header begins.
    pub const ADDRESSES: i16 = 0;
    pub const ADDRESSES_LEN: i16 = 12;

    /// EtherTypes, in network byte order as `__sk_buff.protocol` has them.
    pub const ETH_P_IP: i32 = 0x0800u16.to_be() as i32;
    pub const ETH_P_IPV6: i32 = 0x86ddu16.to_be() as i32;
}

pub mod ipv4 {
    /// Without options.
    pub const LEN: i16 = 20;
    pub const VERSION_IHL: i16 = 0;
    pub const FRAG_OFF: i16 = 6;
    pub const TTL: i16 = 8;
    pub const PROTOCOL: i16 = 9;
    pub const CHECK: i16 = 10;
    pub const SADDR: i16 = 12;
    pub const DADDR: i16 = 16;

    /// The first byte of a header without options: version 4, and five words long.
    pub const WITHOUT_OPTIONS: i32 = 0x45;
    /// In `FRAG_OFF`: the flag "more fragments", and the fragment's offset.
    pub const IP_MF: u16 = 0x2000;
    pub const IP_OFFSET: u16 = 0x1fff;
    /// The header's first word without ECN and the total length, which differ between packets.
    pub const CLASS_MASK: u32 = 0xfffc_0000;
}

pub mod ipv6 {
    pub const LEN: i16 = 40;
    pub const NEXTHDR: i16 = 6;
    pub const HOP_LIMIT: i16 = 7;
    /// The destination address follows the source at once.
    pub const SADDR: i16 = 8;
    pub const ADDRESS_LEN: i16 = 16;

    /// The header's first word without ECN, which differs between packets.
    pub const CLASS_MASK: u32 = 0xffcf_ffff;
    /// Where an IPv4-mapped address has `0000:ffff`, and where it has the IPv4 address.
    pub const MAPPED_MARKER: i16 = 8;
    pub const MAPPED_IPV4: i16 = 12;
}

pub mod tcp {
    /// Without options.
    pub const LEN: i16 = 20;
    /// The source port and then the destination port.
    pub const PORTS: i16 = 0;
    pub const SEQ: i16 = 4;
    pub const ACK_SEQ: i16 = 8;
    /// The upper four bits have the header's length in 32-bit words.
    pub const DOFF: i16 = 12;
    pub const FLAGS: i16 = 13;

    pub const TCPHDR_FIN: i32 = 0x01;
    pub const TCPHDR_SYN: i32 = 0x02;
    pub const TCPHDR_RST: i32 = 0x04;
    pub const TCPHDR_ACK: i32 = 0x10;
}
