//! How a request fails.

use std::time::Duration;

use kube::client::{AuthError, RustlsTlsError};
use kube::config::KubeconfigError;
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

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        match self {
            ApiError::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// Whether an API that is starting, stopping or busy fails in this way. One that is starting
    /// answers 401, 403 and 404 until it has loaded its accounts, roles and CRDs.
    pub fn may_pass(&self) -> bool {
        matches!(self.code(), None | Some(401 | 403 | 404 | 429 | 500..))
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

type Cause<'a> = &'a (dyn std::error::Error + 'static);

pub(crate) fn causes(error: Cause<'_>) -> impl Iterator<Item = Cause<'_>> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// Other words for those of kube's errors that quote their input, which may be a credential.
fn without_secrets(error: Cause) -> Option<String> {
    if let Some(KubeconfigError::Parse(error)) = error.downcast_ref() {
        let place = error.location().map_or_else(String::new, |place| {
            format!(" at line {}, column {}", place.line(), place.column())
        });
        return Some(format!(
            "it cannot be parsed{place}; look for a tab, wrong indentation or a value of the wrong \
             type"
        ));
    }
    if let Some(RustlsTlsError::InvalidIdentityPem(_)) = error.downcast_ref() {
        return Some("the client certificate or its key is not valid PEM".to_owned());
    }
    match error.downcast_ref()? {
        AuthError::AuthExecRun { cmd, out } => Some(format!(
            "the credential plugin {cmd} failed ({}); run it to see why",
            out.status
        )),
        AuthError::AuthExecParse(_) => {
            Some("the credential plugin printed no ExecCredential".to_owned())
        }
        _ => None,
    }
}

/// An error with all that lies behind it.
pub(crate) fn chain(error: Cause) -> String {
    causes(error).find_map(without_secrets).unwrap_or_else(|| {
        let mut text = error.to_string();
        for cause in causes(error).map(ToString::to_string) {
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        text
    })
}

/// The innermost error, since the layers around it only repeat that a request failed.
pub(crate) fn root_cause(error: Cause) -> String {
    let text = causes(error).find_map(without_secrets);
    let text = text.unwrap_or_else(|| causes(error).last().unwrap_or(error).to_string());
    if text.contains("close_notify") {
        "it closed the connection".to_owned()
    } else {
        text
    }
}
