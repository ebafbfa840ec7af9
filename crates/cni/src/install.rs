//! Puts the CNI plugin and its configuration where the container runtime looks for them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use marline_model::config::PodsConfig;
use serde_json::json;

/// Sorts before Calico's and flannel's, so that the runtime takes it while theirs are still there.
pub const CONFLIST: &str = "05-marline.conflist";
pub const PLUGIN: &str = "marline";
pub const LOOPBACK: &str = "loopback";
/// Lists the files that were installed, for `marline reset`.
pub const RECORD: &str = "installed-files";

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}", path.display())]
pub struct InstallError {
    path: PathBuf,
    cause: io::Error,
}

fn cannot_use(path: &Path) -> impl FnOnce(io::Error) -> InstallError {
    let path = path.to_owned();
    move |cause| InstallError { path, cause }
}

/// Renames a finished file into place, since a runtime may read or run the old one at any time.
fn replace(folder: &Path, name: &str, mode: u32, mut content: impl Read) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let unfinished = folder.join(format!(".{name}.new"));
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(mode)
        .open(&unfinished)?;
    io::copy(&mut content, &mut file)?;
    file.sync_all()?;
    fs::rename(unfinished, folder.join(name))
}

pub fn install(pods: &PodsConfig) -> Result<(), InstallError> {
    let mut installed = Vec::new();
    if let Some(folder) = &pods.cni_bin_dir {
        installed.extend(install_binaries(folder)?);
    }
    if let Some(folder) = &pods.cni_conf_dir {
        installed.push(install_conflist(folder, &pods.state_dir)?);
    }
    if installed.is_empty() {
        return Ok(());
    }
    let paths: Vec<_> = installed
        .iter()
        .filter_map(|path| std::path::absolute(path).ok())
        .collect();
    let record = json!(paths).to_string();
    replace(&pods.state_dir, RECORD, 0o644, record.as_bytes()).map_err(cannot_use(&pods.state_dir))
}

/// Returns the files that are marline's. A loopback plugin of someone else's is left alone.
fn install_binaries(folder: &Path) -> Result<Vec<PathBuf>, InstallError> {
    File::open("/proc/self/exe")
        .and_then(|own| replace(folder, PLUGIN, 0o755, own))
        .map_err(cannot_use(folder))?;
    let mut installed = vec![folder.join(PLUGIN)];
    // containerd asks for this plugin whatever the network is.
    let loopback = folder.join(LOOPBACK);
    if loopback.symlink_metadata().is_err() {
        std::os::unix::fs::symlink(PLUGIN, &loopback).map_err(cannot_use(&loopback))?;
    }
    if fs::read_link(&loopback).is_ok_and(|target| target == Path::new(PLUGIN)) {
        installed.push(loopback);
    }
    Ok(installed)
}

fn install_conflist(folder: &Path, state_dir: &Path) -> Result<PathBuf, InstallError> {
    let state_dir = std::path::absolute(state_dir).map_err(cannot_use(state_dir))?;
    // A runtime that knows `cniVersions` takes the newest; the others read `cniVersion`.
    // With 1.1.0 it would call STATUS, and each restart of the agent could turn the Node not
    // ready, which takes its running pods out of their Services.
    let list = json!({
        "name": "marline",
        "cniVersion": "0.4.0",
        "cniVersions": ["0.4.0", "1.0.0"],
        "plugins": [{
            "type": PLUGIN,
            "stateDir": state_dir,
            "capabilities": {"portMappings": true},
        }],
    });
    let text = format!("{list:#}\n");
    replace(folder, CONFLIST, 0o644, text.as_bytes()).map_err(cannot_use(folder))?;
    Ok(folder.join(CONFLIST))
}
