//! A host: a named network namespace that programs can be run in.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{fs, io};

use marline_netlink::namespace::{NetNamespace, on_own_thread, unshare};
use marline_netlink::route::Routing;
use marline_netlink::sysctl;
use rustix::thread::UnshareFlags;

/// Where `ip netns` looks too.
const NAMESPACES: &str = "/run/netns";

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub namespace: Arc<NetNamespace>,
}

impl Host {
    fn path(name: &str) -> PathBuf {
        PathBuf::from(NAMESPACES).join(name)
    }

    /// A host with nothing but a loopback interface.
    pub fn create(name: &str) -> io::Result<Host> {
        fs::create_dir_all(NAMESPACES)?;
        fs::File::create_new(Host::path(name))?;
        on_own_thread(|| {
            unshare(UnshareFlags::NEWNET)?;
            rustix::mount::mount_bind("/proc/thread-self/ns/net", Host::path(name))?;
            prepare_namespace(&mut Routing::open().map_err(io::Error::other)?)
        })?;
        Host::open(name)
    }

    pub fn open(name: &str) -> io::Result<Host> {
        Ok(Host {
            name: name.to_owned(),
            namespace: Arc::new(NetNamespace::open(Host::path(name))?),
        })
    }

    pub fn names() -> io::Result<Vec<String>> {
        let mut names = fs::read_dir(NAMESPACES)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    /// A command that runs in the host's network and under its name.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, host) = (Command::new(program), self.clone());
        // SAFETY: the closure makes three system calls and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                host.namespace.enter()?;
                unshare(UnshareFlags::NEWUTS)?;
                Ok(rustix::system::sethostname(host.name.as_bytes())?)
            });
        }
        command
    }
}

/// Sets up the calling thread's new network namespace, and brings its loopback link up.
pub(crate) fn prepare_namespace(routing: &mut Routing) -> io::Result<()> {
    // A new namespace inherits this from the machine.
    sysctl::ensure("net/ipv4/ip_forward", "0").map_err(io::Error::other)?;
    // No address here can be a duplicate, and IPv6 duplicate address detection takes a second.
    let _ = sysctl::ensure("net/ipv6/conf/default/accept_dad", "0");
    routing
        .link("lo")
        .and_then(|link| routing.bring_up(&link))
        .map_err(io::Error::other)
}
