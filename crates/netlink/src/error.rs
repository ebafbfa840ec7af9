//! The error of every call into the kernel.

use std::fmt::{self, Display};

use rustix::io::Errno;

/// What the kernel refused, and why.
#[derive(Debug, Clone)]
pub struct Error {
    action: String,
    pub errno: Errno,
    detail: Option<String>,
}

impl Error {
    /// Names what was attempted, in words that can follow "cannot".
    pub fn during(self, action: impl Display) -> Self {
        Self {
            action: action.to_string(),
            ..self
        }
    }

    /// Adds the kernel's own explanation, such as an extended ACK's message.
    pub fn because(self, detail: Option<&str>) -> Self {
        Self {
            detail: detail.map(str::to_owned),
            ..self
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.action, self.errno)?;
        match &self.detail {
            Some(detail) => write!(f, ": {detail}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self {
            action: "talk to the kernel".into(),
            errno,
            detail: None,
        }
    }
}

/// Treats the listed errors as success, as when removing what is already gone.
pub(crate) fn allowing(result: Result<(), Error>, harmless: &[Errno]) -> Result<(), Error> {
    match result {
        Err(error) if harmless.contains(&error.errno) => Ok(()),
        other => other,
    }
}

/// The `errno` of the calling thread's last failed call through `libc`.
pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
