//! The `bpf` system call.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use marline_netlink::{Errno, last_errno};

use crate::uapi::constants::BPF_OBJ_NAME_LEN;

/// More than any command here needs. `BPF_PROG_QUERY` writes fields beyond those that
/// `bpf_attr_query` declares, whatever size it is told.
const ATTR_LEN: usize = 96;

/// The kernel's `union bpf_attr`, with the member for one command.
#[repr(C)]
union Attr<T: Copy> {
    member: T,
    zeroes: [u8; ATTR_LEN],
}

/// Runs `command`, and leaves in `member` what the kernel wrote to it.
///
/// # Safety
///
/// `member` must be the `bpf_attr_*` for the command, and each pointer in it must be valid for all
/// that the command does with it.
pub unsafe fn bpf<T: Copy>(command: i32, member: &mut T) -> Result<i32, Errno> {
    let mut attr = Attr {
        zeroes: [0; ATTR_LEN],
    };
    attr.member = *member;
    // SAFETY: the pointer and size describe `attr`, and the caller answers for what is in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut attr, size_of_val(&attr)) };
    if result < 0 {
        return Err(last_errno());
    }
    // SAFETY: a `bpf_attr_*` has only integers, so whatever the kernel wrote is valid.
    *member = unsafe { attr.member };
    Ok(result as i32)
}

/// # Safety
///
/// As for [`bpf`], and the command must be one that returns a new descriptor.
pub unsafe fn bpf_open<T: Copy>(command: i32, mut member: T) -> Result<OwnedFd, Errno> {
    // SAFETY: the caller's promise. Nothing else owns a new descriptor.
    unsafe { bpf(command, &mut member).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn pointer<T>(value: *const T) -> u64 {
    value.expose_provenance() as u64
}

pub fn descriptor(fd: &OwnedFd) -> u32 {
    fd.as_raw_fd() as u32
}

/// The name of a map or program, cut short to leave room for its NUL.
pub fn object_name(name: &str) -> [u8; BPF_OBJ_NAME_LEN] {
    let mut bytes = [0; BPF_OBJ_NAME_LEN];
    let length = name.len().min(BPF_OBJ_NAME_LEN - 1);
    bytes[..length].copy_from_slice(&name.as_bytes()[..length]);
    bytes
}
