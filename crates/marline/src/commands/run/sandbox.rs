//! The pod's processes. They have a process namespace of their own, so none outlives `run`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use marline_cni::protocol::Attached;
use marline_model::dns;
use marline_netlink::namespace::NetNamespace;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use rustix::thread::UnshareFlags;

use super::args::Args;

pub const INIT_COMMAND: &str = "pod-init";

#[derive(clap::Args)]
pub struct InitArgs {
    parent: i32,
    host_name: String,
    hosts: String,
    resolv_conf: String,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub struct Sandbox(tokio::process::Child);

impl Sandbox {
    pub fn start(
        args: &Args,
        namespace: &NetNamespace,
        attached: &Attached,
    ) -> anyhow::Result<Sandbox> {
        let own: String = attached
            .addresses
            .iter()
            .map(|address| format!("{address}\t{}\n", args.name))
            .collect();
        let resolv_conf = attached.dns.as_ref().map(|(server, domain)| {
            let search = dns::search_list(&args.namespace, domain, marline_dns::search_domains());
            format!(
                "nameserver {server}\nsearch {}\noptions ndots:{}\n",
                search.join(" "),
                dns::NDOTS
            )
        });
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("marline")
            .args([
                INIT_COMMAND,
                &std::process::id().to_string(),
                &args.name,
                &format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n{own}"),
                &resolv_conf.unwrap_or_default(),
                "--",
            ])
            .args(&args.command);
        if let Some(address) = attached.addresses.first() {
            command.env("POD_IP", address.to_string());
        }
        if let Some(address) = attached.host_address {
            command.env("HOST_IP", address.to_string());
        }
        // A shell's `kill %1` signals the whole group, and must not reach the command before the
        // drain. In the foreground of a terminal, the command needs the group in order to read.
        // SAFETY: both calls only return a number, which is 0 for a group outside this PID
        // namespace.
        if unsafe { libc::tcgetpgrp(libc::STDIN_FILENO) != libc::getpgrp() } {
            command.process_group(0);
        }
        let namespace = namespace.try_clone()?;
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || namespace.enter()) };
        Ok(Sandbox(tokio::process::Command::from(command).spawn()?))
    }

    pub async fn ended(&mut self) -> anyhow::Result<ExitCode> {
        Ok(marline_lab::exit_code(self.0.wait().await?).into())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process(pid, signal);
        }
    }
}

/// The pod's first process. It sets up the namespaces and then becomes the command.
pub fn init(args: InitArgs) -> anyhow::Result<ExitCode> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    anyhow::ensure!(
        rustix::process::getppid() == Pid::from_raw(args.parent),
        "`marline run` has gone"
    );
    marline_lab::fork_into(UnshareFlags::NEWUTS).context("cannot make the pod's namespaces")?;
    rustix::system::sethostname(&args.host_name.as_bytes()[..args.host_name.len().min(63)])?;
    for (path, content) in [
        ("/etc/hosts", &args.hosts),
        ("/etc/resolv.conf", &args.resolv_conf),
    ]
    .into_iter()
    .filter(|(_, content)| !content.is_empty())
    {
        marline_lab::cover(path, content)
            .with_context(|| format!("cannot give the pod its {path}"))?;
    }
    let (program, arguments) = args.command.split_first().context("no command was given")?;
    let error = Command::new(program).args(arguments).exec();
    eprintln!("marline: cannot run {}: {error}", program.display());
    // These are the codes that a shell gives.
    Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    }))
}
