//! eBPF programs on a link's `tcx` hooks (Linux 6.6), and their maps.
//!
//! A program stays on its link when the process ends, and its maps with it, so nothing is pinned.
//! Links are looked up in the calling thread's network namespace.

mod code;

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

pub use code::{Code, Helper, Label, Operand, Operation, Place, Register, Test, Width};
use ipnet::{IpNet, Ipv6Net};
use rustix::io::Errno;

use crate::Error;
use crate::message::array;
use crate::socket::{allowing, last_errno};

const NAME_LEN: usize = 16;
/// The kernel's limit for one hook.
const MOST_PROGRAMS: usize = 64;

#[derive(Clone, Copy)]
enum Command {
    CreateMap = 0,
    UpdateElement = 2,
    Load = 5,
    Attach = 8,
    Detach = 9,
    OpenProgram = 13,
    Describe = 15,
    Query = 16,
}

/// The kernel's `bpf_attr`, whose fields are at other offsets for each command.
struct Request([u8; 96]);

impl Request {
    fn new() -> Self {
        Request([0; _])
    }

    fn bytes(mut self, offset: usize, value: &[u8]) -> Self {
        self.0[offset..][..value.len()].copy_from_slice(value);
        self
    }

    fn number(self, offset: usize, value: u32) -> Self {
        self.bytes(offset, &value.to_ne_bytes())
    }

    fn file(self, offset: usize, value: &OwnedFd) -> Self {
        self.number(offset, value.as_raw_fd() as u32)
    }

    fn pointer<T>(self, offset: usize, value: *const T) -> Self {
        self.bytes(offset, &(value.expose_provenance() as u64).to_ne_bytes())
    }

    fn name(self, offset: usize, name: &str) -> Self {
        self.bytes(offset, &name.as_bytes()[..name.len().min(NAME_LEN - 1)])
    }

    /// # Safety
    ///
    /// Each pointer in the request must be good for all that the command does with it.
    unsafe fn send(&mut self, command: Command) -> Result<i32, Errno> {
        let (start, length) = (self.0.as_mut_ptr(), self.0.len());
        // SAFETY: `start` and `length` describe the request, and the caller answers for the rest.
        match unsafe { libc::syscall(libc::SYS_bpf, command as i32, start, length) } {
            ..0 => Err(last_errno()),
            result => Ok(result as i32),
        }
    }

