//! What is wrong with a manifest, and where.

use std::fmt;
use std::path::{Path, PathBuf};

use super::files::STDIN;

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("{place}: {cause}")]
    Invalid { place: Place, cause: String },
    #[error("nothing to apply: {0}")]
    Nothing(String),
}

#[derive(Debug)]
pub struct Place {
    pub file: PathBuf,
    pub line: Option<u64>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.file == Path::new(STDIN) {
            f.write_str("standard input")?;
        } else {
            self.file.display().fmt(f)?;
        }
        self.line.map_or(Ok(()), |line| write!(f, ", line {line}"))
    }
}

pub fn error_in(file: &Path, line: Option<u64>, cause: impl ToString) -> ManifestError {
    let file = file.to_owned();
    ManifestError::Invalid {
        place: Place { file, line },
        cause: cause.to_string(),
    }
}
