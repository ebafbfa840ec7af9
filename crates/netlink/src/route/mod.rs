//! Links, addresses, routes, rules and neighbours.

mod address;
mod link;
mod monitor;
mod neighbour;
mod qdisc;
mod table;

pub use address::Address;
pub use link::{Link, Mac, Vxlan};
pub use monitor::{Change, Monitor};
pub use neighbour::Neighbour;
pub use qdisc::LinkMonitor;
pub use table::{LOCAL_TABLE, MAIN_TABLE, NextHop, Route, SourceRule};

use crate::Error;
use crate::socket::Socket;

pub struct Routing(Socket);

impl Routing {
    pub fn open() -> Result<Self, Error> {
        Socket::open(None).map(Self)
    }
}
