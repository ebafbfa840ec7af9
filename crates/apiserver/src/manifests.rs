//! The files that `-f` names. They are applied together or not at all.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use marline_yaml::{Document, Limits, Lines};
use serde_json::Value;

use crate::kind::{Kind, Kinds};
use crate::registry::{Registry, Subresource};
use crate::resource::not_served;
use crate::schema::{Zeroed, conform};
use crate::status::StatusError;
use crate::store::key;
use crate::{controllers, patch};

const MAX_FILE_BYTES: u64 = 32 << 20;
const FIELD_MANAGER: &str = "marline";

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", self.location())]
pub struct ManifestError {
    file: PathBuf,
    line: Option<u64>,
    cause: String,
}

impl ManifestError {
    fn location(&self) -> String {
        match self.line {
            Some(line) => format!("{}, line {line}", self.file.display()),
            None => self.file.display().to_string(),
        }
    }
}

#[derive(Default)]
pub struct Manifests(Vec<Manifest>);

struct Manifest {
    file: PathBuf,
    lines: Lines,
    kind: Kind,
    object: Value,
}

fn error_in(file: &Path, line: Option<u64>, cause: impl ToString) -> ManifestError {
    ManifestError {
        file: file.to_owned(),
        line,
        cause: cause.to_string(),
    }
}

impl Manifests {
    /// A folder stands for the YAML and JSON files in it.
    pub fn read(paths: &[PathBuf]) -> Result<Self, ManifestError> {
        let mut manifests = Manifests::default();
        for path in paths {
            for file in files_at(path).map_err(|error| error_in(path, None, error))? {
                let text = read_text(&file)?;
                let documents = marline_yaml::parse(&text, Limits::FILE)
                    .map_err(|error| error_in(&file, Some(error.line), error.cause))?;
                for Document { value, lines } in documents {
                    manifests.add(&file, value, lines)?;
                }
            }
        }
        manifests.0.sort_by_key(|manifest| manifest.kind);
        Ok(manifests)
    }

    fn add(&mut self, file: &Path, mut object: Value, lines: Lines) -> Result<(), ManifestError> {
        let name = object["kind"].text();
        if name.ends_with("List") && (object["items"].is_array() || object["items"].is_null()) {
            for (index, item) in object.items_mut("items").iter_mut().enumerate() {
                let own = lines
                    .part("items")
                    .and_then(|items| items.part(&format!("[{index}]")));
                self.add(file, item.take(), own.unwrap_or(&lines).clone())?;
            }
            return Ok(());
        }
        let kind = check(file, &object, &lines)?;
        // What `kubectl get -o yaml` saves must apply again, also to another store.
        for field in [
            "uid",
            "resourceVersion",
            "creationTimestamp",
            "managedFields",
        ] {
            object["metadata"].unset(field);
        }
        if !kind.resource().namespaced {
            object["metadata"].unset("namespace");
        } else if object["metadata"]["namespace"].text().is_empty() {
            object["metadata"]["namespace"] = "default".into();
        }
        self.0.push(Manifest {
            file: file.to_owned(),
            lines,
            kind,
            object,
        });
        Ok(())
    }

    pub(crate) fn apply(self, registry: &mut Registry) -> Result<(), ManifestError> {
        for Manifest {
            file,
            lines,
            kind,
            object,
        } in self.0
        {
            let applied = apply(registry, kind, object);
            applied.map_err(|error| {
                error_in(
                    &file,
                    Some(lines.find(error.field().unwrap_or_default())),
                    error,
                )
            })?;
        }
        Ok(())
    }
}

/// Returns the kind of an object that has a name, and only fields that the kind knows.
fn check(file: &Path, object: &Value, lines: &Lines) -> Result<Kind, ManifestError> {
    let at = |field: &str, cause: String| error_in(file, Some(lines.find(field)), cause);
    let name = object["kind"].text();
    let kind = match Kinds::shipped().named(name) {
        Some(kind) => kind,
        None if name.is_empty() => {
            return Err(at(
                "",
                "this is not a Kubernetes object: it states no `kind`".to_owned(),
            ));
        }
        None => return Err(at("kind", not_served(&format!("{name:?}")))),
    };
    let resource = kind.resource();
    if object["apiVersion"] != resource.api_version {
        return Err(at(
            "apiVersion",
            format!(
                "a {} has apiVersion {}, not {}",
                resource.kind, resource.api_version, object["apiVersion"]
            ),
        ));
    }
    let unknown = conform(kind.schema(), &mut object.clone())
        .map_err(|mismatch| at(&mismatch.field, mismatch.to_string()))?;
    if let Some(field) = unknown.first() {
        return Err(at(
            field,
            format!("a {} has no field {field:?}", resource.kind),
        ));
    }
    if object["metadata"]["name"].text().is_empty() {
        return Err(at("metadata", "metadata.name is missing".to_owned()));
    }
    Ok(kind)
}

fn apply(registry: &mut Registry, kind: Kind, object: Value) -> Result<(), StatusError> {
    let old = registry.get(
        kind,
        &key(
            object["metadata"]["namespace"].text(),
            object["metadata"]["name"].text(),
        ),
    );
    let mut new = patch::apply(
        kind,
        old.clone().unwrap_or_default(),
        object,
        FIELD_MANAGER,
        Subresource::None,
        true,
    )?;
    conform(kind.schema(), &mut new).map_err(StatusError::bad_request)?;
    match old {
        Some(old) => registry.update(kind, Subresource::None, new, &old)?,
        None => registry.create(kind, new)?,
    };
    controllers::reconcile(registry)
}

fn files_at(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == *known))
    });
    files.sort();
    Ok(files)
}

/// UTF-16 is what PowerShell's `>` saves.
fn read_text(file: &Path) -> Result<String, ManifestError> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error_in(file, None, error))?;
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