    /// # Safety
    ///
    /// As for `send`, and the command must be one that returns a new descriptor.
    unsafe fn open(&mut self, command: Command) -> Result<OwnedFd, Errno> {
        // SAFETY: the caller's promise.
        unsafe { self.send(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}

pub struct Map(OwnedFd);

impl Map {
    fn create(name: &str, kind: u32, sizes: [usize; 3], flags: u32) -> Result<Map, Error> {
        let [key, value, entries] = sizes.map(|size| size as u32);
        let fields = [kind, key, value, entries, flags].map(u32::to_ne_bytes);
        let mut request = Request::new()
            .bytes(0, fields.as_flattened())
            .name(28, name);
        // SAFETY: the request has no pointer.
        let created = unsafe { request.open(Command::CreateMap) };
        created
            .map(Map)
            .map_err(|errno| Error::from(errno).during(format_args!("create eBPF map {name}")))
    }

    /// Zeroed memory of which each CPU has its own, under the 32-bit key 0. At most 32 KiB.
    pub fn for_each_cpu(name: &str, length: usize) -> Result<Map, Error> {
        const PER_CPU_ARRAY: u32 = 6;
        Map::create(name, PER_CPU_ARRAY, [4, length, 1], 0)
    }

    /// A key is the 32-bit number 128 and then an IPv6 or IPv4-mapped address.
    pub fn of_ranges(name: &str, ranges: &[IpNet]) -> Result<Map, Error> {
        const PREFIX_TRIE: u32 = 11;
        const NO_PREALLOCATION: u32 = 1;
        let sizes = [20, 1, ranges.len().max(1)];
        let map = Map::create(name, PREFIX_TRIE, sizes, NO_PREALLOCATION)?;
        for range in ranges {
            let wide = match range {
                IpNet::V4(v4) => {
                    Ipv6Net::new_assert(v4.addr().to_ipv6_mapped(), v4.prefix_len() + 96)
                }
                IpNet::V6(v6) => *v6,
            };
            let length = u32::from(wide.prefix_len()).to_ne_bytes();
            let (key, value) = ([&length[..], &wide.addr().octets()].concat(), [0u8]);
            let mut request = Request::new()
                .file(0, &map.0)
                .pointer(8, key.as_ptr())
                .pointer(16, value.as_ptr());
            // SAFETY: the kernel reads a key and a value of the sizes that the map was made with.
            unsafe { request.send(Command::UpdateElement) }.map_err(|errno| {
                Error::from(errno).during(format_args!("add {range} to eBPF map {name}"))
            })?;
        }
        Ok(map)
    }
}

/// Each comes before the link's qdisc for that direction.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    Arriving = 46,
    Leaving = 47,
}

pub struct Program {
    file: OwnedFd,
    id: u32,
    name: String,
}

impl Program {
    /// The name has at most 15 letters, digits and underscores.
    pub fn load(name: &str, code: &Code) -> Result<Program, Error> {
        const CLASSIFIER: u32 = 3;
        let failed = |errno| Error::from(errno).during(format_args!("load eBPF program {name}"));
        let instructions = code.assemble().map_err(failed)?;
        let request = || {
            Request::new()
                .number(0, CLASSIFIER)
                .number(4, instructions.len() as u32)
                .pointer(8, instructions.as_ptr())
                .pointer(16, c"Apache-2.0".as_ptr())
                .name(48, name)
        };
        // SAFETY: the kernel reads that many instructions, and the licence up to its NUL.
        let loaded = unsafe { request().open(Command::Load) };
        loaded.and_then(Program::of).map_err(|errno| {
            let mut log = vec![0u8; 4096];
            let mut again = request()
                .number(24, 1)
                .number(28, log.len() as u32)
                .pointer(32, log.as_mut_ptr());
            // SAFETY: as above, and the kernel writes no more than the log's length.
            drop(unsafe { again.open(Command::Load) });
            // The verifier's last line is statistics, and the one before is its objection.
            let text = String::from_utf8_lossy(&log);
            let objection = text.trim_end_matches('\0').lines().rev().nth(1);
            failed(errno).because(objection)
        })
    }

    fn of(file: OwnedFd) -> Result<Program, Errno> {
        let mut description = [0u8; 64 + NAME_LEN];
        let mut request = Request::new()
            .file(0, &file)
            .number(4, description.len() as u32)
            .pointer(8, description.as_mut_ptr());
        // SAFETY: the kernel writes no more than that length. The pointers inside are null.
        unsafe { request.send(Command::Describe) }?;
        let name = String::from_utf8_lossy(&description[64..]);
        Ok(Program {
            file,
            id: array(&description, 4).map_or(0, u32::from_ne_bytes),
            name: name.trim_end_matches('\0').to_owned(),
        })
    }

    /// Puts it in the place of its namesake, or else after the hook's other programs.
    /// The first one on a hook takes an RCU grace period, during which no link can be changed.
    pub fn attach(&self, link: u32, side: Side) -> Result<(), Error> {
        let hook = Hook { link, side };
        let attach = || match hook.find(&self.name)? {
            Some(old) if old.id == self.id => Ok(()),
            old => hook.change(Command::Attach, self, old.as_ref()),
        };
        attach().map_err(|errno| {
            Error::from(errno).during(format_args!("attach eBPF program {}", self.name))
        })
    }

    /// Returns whether a program of that name was there. Takes as long as the first `attach`.
    pub fn detach(name: &str, link: u32, side: Side) -> Result<bool, Error> {
        let (hook, mut found) = (Hook { link, side }, false);
        let outcome = hook.find(name).and_then(|program| {
            found = program.is_some();
            program.map_or(Ok(()), |it| hook.change(Command::Detach, &it, None))
        });
        allowing(outcome.map_err(Error::from), &[Errno::NODEV, Errno::NOENT])
            .map(|()| found)
            .map_err(|error| error.during(format_args!("detach eBPF program {name}")))
    }
}

/// Fails if the kernel has no such hooks, or this process may not use them.
pub fn check() -> Result<(), Error> {
    const LOOPBACK: u32 = 1;
    let hook = Hook {
        link: LOOPBACK,
        side: Side::Arriving,
    };
    hook.programs()
        .map(drop)
        .map_err(|errno| Error::from(errno).during("list a link's eBPF programs"))
}

struct Hook {
    link: u32,
    side: Side,
}

impl Hook {
    fn programs(&self) -> Result<Vec<u32>, Errno> {
        let mut ids = vec![0u32; MOST_PROGRAMS];
        let mut request = Request::new()
            .number(0, self.link)
            .number(4, self.side as u32)
            .pointer(16, ids.as_mut_ptr())
            .number(24, ids.len() as u32);
        // SAFETY: the kernel writes no more than that many numbers.
        unsafe { request.send(Command::Query) }?;
        ids.truncate(array(&request.0, 24).map_or(0, u32::from_ne_bytes) as usize);
        Ok(ids)
    }

    fn find(&self, name: &str) -> Result<Option<Program>, Errno> {
        for id in self.programs()? {
            // SAFETY: the request has no pointer.
            let opened = unsafe { Request::new().number(0, id).open(Command::OpenProgram) };
            match opened.and_then(Program::of) {
                Ok(program) if program.name == name => return Ok(Some(program)),
                Ok(_) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(None)
    }

    fn change(
        &self,
        command: Command,
        program: &Program,
        replaced: Option<&Program>,
    ) -> Result<(), Errno> {
        const REPLACE: u32 = 4;
        let mut request = Request::new()
            .number(0, self.link)
            .file(4, &program.file)
            .number(8, self.side as u32);
        if let Some(old) = replaced {
            request = request.number(12, REPLACE).file(16, &old.file);
        }
        // SAFETY: the request has no pointer.
        unsafe { request.send(command) }.map(drop)
    }
}
