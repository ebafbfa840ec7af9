//! Addresses and ranges, which the API holds as strings.

use std::net::IpAddr;
use std::str::FromStr;

/// Kubernetes' older fields allow leading zeros, which are decimal.
fn without_leading_zeros(text: &str) -> String {
    let parts = text.split_inclusive(['.', '/']).map(|part| {
        let digits = part.trim_end_matches(['.', '/']).len();
        let all_but_last = part.bytes().take(digits.saturating_sub(1));
        let zeros = all_but_last.take_while(|byte| *byte == b'0').count();
        &part[zeros..]
    });
    parts.collect()
}

fn parse<T: FromStr>(text: &str) -> Option<T> {
    text.parse()
        .or_else(|_| without_leading_zeros(text.trim()).parse())
        .ok()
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
