//! Network namespaces, held by descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

#[derive(Debug)]
pub struct NetNamespace(File);

impl NetNamespace {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn current() -> io::Result<Self> {
        Self::open("/proc/thread-self/ns/net")
    }

    /// A new, empty namespace. It lasts while this value, a socket or a process is in it.
    pub fn create() -> io::Result<Self> {
        on_own_thread(|| {
            unshare(UnshareFlags::NEWNET)?;
            Self::current()
        })
    }

    /// Moves the calling thread, and so whatever it starts later, into the namespace.
    pub fn enter(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(
            self.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?)
    }

    /// Runs `work` inside the namespace. Sockets that it opens stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        on_own_thread(|| self.enter().map(|()| work()))
    }

    pub fn is_same_as(&self, other: &Self) -> io::Result<bool> {
        let (ours, theirs) = (self.0.metadata()?, other.0.metadata()?);
        Ok((ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino()))
    }
}

impl AsFd for NetNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Gives the calling thread new namespaces of the named kinds.
pub fn unshare(kinds: UnshareFlags) -> io::Result<()> {
    // SAFETY: the only unsound case is a private descriptor table, which is masked out.
    Ok(unsafe { unshare_unsafe(kinds - UnshareFlags::FILES) }?)
}

/// Runs `work` on a new thread, so that it can change namespaces without affecting the caller.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
