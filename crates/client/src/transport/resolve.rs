//! The addresses of the API's name.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use http::Uri;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::dial::DialError;

/// The resolver waits 5 s for each silent nameserver, and resolv.conf may have three.
const LOOKUP_TIME: Duration = Duration::from_secs(25);
/// How long a look-up gets when there is an earlier answer to fall back on.
const REFRESH_TIME: Duration = Duration::from_secs(1);

pub struct Endpoint {
    /// Without the brackets of an IPv6 address.
    pub host: String,
    pub port: u16,
    /// The last answer. It keeps the API within reach while DNS is down, which may be this agent's
    /// to repair.
    known: Arc<Mutex<Vec<SocketAddr>>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Endpoint {
    pub fn of(url: &Uri) -> Self {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let default_port = match url.scheme_str() {
            Some("http") => 80,
            Some("socks5" | "socks5h") => 1080,
            _ => 443,
        };
        Endpoint {
            host: host.to_owned(),
            port: url.port_u16().unwrap_or(default_port),
            known: Arc::default(),
        }
    }

    pub async fn addresses(&self) -> Result<Vec<SocketAddr>, DialError> {
        if let Ok(address) = self.host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(address, self.port)]);
        }
        let limit = match locked(&self.known).len() {
            0 => LOOKUP_TIME,
            _ => REFRESH_TIME,
        };
        let (done, ended) = oneshot::channel();
        let (target, known) = ((self.host.clone(), self.port), self.known.clone());
        // The runtime would wait for a thread of its own before it let the process end.
        let look_up = move || {
            let found = target.to_socket_addrs();
            let _ = done.send(found.map(|found| *locked(&known) = found.collect()));
        };
        let thread = std::thread::Builder::new().name("resolve".to_owned());
        thread.spawn(look_up).map_err(DialError::of)?;
        let outcome = timeout(limit, ended).await;
        let known = locked(&self.known).clone();
        let cause = match outcome {
            _ if !known.is_empty() => return Ok(known),
            Ok(Ok(Err(error))) => error.to_string(),
            _ => "no nameserver answers".to_owned(),
        };
        Err(DialError(format!("cannot resolve {}: {cause}", self.host)))
    }
}
