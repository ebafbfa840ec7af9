//! The keys of set elements that several tables use.

use std::net::IpAddr;

use marline_model::net::Protocol;
use marline_model::services::Frontend;
use marline_netlink::nftables::{Datum, DatumReader, Field};

/// The fields of a packet that match a [`frontend_key`].
pub const FRONTEND: &[Field] = &[Field::Destination, Field::Protocol, Field::Port];
/// The fields of a packet that match a [`hairpin_key`].
pub const SOURCE_AND_DESTINATION: &[Field] = &[Field::Source, Field::Destination];

pub fn address_key(address: IpAddr) -> Datum {
    Datum::default().address(address)
}

/// Matches a packet that DNAT has sent back to its own sender. nftables cannot compare two fields
/// of a packet, so a set holds each such address twice over.
pub fn hairpin_key(address: IpAddr) -> Datum {
    address_key(address).address(address)
}

pub fn frontend_key(frontend: &Frontend) -> Datum {
    address_key(frontend.address)
        .protocol(frontend.protocol.number())
        .port(frontend.port)
}

pub fn read_frontend(mut key: DatumReader) -> Option<Frontend> {
    Some(Frontend {
        address: key.address()?,
        protocol: Protocol::from_number(key.protocol()?)?,
        port: key.port()?,
    })
}
