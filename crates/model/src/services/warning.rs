//! What the owner of a Service has to be told.

use std::fmt;

use super::frontends::{MAX_FRONTENDS, MAX_TARGETS};
use crate::net::Frontend;
use crate::objects::Name;

#[derive(Debug, PartialEq)]
pub struct Warning {
    pub service: Name,
    /// `kubectl describe` finds an object's Events by it.
    pub uid: Box<str>,
    pub problem: Problem,
}

#[derive(Debug, PartialEq)]
pub enum Problem {
    /// Another Service has this frontend, which is the first of those that it has won.
    AddressInUse {
        frontend: Frontend,
        winner: Name,
    },
    TooLarge,
}

impl Problem {
    /// The `reason` of its Event.
    pub fn reason(&self) -> &'static str {
        match self {
            Problem::AddressInUse { .. } => "AddressInUse",
            Problem::TooLarge => "TooLarge",
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Problem::AddressInUse { frontend, winner } => {
                write!(f, "{frontend} belongs to Service {winner}")
            }
            Problem::TooLarge => write!(
                f,
                "its last ports are not served: its ports times its addresses are over \
                 {MAX_FRONTENDS}, or those times its endpoints are over {MAX_TARGETS}; split the \
                 Service"
            ),
        }
    }
}
