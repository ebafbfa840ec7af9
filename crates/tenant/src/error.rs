//! Why a delegation cannot start, or a Service cannot be served.

use marline_client::ApiError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Tls(#[from] marline_tls::TlsError),
    #[error("{0}")]
    Other(String),
}
