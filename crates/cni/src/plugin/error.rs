//! A failure as the runtime is told of it.

use crate::protocol::Failure;

/// The specification's error codes. It leaves those from 100 on to the plugin.
#[derive(Clone, Copy)]
pub enum ErrorCode {
    IncompatibleVersion = 1,
    UnknownContainer = 3,
    InvalidEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    InvalidConfig = 7,
    TryAgainLater = 11,
    NotAvailable = 50,
    /// Not available, and running containers may be affected too.
    LimitedConnectivity = 51,
    Other = 100,
}

pub struct CniError {
    pub code: ErrorCode,
    pub message: String,
}

impl CniError {
    pub fn new(code: ErrorCode, message: impl ToString) -> Self {
        CniError {
            code,
            message: message.to_string(),
        }
    }
}

impl From<Failure> for CniError {
    fn from(failure: Failure) -> Self {
        let code = if failure.transient {
            ErrorCode::TryAgainLater
        } else {
            ErrorCode::Other
        };
        CniError::new(code, failure)
    }
}
