//! Names and messages as they are on the wire.

use std::io;

use hickory_proto::rr::Name;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const PORT: u16 = 53;
pub const MAX_QUERY_BYTES: usize = 4096;
/// The most that a UDP client without EDNS accepts.
pub const PLAIN_UDP_BYTES: u16 = 512;
/// With its headers, this fits IPv6's minimum MTU, so it is never fragmented.
pub const EDNS_BYTES: u16 = 1232;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

/// Takes a name without a final dot.
pub fn name_of(text: &str) -> Name {
    Name::from_labels(text.split('.').map(str::as_bytes)).unwrap_or_else(|_| Name::root())
}

/// What `text_of` writes for a byte that is unprintable, or a dot inside a label.
const REPLACEMENT: char = '?';

/// The name in lower case and without a final dot.
pub fn text_of(name: &Name) -> String {
    let mut text = String::with_capacity(name.len());
    for label in name.iter() {
        text.extend(label.iter().map(|byte| {
            if byte.is_ascii_graphic() && *byte != b'.' {
                char::from(byte.to_ascii_lowercase())
            } else {
                REPLACEMENT
            }
        }));
        text.push('.');
    }
    text.pop();
    text
}

/// Over TCP, each message follows its length in two bytes.
pub async fn read_framed(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .await
}
