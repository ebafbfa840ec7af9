//! The API's HTTP side: from a request to a read or a write, and back to a response.

mod api;
mod columns;
mod discovery;
mod read;
mod request;
mod response;
mod route;
mod table;
#[cfg(test)]
mod tests;
mod watch;
mod write;

pub use api::Api;
pub use route::answer;
