//! The guest's first process. If it panics, the kernel ends the guest, and the console says why.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::system::{RebootCommand, finit_module, reboot, sethostname};

use super::Job;
use super::initramfs::{JOB, MODULES};
use super::qemu::{EXIT_CODE_PORT, OUTPUT_PORT, SHARE};
use crate::Run;

/// Not `/tmp`, which may hold the checkout. It is a tmpfs, so that tests can lay overlays over it.
const TEMPORARY: &str = "/guest-tmp";
/// The guest's initial network namespace, the only one that may change the whole kernel's limits.
/// A real machine has no such file, so a test cannot enter that machine's by mistake.
pub const INITIAL_NAMESPACE: &str = "/guest-tmp/initial-net";

pub fn is_init() -> bool {
    std::process::id() == 1 && fs::exists(JOB).unwrap_or(false)
}

/// Sets the guest up, runs the job, reports its exit code and powers off.
pub fn init() -> ! {
    let job: Job = serde_json::from_slice(&fs::read(JOB).unwrap()).unwrap();
    load_first_modules();
    enter_the_hosts_files();
    mount_the_kernels_file_systems();
    load_modules_on_demand(&job);
    File::create(INITIAL_NAMESPACE).unwrap();
    mount_bind("/proc/self/ns/net", INITIAL_NAMESPACE).unwrap();
    sethostname(b"guest").unwrap();
    for file in &job.preload {
        io::copy(&mut File::open(file).unwrap(), &mut io::sink()).unwrap();
    }
    let code = run(&job);
    fs::write(EXIT_CODE_PORT, code.to_string()).unwrap();
    let failure = reboot(RebootCommand::PowerOff);
    panic!("cannot power off: {failure:?}");
}

fn load_first_modules() {
    let entries = fs::read_dir(MODULES).unwrap().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort();
    for file in files {
        finit_module(File::open(file).unwrap(), c"", 0).unwrap();
    }
}

fn mount(source: &str, kind: &str, target: &str, options: &str) {
    fs::create_dir_all(target).unwrap();
    let options = CString::new(options).unwrap();
    rustix::mount::mount(source, target, kind, MountFlags::empty(), &*options)
        .unwrap_or_else(|error| panic!("cannot mount {kind} on {target}: {error}"));
}

fn enter_the_hosts_files() {
    let cached = "trans=virtio,version=9p2000.L,cache=loose,msize=262144";
    mount(SHARE, "9p", "/lower", cached);
    mount("tmpfs", "tmpfs", "/changes", "");
    for folder in ["/changes/upper", "/changes/work"] {
        fs::create_dir(folder).unwrap();
    }
    let layers = "lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work";
    mount("overlay", "overlay", "/merged", layers);
    // The kernel refuses user namespaces to a process whose root is not that of its mounts.
    std::env::set_current_dir("/merged").unwrap();
    mount_move(".", "/").unwrap();
    std::os::unix::fs::chroot(".").unwrap();
    std::env::set_current_dir("/").unwrap();
}

fn mount_the_kernels_file_systems() {
    for (kind, target, options) in [
        ("proc", "/proc", ""),
        ("sysfs", "/sys", ""),
        ("cgroup2", "/sys/fs/cgroup", ""),
        ("devtmpfs", "/dev", ""),
        ("devpts", "/dev/pts", ""),
        ("tmpfs", "/dev/shm", ""),
        ("tmpfs", "/run", "mode=755"),
        ("tmpfs", TEMPORARY, ""),
    ] {
        mount(kind, kind, target, options);
    }
    symlink("/proc/self/fd", "/dev/fd").unwrap();
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}")).unwrap();
    }
}

fn load_modules_on_demand(job: &Job) {
    const HELPER: &str = "/run/modprobe";
    fs::create_dir_all("/lib/modules").unwrap();
    mount_bind(&job.modules, "/lib/modules").unwrap();
    // The kernel has room for only a short path.
    symlink(&job.modprobe, HELPER).unwrap();
    fs::write("/proc/sys/kernel/modprobe", HELPER).unwrap();
}

/// Closing a serial port waits until all is sent, so no output is lost to the power-off.
fn run(job: &Job) -> u8 {
    let output = File::options().write(true).open(OUTPUT_PORT).unwrap();
    Command::new("/bin/stty")
        .args(["--file", OUTPUT_PORT, "raw"])
        .ok();
    let status = Command::new(&job.program)
        .args(&job.arguments)
        .current_dir(&job.folder)
        .env_clear()
        .envs(&job.variables)
        .env("TMPDIR", TEMPORARY)
        .stdin(Stdio::null())
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .status();
    marline_lab::exit_code(status.unwrap())
}
