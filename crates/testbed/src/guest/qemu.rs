//! The emulated machine.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use super::packages::Packages;

/// The name under which the guest mounts this machine's files.
pub const SHARE: &str = "host";
/// The first serial port is the kernel's console.
pub const OUTPUT_PORT: &str = "/dev/ttyS1";
pub const EXIT_CODE_PORT: &str = "/dev/ttyS2";

/// For a guest that hangs. Each test has a shorter limit, by the guest's own clock.
const LIMIT: &str = "1h";
const TIMED_OUT: i32 = 124;

const KERNEL_ARGUMENTS: [&str; 9] = [
    "console=ttyS0",
    "quiet",
    // A fault in the kernel ends the guest, and so fails the run.
    "oops=panic",
    "panic=-1",
    // The rest saves emulated instructions. With fixed addresses, QEMU translates a program once.
    "norandmaps",
    "mitigations=off",
    "init_on_alloc=0",
    "cryptomgr.notests",
    // Otherwise the kernel falls back on a clock whose every reading is emulated I/O.
    "tsc=reliable",
];

/// Returns the job's exit code.
pub fn boot(packages: &Packages, initramfs: &[u8]) -> Result<u8, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("initramfs"), initramfs).unwrap();
    let status = command(packages, folder.path()).status().unwrap();
    let read = |name| {
        let bytes = fs::read(folder.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    read("exit-code").trim().parse().map_err(|_| {
        let what = match status.code() {
            Some(TIMED_OUT) => format!("was stopped after {LIMIT}"),
            _ => format!("ended early (QEMU's {status})"),
        };
        format!("the guest {what}. Its console:\n{}", read("console"))
    })
}

fn command(packages: &Packages, folder: &Path) -> Command {
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", LIMIT])
        .arg(packages.tool("usr/bin/qemu-system-x86_64"))
        .current_dir(folder)
        .stdin(Stdio::null())
        .env("LD_LIBRARY_PATH", packages.libraries())
        .env(
            "QEMU_MODULE_DIR",
            packages.tool("usr/lib/x86_64-linux-gnu/qemu"),
        );
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(packages.tool(firmware));
    }
    qemu.args(["-nodefaults", "-nic", "none", "-display", "none"]);
    qemu.args(["-accel", "tcg", "-cpu", "qemu64,+rdrand", "-m", "3G"]);
    // A busy guest's clock counts instructions, one a nanosecond. So no deadline in a test depends
    // on how fast this machine emulates, or on what else it does. That allows only one CPU.
    qemu.args(["-icount", "shift=0", "-smp", "1"]);
    qemu.arg("-kernel").arg(packages.image());
    qemu.args(["-initrd", "initramfs", "-no-reboot"]);
    qemu.args(["-append", &KERNEL_ARGUMENTS.join(" ")]);
    for port in ["file:console", "stdio", "file:exit-code"] {
        qemu.args(["-serial", port]);
    }
    qemu.arg("-virtfs").arg(format!(
        "local,path=/,readonly=on,mount_tag={SHARE},security_model=none,multidevs=remap"
    ));
    qemu
}
