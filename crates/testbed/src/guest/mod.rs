//! Runs the calling program again on one of Debian's kernels, under QEMU's software emulation.
//!
//! The guest has no network device. It sees this machine's files read-only, under an overlay in
//! its own memory, so paths mean the same inside and nothing that it writes outlasts it.

mod init;
mod initramfs;
mod packages;
mod qemu;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use init::{INITIAL_NAMESPACE, init, is_init};
use packages::Packages;

/// Set inside a guest.
const INSIDE: &str = "MARLINE_TEST_GUEST";
/// The starts of the names of the variables that a guest gets.
const VARIABLES: [&str; 6] = ["PATH", "HOME", "CI", "RUST", "MARLINE_TEST_", "FAULT_"];

/// A series of Linux that Debian 12 offers. The guest runs its latest release.
#[derive(Clone, Copy)]
pub struct Kernel {
    series: &'static str,
    metapackage: &'static str,
}

const KERNELS: [Kernel; 2] = [
    Kernel {
        series: "6.1",
        metapackage: "linux-image-amd64",
    },
    Kernel {
        series: "6.12",
        metapackage: "linux-image-6.12-amd64",
    },
];

/// What the guest's first process is to do.
#[derive(Serialize, Deserialize)]
struct Job {
    program: PathBuf,
    arguments: Vec<String>,
    variables: BTreeMap<String, String>,
    folder: PathBuf,
    modprobe: PathBuf,
    /// What is to be `/lib/modules`.
    modules: PathBuf,
    preload: Vec<PathBuf>,
}

pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

impl Kernel {
    pub fn of_series(series: &str) -> Result<Kernel, String> {
        let found = KERNELS.into_iter().find(|kernel| kernel.series == series);
        found.ok_or_else(|| {
            let known = KERNELS.map(|kernel| kernel.series).join(" or ");
            format!("there is no guest with Linux {series:?}; name {known}")
        })
    }

    /// Runs this program as root in a new guest, with its output on ours, and returns its exit
    /// code. The program must begin by calling [`init`] if [`is_init`].
    ///
    /// Packages are unpacked into `tools` on first use. The files in `preload` are read into the
    /// guest's memory first, since its clock runs on while it waits for this machine's disk.
    pub fn run(self, tools: &Path, arguments: &[String], preload: &[&Path]) -> Result<u8, String> {
        let packages = Packages::unpack(tools, self)?;
        let program = std::env::current_exe().unwrap();
        let preload = preload.iter().copied().chain([program.as_path()]);
        let job = Job {
            preload: preload.map(Path::to_owned).collect(),
            program,
            arguments: arguments.to_vec(),
            variables: variables(),
            folder: std::env::current_dir().unwrap(),
            modprobe: packages.tool("sbin/modprobe"),
            modules: packages.modules(),
        };
        eprintln!("booting Linux {} under emulation", packages.release());
        qemu::boot(&packages, &initramfs::build(&packages, &job))
    }
}

fn variables() -> BTreeMap<String, String> {
    let mut variables: BTreeMap<_, _> = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .filter(|(name, _)| VARIABLES.iter().any(|start| name.starts_with(start)))
        .collect();
    variables.insert(INSIDE.to_owned(), "1".to_owned());
    // In the guest the output is always a terminal: a serial port.
    if !std::io::stdout().is_terminal() {
        variables.insert("NO_COLOR".to_owned(), "1".to_owned());
    }
    variables
}
