//! Finds the cluster and the credentials for it.

use std::path::PathBuf;
use std::time::Duration;

use kube::config::{Config, KubeConfigOptions, Kubeconfig};

use crate::Client;

#[derive(Clone, Debug, Default)]
pub struct Access {
    /// Without one: `KUBECONFIG`, a pod's service account, then `~/.kube/config`.
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// Replaces the address that the kubeconfig or the pod's environment gives.
    pub api_server: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {origin}: {cause}")]
pub struct ConnectError {
    origin: String,
    cause: String,
}

/// An error with all that lies behind it.
fn chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in
        std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string)
    {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

fn blame<E: std::error::Error>(origin: &str) -> impl FnOnce(E) -> ConnectError {
    move |error| ConnectError {
        origin: origin.to_owned(),
        cause: chain(&error),
    }
}

impl Access {
    async fn config(&self) -> Result<Config, ConnectError> {
        let has = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let (origin, file) = match &self.kubeconfig {
            Some(path) => (
                format!("the kubeconfig {}", path.display()),
                Kubeconfig::read_from(path),
            ),
            None if !has("KUBECONFIG") && has("KUBERNETES_SERVICE_HOST") => {
                return Config::incluster().map_err(blame("the pod's service account"));
            }
            None => (
                "the default kubeconfig (name another with --kubeconfig)".to_owned(),
                Kubeconfig::read(),
            ),
        };
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        Config::from_custom_kubeconfig(file.map_err(blame(&origin))?, &options)
            .await
            .map_err(blame(&origin))
    }

    /// The API's URL. Unlike `client`, this runs no credential plugin.
    pub async fn server(&self) -> Result<String, ConnectError> {
        Ok(self.config().await?.cluster_url.to_string())
    }

    /// Sends nothing yet.
    pub async fn client(&self) -> Result<Client, ConnectError> {
        let mut config = self.config().await?;
        if let Some(url) = &self.api_server {
            config.cluster_url = url
                .parse()
                .map_err(blame(&format!("the API address {url:?}")))?;
        }
        Client::new(config)
    }
}

impl Client {
    pub async fn from_kubeconfig_text(text: &str) -> Result<Client, ConnectError> {
        let file = Kubeconfig::from_yaml(text).map_err(blame("the kubeconfig"))?;
        Client::new(
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                .await
                .map_err(blame("the kubeconfig"))?,
        )
    }

    fn new(mut config: Config) -> Result<Client, ConnectError> {
        config.connect_timeout = Some(Duration::from_secs(5));
        // Callers know better whether and when to try again.
        config.default_retry = false;
        let server = config.cluster_url.clone();
        let is_local = server.host().is_some_and(|host| {
            host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(is_private)
        });
        let is_set = |name| std::env::var_os(name).is_some();
        // A proxy from the environment is for the web. One from the kubeconfig alone is kept.
        if is_local && (is_set("HTTPS_PROXY") || is_set("https_proxy")) {
            config.proxy_url = None;
        }
        Ok(Client {
            kube: config
                .try_into()
                .map_err(blame("the kubeconfig's credentials"))?,
            server,
            reconnected: Default::default(),
        })
    }
}

fn is_private(address: std::net::IpAddr) -> bool {
    match address {
        std::net::IpAddr::V4(address) => address.is_loopback() || address.is_private(),
        std::net::IpAddr::V6(address) => address.is_loopback() || address.is_unique_local(),
    }
}
