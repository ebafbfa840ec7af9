//! The first packet of a connection, as a filter on one node sees it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use marline_model::net::Protocol;

/// The only bit of `ct status` that is known here.
pub const IPS_DST_NAT: u32 = 1 << 5;
/// The kernel's `NF_CT_STATE_BIT(IP_CT_NEW)`.
const NF_CT_STATE_NEW_BIT: u32 = 1 << 3;
const NF_CT_STATE_UNTRACKED_BIT: u32 = 1 << 6;
const IFNAMSIZ: usize = 16;

/// What a rule can test.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    InputLink,
    OutputLink,
    Source,
    Destination,
    Protocol,
    Port,
    /// Two words in the host's byte order: `ct state`, then `ct status`.
    Connection,
}

/// `None` is what is not known.
#[derive(Clone, Debug)]
pub struct Packet {
    /// Whether it passes the forward hook rather than input.
    pub forwarded: bool,
    pub input_link: Option<String>,
    pub output_link: Option<String>,
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
    /// Whether this node has changed its destination.
    pub dnat: bool,
    /// Whether conntrack sees it.
    pub tracked: bool,
}

impl Packet {
    /// A pod's query to the DNS server on its own node.
    pub fn dns_query(pod_link: &str, pod: IpAddr, server: IpAddr) -> Packet {
        Packet {
            forwarded: false,
            input_link: Some(pod_link.to_owned()),
            output_link: None,
            source: Some(pod),
            destination: server,
            protocol: Protocol::Udp,
            port: 53,
            dnat: false,
            tracked: false,
        }
    }

    /// What every node has to forward: a node port's traffic on its way to another node, and if
    /// the link of a pod is known, that pod's traffic both ways.
    pub fn everyday(uplink: &str, pod: IpAddr, pod_link: Option<&str>) -> Vec<Packet> {
        let stranger: IpAddr = match pod {
            IpAddr::V4(_) => Ipv4Addr::new(198, 51, 100, 77).into(),
            IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0x77, 0, 0, 0, 0, 1).into(),
        };
        let packet = |input: &str, output: &str, source, destination, dnat| Packet {
            forwarded: true,
            input_link: Some(input.to_owned()),
            output_link: Some(output.to_owned()),
            source: Some(source),
            destination,
            protocol: Protocol::Tcp,
            port: 443,
            dnat,
            tracked: true,
        };
        let mut all = vec![packet(uplink, uplink, stranger, pod, true)];
        if let Some(own) = pod_link {
            all.push(packet(own, uplink, pod, stranger, false));
            all.push(packet(uplink, own, pod, pod, false));
        }
        all
    }

    pub(super) fn bytes(&self, part: Part) -> Option<Vec<u8>> {
        let link = |name: &str| name.bytes().chain([0; IFNAMSIZ]).take(IFNAMSIZ).collect();
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        Some(match part {
            Part::InputLink => link(self.input_link.as_deref()?),
            Part::OutputLink if !self.forwarded => link(""),
            Part::OutputLink => link(self.output_link.as_deref()?),
            Part::Source => octets(self.source?),
            Part::Destination => octets(self.destination),
            Part::Protocol => vec![self.protocol.number()],
            Part::Port => self.port.to_be_bytes().to_vec(),
            Part::Connection => {
                let state = if self.tracked {
                    NF_CT_STATE_NEW_BIT
                } else {
                    NF_CT_STATE_UNTRACKED_BIT
                };
                let status = if self.dnat { IPS_DST_NAT } else { 0 };
                [state.to_ne_bytes(), status.to_ne_bytes()].concat()
            }
        })
    }
}
