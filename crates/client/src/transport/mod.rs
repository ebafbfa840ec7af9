//! The way to the API: credentials that follow their files, over connections that notice when they
//! are dead.

mod connections;
mod dial;
mod http2;
mod proxy;
mod resolve;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::client::ConfigExt;
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder};

use self::connections::Connections;
pub(crate) use self::dial::DialError;
use self::dial::Dialer;
pub(crate) use self::proxy::Proxy;
use crate::access::{ConnectError, Settings, Source};
use crate::error::chain;

/// Credentials are read again before a request, unless they were read this lately.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// One set of credentials, with the connections that were made with it.
#[derive(Clone)]
pub(crate) struct Session {
    pub kube: kube::Client,
    /// Counts the changes of credentials.
    pub generation: u64,
}

#[derive(Clone)]
pub(crate) struct Transport(Arc<Mutex<State>>);

struct State {
    session: Session,
    /// `None` for credentials that cannot change.
    renewal: Option<Renewal>,
}

struct Renewal {
    source: Source,
    settings: Settings,
    read_at: Instant,
    plugin_ran_at: Instant,
    /// Why the last reading failed, so that it is logged once.
    failure: Option<String>,
}

/// Blocks while a credential plugin runs.
fn open(settings: &Settings) -> Result<kube::Client, ConnectError> {
    let config = &settings.config;
    let blame = |error: kube::Error| ConnectError::new("the credentials", chain(&error));
    let authentication = config.auth_layer().map_err(blame)?;
    let tls = match config.cluster_url.scheme_str() {
        Some("https") => Some(config.rustls_client_config().map_err(blame)?),
        _ => None,
    };
    let dialer = Dialer::new(config, tls, settings.proxy.clone())
        .map_err(|cause| ConnectError::new("the API's name", cause))?;
    let connections = Arc::new(Connections::new(dialer));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(authentication)
        .layer(config.extra_headers_layer().map_err(blame)?)
        .map_err(BoxError::from)
        .service_fn(move |request| connections.clone().send(request));
    Ok(kube::Client::new(service, &config.default_namespace))
}

impl Transport {
    pub fn new(source: Source, settings: Settings) -> Result<Self, ConnectError> {
        let kube = open(&settings)?;
        let renewal = source.can_be_read_again().then(|| Renewal {
            source,
            settings,
            read_at: Instant::now(),
            plugin_ran_at: Instant::now(),
            failure: None,
        });
        Ok(Transport::of(kube, renewal))
    }

    #[cfg(test)]
    pub fn fixed(kube: kube::Client) -> Self {
        Transport::of(kube, None)
    }

    fn of(kube: kube::Client, renewal: Option<Renewal>) -> Self {
        let session = Session {
            kube,
            generation: 0,
        };
        Transport(Arc::new(Mutex::new(State { session, renewal })))
    }

    /// The session for the next request. `rejected` is one that the API has just answered with 401.
    pub async fn session(&self, rejected: Option<&Session>) -> Session {
        let mut state = self.0.clone().lock_owned().await;
        let current = state.session.clone();
        let is_rejected = rejected.is_some_and(|it| it.generation == current.generation);
        let is_due = |renewal: &Renewal| is_rejected || renewal.read_at.elapsed() > REREAD_AFTER;
        if !state.renewal.as_ref().is_some_and(is_due) {
            return current;
        }
        // The lock goes along, so that a plugin that hangs is not started again by each request.
        let renewed = tokio::task::spawn_blocking(move || {
            state.renew(is_rejected);
            state.session.clone()
        });
        renewed.await.unwrap_or(current)
    }
}

impl State {
    /// Credentials that cannot be read, as in the middle of their renewal, leave the old in use.
    fn renew(&mut self, is_rejected: bool) {
        let Some(renewal) = &mut self.renewal else {
            return;
        };
        let outcome = renewal.reopen(is_rejected);
        let failure = outcome.as_ref().err().map(ToString::to_string);
        if let Some(cause) = failure.as_ref().filter(|_| failure != renewal.failure) {
            tracing::warn!("{cause}. The earlier credentials stay in use.");
        }
        (renewal.read_at, renewal.failure) = (Instant::now(), failure);
        if let Ok(Some(kube)) = outcome {
            let generation = self.session.generation + 1;
            self.session = Session { kube, generation };
        }
    }
}

impl Renewal {
    /// Returns nothing if the credentials are as they were.
    fn reopen(&mut self, is_rejected: bool) -> Result<Option<kube::Client>, ConnectError> {
        let settings = self.source.load()?;
        if settings.config.cluster_url != self.settings.config.cluster_url {
            let cause = "it names another API server; restart marline to move there";
            return Err(ConnectError::new("the changed kubeconfig", cause));
        }
        // What a plugin gave can expire or be revoked with no change to any file.
        let asks_plugin = is_rejected
            && settings.config.auth_info.exec.is_some()
            && self.plugin_ran_at.elapsed() > REREAD_AFTER;
        if !asks_plugin && settings.has_credentials_of(&self.settings) {
            return Ok(None);
        }
        let opened = open(&settings);
        self.plugin_ran_at = Instant::now();
        let kube = opened?;
        tracing::debug!("the credentials for the API were renewed");
        self.settings = settings;
        Ok(Some(kube))
    }
}
