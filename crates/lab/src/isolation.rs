//! Moves a process into namespaces of its own, under an init that ends everything in them.

use std::{fs, io};

use marline_netlink::namespace::unshare;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount,
};
use rustix::process::{Signal, getegid, geteuid, set_parent_process_death_signal};
use rustix::thread::UnshareFlags;

use crate::supervisor::fork_and_supervise;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot make private namespaces: {0}. This system forbids user namespaces. Run the command \
     with sudo, or allow them: `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0` on \
     Ubuntu, `sudo sysctl kernel.unprivileged_userns_clone=1 user.max_user_namespaces=10000` \
     elsewhere; in Docker, add --privileged"
)]
pub struct IsolationError(#[from] io::Error);

#[derive(Clone, Copy, PartialEq)]
pub enum Privilege {
    /// Root in a new user namespace, and so only over the namespaces that are made in it.
    UserNamespace,
    /// The caller's own privileges, for programs that do not work in a user namespace.
    Real,
}

/// Returns in a new process with an empty network, its own `/run`, and its own processes.
/// The calling process must have one thread; it waits, and exits as the new one does.
pub fn isolate(privilege: Privilege) -> Result<(), IsolationError> {
    if privilege == Privilege::UserNamespace {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        unshare(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    fork_into(UnshareFlags::NEWNET | UnshareFlags::NEWUTS)?;
    mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755").map_err(io::Error::from)?;
    // The machine's resolvers are out of reach, and a look-up should fail at once and not wait.
    Ok(cover("/etc/resolv.conf", "nameserver 127.0.0.1\n")?)
}

/// Like [`isolate`], with new process and mount namespaces and those in `others`.
pub fn fork_into(others: UnshareFlags) -> io::Result<()> {
    unshare(others | UnshareFlags::NEWPID | UnshareFlags::NEWNS)?;
    mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    // The parent may die before the init has set its parent-death signal. The init then reads the
    // end of this pipe, which only the parent holds open.
    let (parent_alive, held) = rustix::pipe::pipe_with(
        rustix::pipe::PipeFlags::CLOEXEC | rustix::pipe::PipeFlags::NONBLOCK,
    )?;
    fork_and_supervise()?;
    drop(held);
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::io::read(&parent_alive, &mut [0; 1]) == Ok(0) {
        std::process::exit(1);
    }
    // Where parts of /proc are masked, as in a container, the kernel refuses a new mount. The
    // old one then stays.
    let _ = mount(
        "proc",
        "/proc",
        "proc",
        MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
        None,
    );
    fork_and_supervise()
}

/// Shows `content` at `path`, to this mount namespace only.
pub fn cover(path: &str, content: &str) -> io::Result<()> {
    // The file is made in a tmpfs that is mounted here for a moment. The bind mount keeps it alive.
    const SCRATCH: &str = "/dev";
    let target = match fs::canonicalize(path) {
        Ok(target) => target,
        // A lab has an empty /run, so a symlink into it dangles until its target is made.
        Err(_) if let Ok(link) = fs::read_link(path) => {
            let target = std::path::Path::new("/etc").join(link);
            if let Some(folder) = target.parent() {
                fs::create_dir_all(folder)?;
            }
            fs::File::create(&target).map(|_| target)?
        }
        Err(_) => return Ok(()),
    };
    mount("tmpfs", SCRATCH, "tmpfs", MountFlags::empty(), None)?;
    let file = format!("{SCRATCH}/file");
    let covered = fs::write(&file, content).and_then(|()| Ok(mount_bind(&file, target)?));
    unmount(SCRATCH, UnmountFlags::DETACH)?;
    covered
}
