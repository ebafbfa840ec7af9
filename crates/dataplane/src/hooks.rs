//! Where marline's chains sit among everyone else's, and what its tables have in common.

use std::net::IpAddr;

use marline_model::net::{IpFamily, Protocol};
pub use marline_model::net::{PODS_TABLE, POLICY_TABLE, SERVICES_TABLE, TABLES};
use marline_model::node::Hidden;
use marline_model::services::Frontend;
use marline_netlink::Family;
use marline_netlink::nftables::{Datum, DatumReader, Field, Hook, HookPoint, Rule, Verdict};

use crate::table::Table;

/// Before connection tracking.
pub const RAW: i32 = -300;
/// Ten before the usual place, so that another proxy's leftovers do not get the packet first.
pub const TRANSLATE_DESTINATION: i32 = -110;
pub const TRANSLATE_SOURCE: i32 = 90;
pub const FILTER: i32 = -10;

pub const INVALID: u32 = 0b1;
pub const UNTRACKED: u32 = 0b100_0000;
pub const ESTABLISHED_OR_RELATED: u32 = 0b110;
pub const FRONTEND: &[Field] = &[Field::Destination, Field::Protocol, Field::Port];

pub fn nat(point: HookPoint, priority: i32) -> Option<Hook> {
    Some(Hook {
        point,
        priority,
        nat: true,
    })
}

pub fn filter(point: HookPoint, priority: i32) -> Option<Hook> {
    Some(Hook {
        point,
        priority,
        nat: false,
    })
}

pub fn goto(chain: &str) -> Verdict {
    Verdict::Goto(chain.into())
}

pub fn jump(chain: &str) -> Verdict {
    Verdict::Jump(chain.into())
}

pub fn kernel_family(family: IpFamily) -> Family {
    match family {
        IpFamily::V4 => Family::V4,
        IpFamily::V6 => Family::V6,
    }
}

/// The place of an address's family in an array of both.
pub fn slot(address: IpAddr) -> usize {
    usize::from(address.is_ipv6())
}

pub fn key_of(address: IpAddr) -> Datum {
    Datum::default().address(address)
}

pub fn frontend_key(frontend: &Frontend) -> Datum {
    key_of(frontend.address)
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

pub fn skip_hidden(table: &Table, hidden: &[Hidden]) -> Vec<Rule> {
    let own = hidden
        .iter()
        .filter(|hidden| Family::of(hidden.address) == table.family);
    own.map(|hidden| {
        table
            .rule()
            .link_is(Field::InputLink, &hidden.link)
            .within(Field::Destination, hidden.address.into())
            .then(Verdict::Accept)
    })
    .collect()
}
