//! Names and messages as they are on the wire.

use std::io;

use hickory_proto::op::{Edns, Message};
use hickory_proto::rr::Name;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const PORT: u16 = 53;
/// The most that a UDP client without EDNS accepts.
pub const PLAIN_UDP_BYTES: u16 = 512;
/// With its headers, this fits IPv6's minimum MTU, so it is never fragmented.
pub const EDNS_BYTES: u16 = 1232;

/// Takes a name without a final dot.
pub fn name_of(text: &str) -> Name {
    Name::from_labels(text.split('.').map(str::as_bytes)).unwrap_or_else(|_| Name::root())
}

/// What `text_of` writes for a byte that is unprintable, or a dot inside a label.
pub const REPLACEMENT: char = '?';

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

/// The OPT record that this server sends, in queries and in replies.
pub fn edns(dnssec_ok: bool) -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(EDNS_BYTES).set_dnssec_ok(dnssec_ok);
    edns
}

/// Leaves out what does not fit: first the additional section, which needs no TC bit, and then as
/// many answers as it must.
pub fn encode(mut reply: Message, max_bytes: usize) -> Vec<u8> {
    loop {
        let bytes = reply.to_vec().unwrap_or_default();
        if bytes.len() <= max_bytes || reply.all_sections().next().is_none() {
            return bytes;
        }
        if !reply.additionals.is_empty() {
            reply.additionals.clear();
            continue;
        }
        reply.metadata.truncation = true;
        reply.authorities.clear();
        let count = reply.answers.len();
        let likely_to_fit = count * max_bytes / bytes.len();
        reply
            .answers
            .truncate(likely_to_fit.min(count.saturating_sub(1)));
    }
}

/// Over TCP, each message follows its length in two bytes.
pub async fn read_framed(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .await
}
