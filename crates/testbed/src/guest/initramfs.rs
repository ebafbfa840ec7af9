//! The guest's first file system: this program as `/init`, and what it needs to mount the rest.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Job;
use super::packages::Packages;
use crate::Run;

pub const JOB: &str = "/job.json";
/// Holds modules, to be loaded in the order of their names.
pub const MODULES: &str = "/modules";

/// All other modules are loaded when the kernel asks for them, as on a freshly booted node.
const FOR_THE_ROOT: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

pub fn build(packages: &Packages, job: &Job) -> Vec<u8> {
    let mut archive = Cpio::default();
    archive.add_file(Path::new("/init"), &fs::read(&job.program).unwrap());
    let libraries = Command::new("ldd").arg(&job.program).ok();
    for library in libraries.split_whitespace() {
        if library.starts_with('/') {
            archive.add_file(Path::new(library), &fs::read(library).unwrap());
        }
    }
    for (position, file) in packages.module_files(&FOR_THE_ROOT).iter().enumerate() {
        // With --force, xz passes on a file that is not compressed, as those of 6.1 are not.
        let mut xz = packages.command("usr/bin/xz");
        xz.args(["--decompress", "--stdout", "--force"]).arg(file);
        let module = xz.output().unwrap();
        assert!(module.status.success(), "cannot unpack {}", file.display());
        let name = Path::new(MODULES).join(format!("{position:02}.ko"));
        archive.add_file(&name, &module.stdout);
    }
    archive.add_file(Path::new(JOB), &serde_json::to_vec(job).unwrap());
    archive.finish()
}

/// An archive in cpio's "newc" format, in which everything belongs to root and may be executed.
#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    folders: BTreeSet<PathBuf>,
}

impl Cpio {
    const FOLDER: usize = 0o040_755;
    const FILE: usize = 0o100_755;

    fn add_file(&mut self, path: &Path, content: &[u8]) {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for folder in parents.into_iter().rev() {
            if self.folders.insert(folder.to_owned()) {
                self.add_entry(folder.to_str().unwrap(), Cpio::FOLDER, b"");
            }
        }
        self.add_entry(path.to_str().unwrap(), Cpio::FILE, content);
    }

    fn add_entry(&mut self, name: &str, mode: usize, content: &[u8]) {
        let (links, size, name_size) = (1, content.len(), name.len() + 1);
        // The zeros are the inode, owner, group, time, four device numbers and a checksum.
        let fields = [0, mode, 0, 0, links, 0, size, 0, 0, 0, 0, name_size, 0];
        let header = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{header}{name}\0").as_bytes(), content] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }

    fn finish(mut self) -> Vec<u8> {
        self.add_entry("TRAILER!!!", 0, b"");
        self.bytes
    }
}
