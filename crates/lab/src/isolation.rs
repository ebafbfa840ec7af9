//! Moves a process into namespaces of its own, under an init that ends everything in them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fs, io, mem};

use marline_netlink::namespace::unshare;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount,
};
use rustix::process::{
    Pid, Signal, WaitOptions, getegid, geteuid, kill_process, set_parent_process_death_signal, wait,
};
use rustix::thread::UnshareFlags;

const FORWARDED: [i32; 6] = [
    libc::SIGTERM,
    libc::SIGINT,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
];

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
    /// Root only over what is made inside.
    UserNamespace,
    /// The caller's own, for programs that a user namespace does not satisfy.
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
    // The init learns from this pipe whether its parent died before it could ask to die with it.
    let (parent_alive, held) = rustix::pipe::pipe_with(
        rustix::pipe::PipeFlags::CLOEXEC | rustix::pipe::PipeFlags::NONBLOCK,
    )?;
    fork_and_supervise()?;
    drop(held);
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::io::read(&parent_alive, &mut [0; 1]) == Ok(0) {
        std::process::exit(1);
    }
    // Where parts of /proc are masked, as in a container, the kernel refuses; the old one will do.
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
    // Any folder will do to mount on for a moment; the file stays when it is unmounted.
    const SCRATCH: &str = "/dev";
    let target = match fs::canonicalize(path) {
        Ok(target) => target,
        // In a lab, a link into /run leads nowhere.
        Err(_) if let Ok(link) = fs::read_link(path) => {
            let target = std::path::Path::new("/etc").join(link);
            target.parent().map(fs::create_dir_all).transpose()?;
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

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1) as u8
}

/// Returns in the child. The parent passes signals on, reaps orphans, and exits with the child.
fn fork_and_supervise() -> io::Result<()> {
    // SAFETY: the sets are plain memory, initialised by `sigemptyset` and `sigprocmask`. The
    // process has one thread, so the child may go on running any code.
    let (signals, child) = unsafe {
        let (mut signals, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut signals);
        FORWARDED
            .iter()
            .chain(&[libc::SIGCHLD])
            .for_each(|signal| _ = libc::sigaddset(&mut signals, *signal));
        libc::sigprocmask(libc::SIG_BLOCK, &signals, &mut before);
        let child = libc::fork();
        let error = io::Error::last_os_error();
        if child <= 0 {
            libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            return if child == 0 { Ok(()) } else { Err(error) };
        }
        (signals, Pid::from_raw_unchecked(child))
    };
    loop {
        // SAFETY: `sigwaitinfo` only fills in `info`.
        let (number, info) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            (libc::sigwaitinfo(&signals, &mut info), info)
        };
        // What the terminal sends has reached the child already.
        if let Some(signal) = Signal::from_named_raw(number)
            .filter(|_| number != libc::SIGCHLD && info.si_code != libc::SI_KERNEL)
        {
            let _ = kill_process(child, signal);
        }
        while let Ok(Some((ended, status))) = wait(WaitOptions::NOHANG) {
            if ended == child {
                std::process::exit(exit_code(ExitStatus::from_raw(status.as_raw())).into());
            }
        }
    }
}
