//! Addresses and ranges, which the API holds as strings.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

/// Kubernetes' older fields allow leading zeros, which do not mean octal.
fn without_leading_zeros(text: &str) -> String {
    const SEPARATORS: [char; 3] = ['.', ':', '/'];
    let parts = text.split_inclusive(SEPARATORS).map(|part| {
        let digits = part.trim_end_matches(SEPARATORS).len();
        let all_but_last = part.bytes().take(digits.saturating_sub(1));
        let zeros = all_but_last.take_while(|byte| *byte == b'0').count();
        &part[zeros..]
    });
    parts.collect()
}

/// To Kubernetes, `::ffff:10.0.0.0/104` is `10.0.0.0/8`. `None` for any other kind of text.
fn unmapped(text: &str) -> Option<String> {
    const MAPPED_PREFIX_LEN: u8 = 96;
    let ipv4 = |address: &str| address.parse::<Ipv6Addr>().ok()?.to_ipv4_mapped();
    let Some((address, length)) = text.split_once('/') else {
        return Some(ipv4(text)?.to_string());
    };
    let length = length.parse::<u8>().ok()?.checked_sub(MAPPED_PREFIX_LEN)?;
    Some(format!("{}/{length}", ipv4(address)?))
}

pub(super) fn parse<T: FromStr>(text: &str) -> Option<T> {
    if !text.contains(':')
        && let Ok(parsed) = text.parse()
    {
        return Some(parsed);
    }
    let plain = without_leading_zeros(text.trim());
    unmapped(&plain).unwrap_or(plain).parse().ok()
}

pub fn parse_address(text: &str) -> Option<IpAddr> {
    parse(text)
}

/// A malformed text is left out and named in `faults`.
pub fn parse_all<T: FromStr>(
    field: &str,
    texts: impl IntoIterator<Item = impl AsRef<str>>,
    faults: &mut Vec<String>,
) -> Vec<T> {
    let mut parsed = Vec::new();
    for text in texts {
        let text = text.as_ref();
        match parse(text) {
            Some(item) => parsed.push(item),
            None => faults.push(format!("{field}: {text:?} is malformed and is left out")),
        }
    }
    parsed
}
