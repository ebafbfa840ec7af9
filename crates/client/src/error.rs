//! How a request fails.

use std::time::Duration;

use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot reach the API at {server}: {cause}")]
    Unreachable { server: String, cause: String },
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        retry_after: Option<Duration>,
    },
    #[error("the API sent something unreadable: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        if let ApiError::Refused { code, .. } = self {
            Some(*code)
        } else {
            None
        }
    }

    /// Reads a Kubernetes `Status` object. `code` counts only if the body has none.
    pub(crate) fn from_status(code: u16, body: &[u8], retry_after: Option<Duration>) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = status["message"]
            .as_str()
            .map_or_else(|| format!("the API answered {code}"), str::to_owned);
        ApiError::Refused {
            code: status["code"].as_u64().map_or(code, |code| code as u16),
            message,
            retry_after,
        }
    }
}

/// The innermost error, since the layers around it only repeat that a request failed.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    let text = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string();
    if text.contains("close_notify") {
        "it closed the connection".to_owned()
    } else {
        text
    }
}
