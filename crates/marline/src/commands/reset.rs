//! `marline reset`

use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use marline_agent::LEASE_FILE;
use marline_cni::install::{CONFLIST, LOOPBACK, PLUGIN, RECORD};
use marline_cni::protocol;

use super::up::PID_FILE;
use crate::options::StateDir;
use crate::output::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,
    /// Keep the embedded API's objects and credentials
    #[arg(long)]
    keep_store: bool,
    /// Do not ask before deleting the embedded API's objects
    #[arg(short, long)]
    yes: bool,
}

fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Ok(()) => say(format_args!("removed {}", path.display())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => {
            return Err(error).with_context(|| format!("cannot remove {}", path.display()));
        }
    }
    Ok(())
}

/// Removes files by name only, so a wrong `--state-dir` costs nothing.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let folder = &args.state.state_dir;
    let _charge = marline_agent::take_charge(true, true)?;
    let store = folder.join("api");
    if let Ok(lock) = fs::File::open(&store) {
        ensure!(
            lock.try_lock().is_ok(),
            "{} is in use by `marline up`; stop it first",
            folder.display()
        );
        if !args.keep_store && !args.yes && io::stdin().is_terminal() {
            eprint!(
                "This also deletes every object in {}. Go on? [y/N] ",
                store.display()
            );
            ensure!(
                io::stdin()
                    .lines()
                    .next()
                    .transpose()?
                    .is_some_and(|answer| answer.trim().to_lowercase().starts_with('y')),
                "nothing was removed"
            );
        }
    }
    let installed: Vec<PathBuf> = fs::read(folder.join(RECORD))
        .ok()
        .and_then(|record| serde_json::from_slice(&record).ok())
        .unwrap_or_default();
    // The configuration goes first, so that the runtime stops calling the plugin.
    for file in installed.iter().rev().filter(|file| {
        file.ends_with(CONFLIST)
            || file.ends_with(PLUGIN)
            || file.ends_with(LOOPBACK) && file.is_symlink()
    }) {
        remove(file)?;
    }
    marline_dataplane::reset::remove_everything()?
        .iter()
        .for_each(|thing| say(format_args!("removed {thing}")));
    let of_api = [
        "kubeconfig",
        "kubeconfig-peers",
        "api/store.redb",
        "api/credentials.json",
    ]
    .into_iter()
    .filter(|_| !args.keep_store);
    [RECORD, LEASE_FILE, protocol::SOCKET, PID_FILE]
        .into_iter()
        .chain(of_api)
        .try_for_each(|name| remove(&folder.join(name)))?;
    let _ = (fs::remove_dir(store), fs::remove_dir(folder));
    Ok(ExitCode::SUCCESS)
}
