//! QEMU and the kernels, unpacked from Debian's packages. Nothing is installed, none of the
//! packages' scripts runs, and root is not needed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Kernel;
use crate::Run;

/// These are unpacked even where the machine has them, so that they are at known paths.
const TOOLS: [&str; 6] = [
    "qemu-system-x86",
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
    "kmod",
    "xz-utils",
];

pub struct Packages {
    tools: PathBuf,
    kernel: PathBuf,
}

impl Packages {
    /// Fetches what `folder` lacks. Each part gets its name only once it is whole.
    pub fn unpack(folder: &Path, kernel: Kernel) -> Result<Packages, String> {
        fs::create_dir_all(folder).unwrap();
        let lock = File::create(folder.join("lock")).unwrap();
        lock.lock().unwrap();
        let packages = Packages {
            tools: folder.join("qemu"),
            kernel: folder.join(format!("linux-{}", kernel.series)),
        };
        if packages.tools.exists() && packages.kernel.exists() {
            return Ok(packages);
        }
        let apt = Apt::update(folder)?;
        if !packages.tools.exists() {
            let unpacked = apt.unpack("tools", &apt.with_dependencies(&TOOLS)?)?;
            // Debian's links to kmod are absolute, and so lead out of the folder.
            for name in ["sbin/modprobe", "sbin/depmod"].map(|name| unpacked.join(name)) {
                fs::remove_file(&name).unwrap();
                std::os::unix::fs::symlink("../bin/kmod", name).unwrap();
            }
            fs::rename(unpacked, &packages.tools).unwrap();
        }
        if !packages.kernel.exists() {
            let unpacked = apt.unpack("kernel", &[apt.first_dependency(kernel.metapackage)?])?;
            let mut depmod = packages.command("sbin/depmod");
            output(depmod.arg("-b").arg(&unpacked).arg(release_in(&unpacked)))?;
            fs::rename(unpacked, &packages.kernel).unwrap();
        }
        Ok(packages)
    }

    pub fn tool(&self, path: &str) -> PathBuf {
        self.tools.join(path)
    }

    /// An unpacked program, which finds the unpacked libraries.
    pub fn command(&self, path: &str) -> Command {
        let mut command = Command::new(self.tool(path));
        command.env("LD_LIBRARY_PATH", self.libraries());
        command
    }

    pub fn libraries(&self) -> std::ffi::OsString {
        let folders = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
        std::env::join_paths(folders.map(|folder| self.tool(folder))).unwrap()
    }

    pub fn release(&self) -> String {
        release_in(&self.kernel)
    }

    pub fn image(&self) -> PathBuf {
        self.kernel.join(format!("boot/vmlinuz-{}", self.release()))
    }

    pub fn modules(&self) -> PathBuf {
        self.kernel.join("lib/modules")
    }

    /// The files of these modules and of those that they need, in the order of loading.
    pub fn module_files(&self, names: &[&str]) -> Vec<PathBuf> {
        let mut modprobe = self.command("sbin/modprobe");
        modprobe.arg("--dirname").arg(&self.kernel);
        modprobe.args(["--set-version", &self.release(), "--show-depends", "--all"]);
        let mut files = Vec::new();
        for line in modprobe.args(names).ok().lines() {
            let file = line.strip_prefix("insmod ").map(str::trim_end);
            files.extend(file.map(PathBuf::from).filter(|file| !files.contains(file)));
        }
        files
    }
}

fn release_in(kernel: &Path) -> String {
    let mut releases = fs::read_dir(kernel.join("lib/modules")).unwrap().flatten();
    releases.next().unwrap().file_name().into_string().unwrap()
}

fn output(command: &mut Command) -> Result<String, String> {
    let cause = match command.output() {
        Ok(output) if output.status.success() => {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "cannot prepare the guest: {command:?} failed: {cause}\nA guest needs Debian 12 on \
         x86-64, with apt's sources in reach."
    ))
}

/// apt with package lists of its own. The machine's may be missing, or name a kernel that the
/// archive has since replaced.
struct Apt {
    folder: tempfile::TempDir,
}

impl Apt {
    fn update(parent: &Path) -> Result<Apt, String> {
        eprintln!("unpacking QEMU and the kernel into {}", parent.display());
        let folder = tempfile::tempdir_in(parent).unwrap();
        for name in ["lists/partial", "cache/archives/partial"] {
            fs::create_dir_all(folder.path().join(name)).unwrap();
        }
        let apt = Apt { folder };
        // A source that fails may be one that has none of our packages.
        if let Err(error) = output(apt.command("apt-get").arg("update")) {
            eprintln!("{error}");
        }
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (mut command, folder) = (Command::new(program), self.folder.path().display());
        command.env("LC_ALL", "C").args([
            format!("-oDir::State::Lists={folder}/lists"),
            format!("-oDir::Cache={folder}/cache"),
            // apt's own user cannot write to this folder.
            "-oAPT::Sandbox::User=root".to_owned(),
        ]);
        command
    }

    /// `names`, and those of their dependencies that the machine lacks.
    fn with_dependencies(&self, names: &[&str]) -> Result<Vec<String>, String> {
        let mut simulation = self.command("apt-get");
        simulation.args(["install", "--simulate", "--no-install-recommends"]);
        let plan = output(simulation.args(names))?;
        let lacking = plan
            .lines()
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
            .filter(|name| !names.contains(name));
        let all = names.iter().copied().chain(lacking);
        Ok(all.map(str::to_owned).collect())
    }

    fn first_dependency(&self, name: &str) -> Result<String, String> {
        let listing = output(self.command("apt-cache").args(["depends", name]))?;
        let mut lines = listing.lines().map(str::trim);
        let found = lines.find_map(|line| line.strip_prefix("Depends: "));
        found
            .map(str::to_owned)
            .ok_or_else(|| format!("apt offers no {name}; add Debian 12's security source"))
    }

    /// Returns a new folder with the packages' files.
    fn unpack(&self, label: &str, names: &[String]) -> Result<PathBuf, String> {
        let unpacked = self.folder.path().join(label);
        let downloads = unpacked.with_extension("debs");
        fs::create_dir(&downloads).unwrap();
        let mut download = self.command("apt-get");
        output(download.current_dir(&downloads).arg("download").args(names))?;
        for package in fs::read_dir(downloads).unwrap().flatten() {
            let mut extract = Command::new("dpkg-deb");
            output(extract.arg("--extract").arg(package.path()).arg(&unpacked))?;
        }
        Ok(unpacked)
    }
}
