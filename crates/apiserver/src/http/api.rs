//! What all requests share.

use std::sync::{Arc, PoisonError, RwLock};

use marline_seats::Seats;
use tokio::sync::Semaphore;

use crate::credentials::Credentials;
use crate::registry::Settings;
use crate::store::Store;

/// Below the limit on connections, so that watchers leave room for other requests.
pub const MAX_WATCHES: usize = 300;
/// This many are reserved for watches of whole collections. Each `marline run` watches its one Pod,
/// and many of them must not lock the agents out.
pub const RESERVED_WATCHES: usize = 100;
/// Large request bodies that may be arriving at once.
const MAX_UPLOADS: usize = 4;

pub struct Api {
    pub store: Store,
    pub credentials: Credentials,
    settings: RwLock<Arc<Settings>>,
    pub watches: Seats,
    pub uploads: Seats,
    /// Bytes of request bodies that may be parsed or waiting for the writer at once.
    pub body_budget: Arc<Semaphore>,
}

impl Api {
    pub fn new(store: Store, credentials: Credentials, settings: Settings) -> Self {
        Api {
            store,
            credentials,
            settings: RwLock::new(Arc::new(settings)),
            watches: Seats::new(MAX_WATCHES),
            uploads: Seats::new(MAX_UPLOADS),
            body_budget: Arc::new(Semaphore::new(2 * crate::format::MAX_BYTES)),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn replace_settings(&self, settings: Settings) {
        *self
            .settings
            .write()
            .unwrap_or_else(PoisonError::into_inner) = Arc::new(settings);
    }
}
