//! Something that is wrong, or worth knowing, with what to do about it.

use serde::{Deserialize, Serialize};

use super::code::Code;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Info,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub message: String,
    /// A command is set in backticks.
    pub fix: String,
}

impl Finding {
    pub fn error(code: Code, message: impl ToString, fix: impl ToString) -> Self {
        Finding {
            code,
            severity: Severity::Error,
            message: message.to_string(),
            fix: fix.to_string(),
        }
    }

    pub fn warning(code: Code, message: impl ToString, fix: impl ToString) -> Self {
        Finding {
            severity: Severity::Warning,
            ..Finding::error(code, message, fix)
        }
    }

    pub fn info(code: Code, message: impl ToString, fix: impl ToString) -> Self {
        Finding {
            severity: Severity::Info,
            ..Finding::error(code, message, fix)
        }
    }

    /// Says on which node it was found.
    pub fn on(self, node: &str) -> Self {
        Finding {
            message: format!("on {node}, {}", self.message),
            ..self
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl std::fmt::Display for Severity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Info => "info",
        })
    }
}
