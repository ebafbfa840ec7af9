//! One value for IPv4 and one for IPv6.

use std::net::IpAddr;

use marline_model::net::IpFamily;

pub struct PerFamily<T> {
    v4: T,
    v6: T,
}

impl<T> PerFamily<T> {
    pub fn new(make: fn(IpFamily) -> T) -> Self {
        PerFamily {
            v4: make(IpFamily::V4),
            v6: make(IpFamily::V6),
        }
    }

    /// The value for the family of `address`.
    pub fn of_mut(&mut self, address: IpAddr) -> &mut T {
        match IpFamily::of(address) {
            IpFamily::V4 => &mut self.v4,
            IpFamily::V6 => &mut self.v6,
        }
    }

    pub fn both(&self) -> [&T; 2] {
        [&self.v4, &self.v6]
    }

    pub fn both_mut(&mut self) -> [&mut T; 2] {
        [&mut self.v4, &mut self.v6]
    }
}
