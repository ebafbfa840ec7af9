//! A parent process that stands in for its child, as an init does.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, mem};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

const FORWARDED: [i32; 6] = [
    libc::SIGTERM,
    libc::SIGINT,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
];

/// The exit code as a shell reports it: 128 plus the signal's number if a signal ended the process.
pub fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1) as u8
}

/// Returns in the child. The parent passes signals on, reaps orphans, and exits with the child.
pub(crate) fn fork_and_supervise() -> io::Result<()> {
    // SAFETY: the sets are plain memory, initialised by `sigemptyset` and `sigprocmask`. The
    // process has one thread, so the child may go on running any code.
    let (signals, child) = unsafe {
        let (mut signals, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut signals);
        for signal in FORWARDED.into_iter().chain([libc::SIGCHLD]) {
            libc::sigaddset(&mut signals, signal);
        }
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
        // A signal from the terminal goes to the whole process group, so the child has it already.
        let is_from_terminal = info.si_code == libc::SI_KERNEL;
        if number != libc::SIGCHLD
            && !is_from_terminal
            && let Some(signal) = Signal::from_named_raw(number)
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
