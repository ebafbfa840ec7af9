//! Starts the API: its folder, its store, its first objects and its listeners.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http_body_util::BodyExt;
use ipnet::IpNet;
use marline_model::objects::well_known::DEFAULT_POOLS;
use marline_tls::{Handler, TlsError};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::credentials::{Credentials, write_private};
use crate::http::{self, Api};
use crate::kind::{Kind, Kinds};
use crate::registry::{Registry, Settings};
use crate::status::StatusError;
use crate::store::{Disk, State, Store, StoreError};
use crate::{ManifestError, Manifests, allocation, controllers};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "{} is in use by another `marline up`; stop that one, or give this one another --state-dir",
        .0.display()
    )]
    InUse(PathBuf),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot listen on {address}: {cause}; see --api-port and --advertise-address")]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("{0}; nothing was applied")]
    Manifest(#[from] ManifestError),
    #[error(transparent)]
    Refused(#[from] StatusError),
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> StartError {
    move |cause| StartError::File {
        path: path.to_owned(),
        cause,
    }
}

pub struct Config {
    pub port: u16,
    pub advertise_address: IpAddr,
    /// One for each family; the first is the default.
    pub service_ranges: Vec<IpNet>,
    pub external_assignment: bool,
    pub manifests: Manifests,
}

/// A state folder that this process has locked and read, and does not serve yet.
pub struct Folder {
    path: PathBuf,
    lock: File,
    disk: Disk,
    state: State,
}

impl Folder {
    pub fn open(state_dir: &Path) -> Result<Folder, StartError> {
        let path = state_dir.join("api");
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .map_err(about(&path))?;
        let lock = File::open(&path).map_err(about(&path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StartError::InUse(state_dir.to_owned()),
            TryLockError::Error(error) => about(&path)(error),
        })?;
        let (disk, state) = Disk::open(&path.join("store.redb"), Kinds::shipped())?;
        Ok(Folder {
            path,
            lock,
            disk,
            state,
        })
    }

    /// The Service ranges of the first start; none before it.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        self.state
            .get(Kind::ServiceCidr, "kubernetes")
            .map(|object| object.ranges().to_vec())
            .unwrap_or_default()
    }

    /// Each pool's range, and whether it is one of the default pools.
    pub fn pod_ranges(&self) -> Vec<(IpNet, bool)> {
        let read = |pool: serde_json::Value| {
            let is_default = DEFAULT_POOLS
                .iter()
                .any(|name| pool["metadata"]["name"] == *name);
            Some((pool["spec"]["cidr"].as_str()?.parse().ok()?, is_default))
        };
        let kind = self.state.kinds.named("AddressPool");
        let pools = kind.into_iter().flat_map(|kind| self.state.all(kind));
        pools.filter_map(|pool| read(pool.value())).collect()
    }
}

/// Serves until it is dropped.
pub struct Server {
    api: Arc<Api>,
    listeners: JoinSet<()>,
}

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

impl Server {
    pub async fn start(folder: Folder, config: Config) -> Result<Server, StartError> {
        let Folder {
            path,
            lock,
            disk,
            state,
        } = folder;
        let file = path.join("credentials.json");
        let credentials = Credentials::load_or_create(&file).map_err(about(&file))?;
        let advertised = SocketAddr::new(config.advertise_address, config.port);
        let sockets = bind(advertised).await?;
        let settings = Settings {
            service_ranges: config.service_ranges,
            external_assignment: config.external_assignment,
            advertised,
        };
        let store = Store::start(disk, state, lock).map_err(about(&path))?;
        let api = Arc::new(Api::new(store, credentials, settings));
        let mut server = Server {
            api,
            listeners: JoinSet::new(),
        };
        server.serve(sockets, config.manifests).await?;
        Ok(server)
    }

    /// Moves the API to the node's new address. Open connections stay.
    pub async fn advertise(&mut self, address: IpAddr) -> Result<(), StartError> {
        self.listeners.shutdown().await;
        let mut settings = Settings::clone(&self.api.settings());
        settings.advertised.set_ip(address);
        let sockets = bind(settings.advertised).await?;
        self.api.replace_settings(settings);
        self.serve(sockets, Manifests::default()).await
    }

    async fn serve(
        &mut self,
        sockets: Vec<TcpListener>,
        manifests: Manifests,
    ) -> Result<(), StartError> {
        let settings = self.api.settings();
        let own = settings
            .service_ranges
            .iter()
            .map(|range| allocation::address(*allocation::usable(*range).start()));
        let addresses = own
            .chain([LOOPBACK, settings.advertised.ip()])
            .map(|address| address.to_string());
        let hosts = [
            "localhost",
            "kubernetes",
            "kubernetes.default",
            "kubernetes.default.svc",
            "kubernetes.default.svc.cluster.local",
        ];
        let acceptor = self
            .api
            .credentials
            .authority
            .acceptor(addresses.chain(hosts.map(String::from)).collect())?;
        let first_objects = self.api.store.write(move |store| {
            let mut registry = Registry::new(store, &settings);
            controllers::ensure_builtin(&mut registry)?;
            controllers::reconcile(&mut registry)?;
            Ok::<_, StartError>(manifests.apply(&mut registry)?)
        });
        first_objects.await?;
        for socket in sockets {
            let api = self.api.clone();
            let handler: Handler = Arc::new(move |request| {
                let request = request.map(BodyExt::boxed_unsync);
                Box::pin(http::answer(api.clone(), request))
            });
            self.listeners
                .spawn(marline_tls::serve(socket, acceptor.clone(), handler));
        }
        Ok(())
    }

    /// For clients on this machine.
    pub fn kubeconfig(&self) -> String {
        self.api.credentials.kubeconfig(SocketAddr::new(
            LOOPBACK,
            self.api.settings().advertised.port(),
        ))
    }

    /// Writes `kubeconfig`, and `kubeconfig-peers` for other machines.
    pub fn write_kubeconfigs(&self, state_dir: &Path) -> Result<(), StartError> {
        let for_peers = self
            .api
            .credentials
            .kubeconfig(self.api.settings().advertised);
        for (name, content) in [
            ("kubeconfig-peers", for_peers),
            ("kubeconfig", self.kubeconfig()),
        ] {
            let path = state_dir.join(name);
            write_private(&path, content.as_bytes()).map_err(about(&path))?;
        }
        Ok(())
    }
}

async fn bind(advertised: SocketAddr) -> Result<Vec<TcpListener>, StartError> {
    let mut addresses = vec![SocketAddr::new(LOOPBACK, advertised.port()), advertised];
    addresses.dedup();
    let mut sockets = Vec::new();
    for address in addresses {
        let socket = listen(address).await;
        sockets.push(socket.map_err(|cause| StartError::Listen { address, cause })?);
    }
    Ok(sockets)
}

/// A new IPv6 address cannot be used for a second or two, while the kernel looks for a duplicate.
async fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    for _ in (0..50).filter(|_| address.is_ipv6()) {
        match TcpListener::bind(address).await {
            Err(error) if error.kind() == std::io::ErrorKind::AddrNotAvailable => {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await
            }
            other => return other,
        }
    }
    TcpListener::bind(address).await
}
