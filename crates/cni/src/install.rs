//! Puts the CNI plugin and its configuration where the container runtime looks for them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use marline_model::config::PodsConfig;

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

/// A runtime must never see half a file, and may be running the old one.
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
    let about = |path: &Path| {
        let path = path.to_owned();
        move |cause| InstallError { path, cause }
    };
    if let Some(folder) = &pods.cni_bin_dir {
        File::open("/proc/self/exe")
            .and_then(|own| replace(folder, PLUGIN, 0o755, own))
            .map_err(about(folder))?;
        installed.push(folder.join(PLUGIN));
        // containerd asks for this plugin whatever the network is.
        let loopback = folder.join(LOOPBACK);
        if loopback.symlink_metadata().is_err() {
            std::os::unix::fs::symlink(PLUGIN, &loopback).map_err(about(&loopback))?;
        }
        installed.extend(
            fs::read_link(&loopback)
                .is_ok_and(|target| target == Path::new(PLUGIN))
                .then_some(loopback),
        );
    }
    if let Some(folder) = &pods.cni_conf_dir {
        // A runtime that knows `cniVersions` takes the newest; the others read `cniVersion`.
        // With 1.1.0 it would call STATUS, and each restart of the agent could turn the Node not
        // ready, which takes its running pods out of their Services.
        let list = json!({
            "name": "marline",
            "cniVersion": "0.4.0",
            "cniVersions": ["0.4.0", "1.0.0"],
            "plugins": [{
                "type": PLUGIN,
                "stateDir": std::path::absolute(&pods.state_dir).map_err(about(&pods.state_dir))?,
                "capabilities": {"portMappings": true},
            }],
        });
        replace(folder, CONFLIST, 0o644, format!("{list:#}\n").as_bytes())
            .map_err(about(folder))?;
        installed.push(folder.join(CONFLIST));
    }
    if !installed.is_empty() {
        let record: Vec<_> = installed
            .iter()
            .filter_map(|path| std::path::absolute(path).ok())
            .collect();
        replace(
            &pods.state_dir,
            RECORD,
            0o644,
            json!(record).to_string().as_bytes(),
        )
        .map_err(about(&pods.state_dir))?;
    }
    Ok(())
}
