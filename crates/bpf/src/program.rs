//! Loading programs, and opening those that are loaded.

use std::os::fd::OwnedFd;

use marline_netlink::{Errno, Error};

use crate::assembler::Assembler;
use crate::syscall::{bpf, bpf_open, descriptor, object_name, pointer};
use crate::uapi::constants::*;
use crate::uapi::structs::{
    bpf_attr_get_fd_by_id, bpf_attr_info, bpf_attr_prog_load, bpf_prog_info,
};

/// The kernel keeps the end of a longer log, which is where the objection is.
const VERIFIER_LOG_LEN: usize = 4096;
/// The least detailed `log_level` that gives a log.
const BPF_LOG_LEVEL1: u32 = 1;

pub struct Program {
    pub(crate) fd: OwnedFd,
    pub(crate) id: u32,
    pub(crate) name: String,
}

impl Program {
    /// The name has at most 15 letters, digits and underscores.
    pub fn load(name: &str, code: &Assembler) -> Result<Program, Error> {
        let failed = |errno| Error::from(errno).during(format_args!("load eBPF program {name}"));
        let instructions = code.assemble().map_err(failed)?;
        let attr = bpf_attr_prog_load {
            prog_type: BPF_PROG_TYPE_SCHED_CLS,
            insn_cnt: instructions.len() as u32,
            insns: pointer(instructions.as_ptr()),
            license: pointer(c"Apache-2.0".as_ptr()),
            prog_name: object_name(name),
            ..Default::default()
        };
        // SAFETY: the kernel reads that many instructions, and the licence up to its NUL.
        let loaded = unsafe { bpf_open(BPF_PROG_LOAD, attr) };
        loaded.and_then(Program::from_fd).map_err(|errno| {
            // SAFETY: as above.
            let objection = unsafe { verifier_objection(attr) };
            failed(errno).because(objection.as_deref())
        })
    }

    pub(crate) fn from_id(prog_id: u32) -> Result<Program, Errno> {
        // SAFETY: the request has no pointer.
        let fd = unsafe { bpf_open(BPF_PROG_GET_FD_BY_ID, bpf_attr_get_fd_by_id { prog_id }) }?;
        Program::from_fd(fd)
    }

    fn from_fd(fd: OwnedFd) -> Result<Program, Errno> {
        let mut info = bpf_prog_info::default();
        let mut attr = bpf_attr_info {
            bpf_fd: descriptor(&fd),
            info_len: size_of_val(&info) as u32,
            info: pointer(&raw mut info),
        };
        // SAFETY: the kernel writes no more than `info_len`. The pointers inside `info` are null.
        unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attr) }?;
        let name = String::from_utf8_lossy(&info.name);
        Ok(Program {
            fd,
            id: info.id,
            name: name.trim_end_matches('\0').to_owned(),
        })
    }
}

/// Loads a refused program again, this time with the log that slows the verifier down.
///
/// # Safety
///
/// The pointers in `attr` must be valid for `BPF_PROG_LOAD`.
unsafe fn verifier_objection(mut attr: bpf_attr_prog_load) -> Option<String> {
    let mut log = vec![0u8; VERIFIER_LOG_LEN];
    attr.log_level = BPF_LOG_LEVEL1;
    attr.log_size = log.len() as u32;
    attr.log_buf = pointer(log.as_mut_ptr());
    // SAFETY: the caller's promise, and the kernel writes no more than the log's length.
    drop(unsafe { bpf_open(BPF_PROG_LOAD, attr) });
    // The verifier's last line is statistics, and the one before is its objection.
    let text = String::from_utf8_lossy(&log);
    let objection = text.trim_end_matches('\0').lines().rev().nth(1);
    objection.map(str::to_owned)
}
