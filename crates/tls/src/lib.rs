//! HTTPS for marline's two servers, the embedded API and the tenant webhook. Neither has anyone to
//! issue it a certificate, so each makes its own authority and hands that to its clients.

mod authority;
mod listener;

pub use authority::{Authority, TlsError};
pub use listener::{Body, Handler, client_address, note_authenticated, serve};
