//! The keys and values of set elements.

use std::net::{IpAddr, SocketAddr};

use smallvec::SmallVec;

use crate::uapi::nftables::NFT_REG32_SIZE;
use crate::{Family, message};

const WORD_LEN: usize = NFT_REG32_SIZE as usize;

/// A key or a value: fields in a row, each padded to whole 32-bit registers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Datum(SmallVec<[u8; 16]>);

impl Datum {
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    fn with(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self.0.resize(self.0.len().next_multiple_of(WORD_LEN), 0);
        self
    }

    pub fn address(self, address: IpAddr) -> Self {
        self.with(&message::octets(address))
    }

    pub fn protocol(self, number: u8) -> Self {
        self.with(&[number])
    }

    pub fn port(self, port: u16) -> Self {
        self.with(&port.to_be_bytes())
    }

    /// A key that is a port and nothing else has no padding.
    pub fn lone_port(port: u16) -> Self {
        Self::from_bytes(&port.to_be_bytes())
    }

    pub fn number(self, number: u32) -> Self {
        self.with(&number.to_ne_bytes())
    }

    /// Link names have at most 15 bytes.
    pub fn link(self, name: &str) -> Self {
        let mut bytes = [0; libc::IFNAMSIZ];
        let length = name.len().min(libc::IFNAMSIZ - 1);
        bytes[..length].copy_from_slice(&name.as_bytes()[..length]);
        self.with(&bytes)
    }

    /// An address and a port, as a DNAT map's value has them.
    pub fn target(target: SocketAddr) -> Self {
        Self::default().address(target.ip()).port(target.port())
    }

    /// The next value, read as one big-endian number. `None` after the last.
    pub(super) fn successor(&self) -> Option<Self> {
        let mut next = self.clone();
        let place = next.0.iter().rposition(|byte| *byte < u8::MAX)?;
        next.0[place] += 1;
        next.0[place + 1..].fill(0);
        Some(next)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn reader(&self, family: Family) -> DatumReader<'_> {
        DatumReader {
            rest: &self.0,
            family,
        }
    }
}

/// Takes a [`Datum`] apart, field by field.
pub struct DatumReader<'a> {
    rest: &'a [u8],
    family: Family,
}

impl DatumReader<'_> {
    fn word(&mut self) -> Option<[u8; WORD_LEN]> {
        message::array(self.rest.split_off(..WORD_LEN)?, 0)
    }

    pub fn address(&mut self) -> Option<IpAddr> {
        message::address(self.rest.split_off(..self.family.address_len())?)
    }

    pub fn protocol(&mut self) -> Option<u8> {
        self.word().map(|word| word[0])
    }

    pub fn port(&mut self) -> Option<u16> {
        self.word()
            .map(|word| u16::from_be_bytes([word[0], word[1]]))
    }

    pub fn number(&mut self) -> Option<u32> {
        self.word().map(u32::from_ne_bytes)
    }

    pub fn target(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address()?, self.port()?))
    }
}
