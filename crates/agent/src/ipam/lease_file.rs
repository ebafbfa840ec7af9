//! The lease file.
//!
//! Format 1 is one JSON object: `format`, `leases` by link name, and `released`, the free
//! addresses in the order in which they were freed. It is replaced whole, never edited.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use marline_model::pods::leases::Leases;
use serde::{Deserialize, Serialize};

pub const LEASE_FILE: &str = "leases.json";
const FORMAT: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum LeaseFileError {
    #[error(
        "the lease file {} is damaged ({cause}); delete it, and the agent recovers the \
         running pods' leases from the kernel",
        path.display()
    )]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error(
        "the lease file {} has format {found}, and this marline reads format {FORMAT}; run the \
         newer marline that wrote it",
        path.display()
    )]
    Newer { path: PathBuf, found: u64 },
    #[error("cannot use the lease file {}: {cause}", path.display())]
    Unusable { path: PathBuf, cause: io::Error },
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u64,
    #[serde(flatten)]
    content: T,
}

pub fn load(state_dir: &Path) -> Result<Leases, LeaseFileError> {
    let path = state_dir.join(LEASE_FILE);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Leases::default()),
        Err(cause) => return Err(LeaseFileError::Unusable { path, cause }),
        Ok(bytes) => bytes,
    };
    match serde_json::from_slice::<Stored<serde_json::Value>>(&bytes) {
        Ok(Stored {
            format: FORMAT,
            content,
        }) => {
            serde_json::from_value(content).map_err(|cause| LeaseFileError::Damaged { path, cause })
        }
        Ok(Stored { format, .. }) => Err(LeaseFileError::Newer {
            path,
            found: format,
        }),
        Err(cause) => Err(LeaseFileError::Damaged { path, cause }),
    }
}

pub fn save(state_dir: &Path, leases: &Leases) -> Result<(), LeaseFileError> {
    let path = state_dir.join(LEASE_FILE);
    let write = || {
        let unfinished = path.with_extension("new");
        let mut file = File::create(&unfinished)?;
        file.write_all(&serde_json::to_vec(&Stored {
            format: FORMAT,
            content: leases,
        })?)?;
        file.sync_data()?;
        fs::rename(unfinished, &path)?;
        File::open(state_dir)?.sync_all()
    };
    write().map_err(|cause| LeaseFileError::Unusable {
        path: path.clone(),
        cause,
    })
}
