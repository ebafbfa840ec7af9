//! Attaching programs to a link's `tcx` hooks, and detaching them.

use marline_netlink::{Errno, Error};

use crate::program::Program;
use crate::syscall::{bpf, descriptor, pointer};
use crate::uapi::constants::*;
use crate::uapi::structs::{bpf_attr_prog_attach, bpf_attr_query};

/// The kernel's limit for the programs on one hook.
const BPF_MPROG_MAX: usize = 64;
/// `lo` has this index in every network namespace.
const LOOPBACK_IFINDEX: u32 = 1;

/// Each hook comes before the link's qdisc for that direction.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum AttachType {
    TcxIngress = BPF_TCX_INGRESS,
    TcxEgress = BPF_TCX_EGRESS,
}

impl Program {
    /// Replaces the hook's program of the same name, or else goes after its other programs.
    /// The first one on a hook takes an RCU grace period, during which no link can be changed.
    pub fn attach(&self, ifindex: u32, attach_type: AttachType) -> Result<(), Error> {
        let hook = Hook {
            ifindex,
            attach_type,
        };
        let attach = || match hook.find(&self.name)? {
            Some(old) if old.id == self.id => Ok(()),
            old => hook.change(BPF_PROG_ATTACH, self, old.as_ref()),
        };
        attach().map_err(|errno| {
            Error::from(errno).during(format_args!("attach eBPF program {}", self.name))
        })
    }

    /// Returns whether a program of that name was there. Takes as long as the first `attach`.
    pub fn detach(name: &str, ifindex: u32, attach_type: AttachType) -> Result<bool, Error> {
        let hook = Hook {
            ifindex,
            attach_type,
        };
        let (found, outcome) = match hook.find(name) {
            Ok(Some(program)) => (true, hook.change(BPF_PROG_DETACH, &program, None)),
            Ok(None) => (false, Ok(())),
            Err(errno) => (false, Err(errno)),
        };
        match outcome {
            // The link or the program may have gone meanwhile.
            Ok(()) | Err(Errno::NODEV | Errno::NOENT) => Ok(found),
            Err(errno) => {
                Err(Error::from(errno).during(format_args!("detach eBPF program {name}")))
            }
        }
    }
}

/// Fails if the kernel has no `tcx` hooks, or this process may not use them.
pub fn check() -> Result<(), Error> {
    let hook = Hook {
        ifindex: LOOPBACK_IFINDEX,
        attach_type: AttachType::TcxIngress,
    };
    hook.program_ids()
        .map(drop)
        .map_err(|errno| Error::from(errno).during("list a link's eBPF programs"))
}

struct Hook {
    ifindex: u32,
    attach_type: AttachType,
}

impl Hook {
    fn program_ids(&self) -> Result<Vec<u32>, Errno> {
        let mut ids = vec![0u32; BPF_MPROG_MAX];
        let mut attr = bpf_attr_query {
            target_ifindex: self.ifindex,
            attach_type: self.attach_type as u32,
            prog_ids: pointer(ids.as_mut_ptr()),
            count: ids.len() as u32,
            ..Default::default()
        };
        // SAFETY: the kernel writes no more than `count` ids.
        unsafe { bpf(BPF_PROG_QUERY, &mut attr) }?;
        ids.truncate(attr.count as usize);
        Ok(ids)
    }

    fn find(&self, name: &str) -> Result<Option<Program>, Errno> {
        for id in self.program_ids()? {
            match Program::from_id(id) {
                Ok(program) if program.name == name => return Ok(Some(program)),
                // ENOENT: the program has been unloaded since the query.
                Ok(_) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(None)
    }

    /// `command` is `BPF_PROG_ATTACH` or `BPF_PROG_DETACH`.
    fn change(
        &self,
        command: i32,
        program: &Program,
        replaced: Option<&Program>,
    ) -> Result<(), Errno> {
        let mut attr = bpf_attr_prog_attach {
            target_ifindex: self.ifindex,
            attach_bpf_fd: descriptor(&program.fd),
            attach_type: self.attach_type as u32,
            ..Default::default()
        };
        if let Some(old) = replaced {
            attr.attach_flags = BPF_F_REPLACE;
            attr.replace_bpf_fd = descriptor(&old.fd);
        }
        // SAFETY: the request has no pointer.
        unsafe { bpf(command, &mut attr) }.map(drop)
    }
}
