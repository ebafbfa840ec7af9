//! From the paths that `-f` names to YAML documents.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use marline_yaml::{Document, Limits, YamlError};
use serde::de::IgnoredAny;

use super::error::{ManifestError, error_in};

const MAX_FILE_BYTES: u64 = 32 << 20;
/// The path that stands for standard input.
pub const STDIN: &str = "-";

/// A folder stands for the YAML and JSON files directly in it.
pub fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if path == STDIN || !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    if path.join("Chart.yaml").exists() {
        return Err(io::Error::other(
            "this is a Helm chart; render it with `helm template`",
        ));
    }
    let mut files = fs::read_dir(path)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    let is_manifest = |ending: &_| ["yaml", "yml", "json"].iter().any(|known| ending == *known);
    files.retain(|file| file.extension().is_some_and(is_manifest) && !file.is_dir());
    files.sort();
    Ok(files)
}

pub fn documents_in(file: &Path) -> Result<Vec<Document>, ManifestError> {
    let text = separate_json_values(read_text(file)?);
    marline_yaml::parse_with_repeats(&text, Limits::FILE).map_err(|YamlError { line, cause }| {
        error_in(
            file,
            Some(line),
            format_args!("{cause}{}", hint(&text, line)),
        )
    })
}

/// For the causes that the parser's own words do not give away. It may notice one a line late.
fn hint(text: &str, line: u64) -> &'static str {
    let near = text.lines().skip((line as usize).saturating_sub(2)).take(2);
    let near: String = near.collect();
    if near.contains("{{") {
        "; if this is a chart, render it with `helm template`"
    } else if near.contains('\u{a0}') {
        "; replace the no-break space on this line or the one before with a plain space"
    } else {
        ""
    }
}

/// kubectl takes JSON objects that simply follow each other, as `jq` prints them. They become the
/// items of a List, on the same lines.
fn separate_json_values(text: String) -> String {
    let mut values = serde_json::Deserializer::from_str(&text).into_iter::<IgnoredAny>();
    let (mut parts, mut start) = (Vec::new(), 0);
    while let Some(Ok(_)) = values.next() {
        parts.push(&text[start..values.byte_offset()]);
        start = values.byte_offset();
    }
    if parts.len() < 2 || !text[start..].trim().is_empty() {
        return text;
    }
    format!(r#"{{"kind":"List","items":[{}]}}"#, parts.join(","))
}

/// UTF-16 is what PowerShell's `>` saves.
fn read_text(file: &Path) -> Result<String, ManifestError> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    let outcome = if file == STDIN {
        read(&mut io::stdin())
    } else {
        File::open(file).and_then(|mut opened| read(&mut opened))
    };
    outcome.map_err(|error| error_in(file, None, error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(error_in(
            file,
            None,
            format!("a manifest may have {} MiB at most", MAX_FILE_BYTES >> 20),
        ));
    }
    let wide = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = units.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|error| error_in(file, None, error))
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            str::from_utf8(rest).map(str::to_owned).map_err(|error| {
                let line = rest[..error.valid_up_to()]
                    .iter()
                    .filter(|byte| **byte == b'\n')
                    .count()
                    + 1;
                error_in(file, Some(line as u64), "this is not UTF-8 text")
            })
        }
    }
}
