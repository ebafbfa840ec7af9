//! The store's file.
//!
//! Format 1 is a redb database of two tables. `meta` holds `format` and the latest `revision`.
//! `objects` holds each object's JSON under its resource version: new versions sort last, so a
//! commit touches few pages however many objects it writes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition};
use serde_json::Value;

use super::{Change, Object, State};
use crate::kind::Kinds;
use crate::schema::Zeroed;

const FORMAT: u64 = 1;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const OBJECTS: TableDefinition<u64, &[u8]> = TableDefinition::new("objects");
/// Reads are served from memory, so the cache needs to hold little more than the tree's right edge.
const CACHE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "the store {} is damaged ({cause}); restore it from a backup, or move it away to start \
         empty",
        path.display()
    )]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "the store {} has format {found}, and this marline reads format {FORMAT}; run the newer \
         marline that wrote it",
        path.display()
    )]
    Newer { path: PathBuf, found: u64 },
    #[error("cannot use the store {}: {cause}", path.display())]
    Unusable { path: PathBuf, cause: String },
}

pub struct Disk {
    path: PathBuf,
    /// redb refuses all work after an I/O error, so it is closed then and opened for the next
    /// commit.
    database: Option<Database>,
    /// A commit that reported failure may still have reached the disk. The next one reverses it.
    unconfirmed: Vec<Change>,
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

impl Disk {
    pub fn open(path: &Path, kinds: Kinds) -> Result<(Disk, State), StoreError> {
        let unusable = |error: redb::Error| StoreError::Unusable {
            path: path.to_owned(),
            cause: error.to_string(),
        };
        if !path.try_exists().map_err(|error| unusable(error.into()))? {
            create(path).map_err(unusable)?;
        }
        let (database, state) = load(path, kinds).map_err(|error| {
            let path = path.to_owned();
            match error {
                LoadError::Newer(found) => StoreError::Newer { path, found },
                LoadError::Content(cause) => StoreError::Damaged { path, cause },
                LoadError::Database(redb::Error::Io(error)) if error.raw_os_error().is_some() => {
                    unusable(error.into())
                }
                LoadError::Database(error) => StoreError::Damaged {
                    path,
                    cause: error.to_string(),
                },
            }
        })?;
        Ok((
            Disk {
                path: path.to_owned(),
                database: Some(database),
                unconfirmed: Vec::new(),
            },
            state,
        ))
    }

    /// Returns once `changes` are on the disk.
    pub fn commit(&mut self, changes: &[Change], revision: u64) -> Result<(), StoreError> {
        self.write(changes, revision)
            .map_err(|error| StoreError::Unusable {
                path: self.path.clone(),
                cause: error.to_string(),
            })
    }

    fn write(&mut self, changes: &[Change], revision: u64) -> Result<(), redb::Error> {
        let database = match self.database.take() {
            Some(database) => database,
            None => builder().open(&self.path)?,
        };
        if !self.unconfirmed.is_empty() {
            let reversal = self
                .unconfirmed
                .iter()
                .rev()
                .map(|change| (&change.new, &change.old));
            replace(&database, reversal, revision)?;
            self.unconfirmed.clear();
        }
        replace(
            &database,
            changes.iter().map(|change| (&change.old, &change.new)),
            revision,
        )
        .inspect_err(|_| self.unconfirmed = changes.to_vec())?;
        self.database = Some(database);
        Ok(())
    }
}

type Version = Option<Arc<Object>>;

fn replace<'a>(
    database: &Database,
    versions: impl Iterator<Item = (&'a Version, &'a Version)>,
    revision: u64,
) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let mut objects = transaction.open_table(OBJECTS)?;
    for (old, new) in versions {
        if let Some(old) = old {
            objects.remove(old.revision)?;
        }
        if let Some(new) = new {
            objects.insert(new.revision, &*new.json)?;
        }
    }
    drop(objects);
    transaction.open_table(META)?.insert("revision", revision)?;
    Ok(transaction.commit()?)
}

/// Builds the store under another name, so that any file under the real one is a whole store.
fn create(path: &Path) -> Result<(), redb::Error> {
    let unfinished = path.with_extension("new");
    File::create(&unfinished)?;
    let database = builder().create(&unfinished)?;
    let transaction = database.begin_write()?;
    transaction.open_table(META)?.insert("format", FORMAT)?;
    transaction.commit()?;
    replace(&database, std::iter::empty(), 0)?;
    drop(database);
    fs::rename(&unfinished, path)?;
    Ok(File::open(path.with_file_name("."))?.sync_all()?)
}

enum LoadError {
    Newer(u64),
    Content(String),
    Database(redb::Error),
}

impl<E: Into<redb::Error>> From<E> for LoadError {
    fn from(error: E) -> Self {
        LoadError::Database(error.into())
    }
}

fn load(path: &Path, kinds: Kinds) -> Result<(Database, State), LoadError> {
    let mut checking = builder();
    checking.set_check_integrity_on_open(true);
    // Opening a file for writing changes it, so a store is read first. After a crash redb has to
    // recover it before it can be read, and that is tried on a copy in memory.
    let state = match builder().open_read_only(path) {
        Err(redb::DatabaseError::RepairAborted) => {
            let (bytes, copy) = (fs::read(path)?, InMemoryBackend::new());
            copy.set_len(bytes.len() as u64)?;
            copy.write(0, &bytes)?;
            drop(bytes);
            read(&checking.create_with_backend(copy)?, kinds)?
        }
        unchecked => {
            drop(unchecked?);
            read(&checking.open_read_only(path)?, kinds)?
        }
    };
    Ok((builder().open(path)?, state))
}

fn read(database: &impl ReadableDatabase, kinds: Kinds) -> Result<State, LoadError> {
    let transaction = database.begin_read()?;
    let meta = transaction.open_table(META)?;
    let number = |name: &str| match meta.get(name)? {
        Some(entry) => Ok(entry.value()),
        None => Err(LoadError::Content(format!("it states no {name}"))),
    };
    match number("format")? {
        FORMAT => {}
        found => return Err(LoadError::Newer(found)),
    }
    let mut state = State::new(kinds);
    state.revision = number("revision")?;
    for entry in transaction.open_table(OBJECTS)?.iter()? {
        let (revision, json) = entry?;
        let revision = revision.value();
        let unreadable =
            || LoadError::Content(format!("the object of version {revision} is unreadable"));
        let value: Value = serde_json::from_slice(json.value()).map_err(|_| unreadable())?;
        let kind = kinds.named(value["kind"].text()).ok_or_else(unreadable)?;
        let object = Arc::new(Object::new(kind, revision, &value));
        state.set(kind, &object.key.clone(), Some(object));
    }
    Ok(state)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_store_is_refused_and_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("store.redb");
        let database = Disk::open(&path, Kinds::shipped())
            .unwrap()
            .0
            .database
            .unwrap();
        let transaction = database.begin_write().unwrap();
        let mut meta = transaction.open_table(META).unwrap();
        meta.insert("format", FORMAT + 1).unwrap();
        drop(meta);
        transaction.commit().unwrap();
        drop(database);

        let before = fs::read(&path).unwrap();
        let message = Disk::open(&path, Kinds::shipped())
            .err()
            .unwrap()
            .to_string();
        assert!(message.contains("store.redb has format 2"), "{message}");
        assert!(fs::read(&path).unwrap() == before);
    }
}
