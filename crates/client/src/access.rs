//! Finds the cluster and the credentials for it.
//!
//! No message here quotes a kubeconfig, not even a file's name: a key or a token is easily pasted
//! into the wrong field.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderValue, Uri};
use kube::config::{AuthInfo, Config, Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;

use crate::Client;
use crate::error::chain;
use crate::transport::{Proxy, Transport};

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

impl ConnectError {
    pub(crate) fn new(origin: &str, cause: impl ToString) -> Self {
        ConnectError {
            origin: origin.to_owned(),
            cause: cause.to_string(),
        }
    }
}

enum Origin {
    File(PathBuf),
    /// The files in `KUBECONFIG`, or else `~/.kube/config`.
    Default,
    Text(String),
    ServiceAccount,
}

/// Where settings are read from, at the start and whenever they may have been renewed.
pub(crate) struct Source {
    origin: Origin,
    /// Fixed by the first reading, so that `kubectl config use-context` moves no running daemon.
    context: Option<String>,
    api_server: Option<String>,
}

pub(crate) struct Settings {
    pub config: Config,
    pub proxy: Option<Proxy>,
}

impl Settings {
    pub fn has_credentials_of(&self, other: &Settings) -> bool {
        let user = |it: &Settings| serde_json::to_value(&it.config.auth_info).ok();
        self.config.root_cert == other.config.root_cert
            && self.proxy == other.proxy
            && user(self) == user(other)
    }
}

impl Access {
    fn source(&self) -> Source {
        let has = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        Source {
            origin: match &self.kubeconfig {
                Some(path) => Origin::File(path.clone()),
                None if !has("KUBECONFIG") && has("KUBERNETES_SERVICE_HOST") => {
                    Origin::ServiceAccount
                }
                None => Origin::Default,
            },
            context: self.context.clone(),
            api_server: self.api_server.clone(),
        }
    }

    /// The API's URL. Unlike `client`, this reads no credentials and runs no plugin.
    pub async fn server(&self) -> Result<String, ConnectError> {
        let (config, _) = self.source().read()?;
        Ok(config.cluster_url.to_string())
    }

    /// Sends nothing yet.
    pub async fn client(&self) -> Result<Client, ConnectError> {
        self.source().into_client()
    }
}

impl Client {
    pub async fn from_kubeconfig_text(text: &str) -> Result<Client, ConnectError> {
        let source = Source {
            origin: Origin::Text(text.to_owned()),
            context: None,
            api_server: None,
        };
        source.into_client()
    }
}

impl Source {
    fn into_client(mut self) -> Result<Client, ConnectError> {
        let settings = self.load()?;
        let server = settings.config.cluster_url.clone();
        let namespace = settings.config.default_namespace.clone();
        let transport = Transport::new(self, settings)?;
        Ok(Client::new(transport, server, &namespace))
    }

    fn blame(&self, cause: impl ToString) -> ConnectError {
        let origin = match &self.origin {
            Origin::File(path) => &format!("the kubeconfig {}", path.display()),
            Origin::Default => "the default kubeconfig (name another with --kubeconfig)",
            Origin::Text(_) => "the kubeconfig",
            Origin::ServiceAccount => "the pod's service account",
        };
        ConnectError::new(origin, cause)
    }

    /// A pipe has nothing to give a second time, and opening it again may block for ever.
    pub fn can_be_read_again(&self) -> bool {
        match &self.origin {
            Origin::File(path) => path.is_file(),
            Origin::Default => listed_files().iter().all(|path| path.is_file()),
            Origin::Text(_) | Origin::ServiceAccount => true,
        }
    }

    /// The result holds the contents of all the files that it depends on.
    pub fn load(&mut self) -> Result<Settings, ConnectError> {
        let (mut config, proxy_url) = self.read()?;
        read_credentials(&mut config.auth_info).map_err(|cause| self.blame(cause))?;
        if config.root_cert.as_ref().is_some_and(Vec::is_empty) && !config.accept_invalid_certs {
            return Err(self.blame("its certificate authority holds no PEM certificate"));
        }
        config.root_cert_file = None;
        let proxy = Proxy::choose(
            &config.cluster_url,
            proxy_url.as_deref(),
            matches!(self.origin, Origin::ServiceAccount),
            &|name| std::env::var(name).ok(),
        );
        let proxy = proxy.map_err(|cause| ConnectError::new("the proxy", cause))?;
        Ok(Settings { config, proxy })
    }

    /// Returns the cluster's `proxy-url` too, which kube does not keep apart from HTTPS_PROXY.
    fn read(&mut self) -> Result<(Config, Option<String>), ConnectError> {
        let file = match &self.origin {
            Origin::File(path) => Some(Kubeconfig::read_from(path)),
            Origin::Default => Some(read_default()),
            Origin::Text(text) => Some(Kubeconfig::from_yaml(text)),
            Origin::ServiceAccount => None,
        };
        let selected = match file {
            Some(file) => file
                .and_then(|file| self.select(file))
                .map_err(|it| chain(&it)),
            None => Config::incluster()
                .map(|config| (config, None))
                .map_err(|it| chain(&it)),
        };
        let (mut config, proxy_url) = selected.map_err(|cause| self.blame(cause))?;
        let server = self.api_server.clone();
        config.cluster_url = parse_url(&server.unwrap_or(config.cluster_url.to_string()), "https")
            .map(|(url, _)| url)
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
            .ok_or_else(|| ConnectError::new("the API's address", "it is not an https:// URL"))?;
        Ok((config, proxy_url))
    }

    fn select(
        &mut self,
        mut file: Kubeconfig,
    ) -> Result<(Config, Option<String>), KubeconfigError> {
        self.context = self.context.take().or(file.current_context);
        file.current_context = self.context.clone();
        let mut contexts = file.contexts.iter();
        let context = contexts.find(|it| Some(&it.name) == self.context.as_ref());
        let proxy_url = context.and_then(|named| {
            let name = &named.context.as_ref()?.cluster;
            let cluster = file.clusters.iter().find(|it| it.name == *name)?;
            cluster.cluster.as_ref()?.proxy_url.clone()
        });
        Ok((Config::try_from(file)?, proxy_url))
    }
}

/// As kubectl does, this passes over the files in `KUBECONFIG` that do not exist.
fn listed_files() -> Vec<PathBuf> {
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let paths = std::env::split_paths(&list);
    paths.filter(|path| path.exists()).collect()
}

fn read_default() -> Result<Kubeconfig, KubeconfigError> {
    let paths = listed_files();
    if paths.is_empty() {
        return Kubeconfig::read();
    }
    paths.iter().try_fold(Kubeconfig::default(), |all, path| {
        all.merge(Kubeconfig::read_from(path)?)
    })
}

/// Replaces the names of files by their contents.
fn read_credentials(user: &mut AuthInfo) -> Result<(), String> {
    let read = |field: &str, path: String| match std::fs::read(path) {
        Ok(content) if content.trim_ascii().is_empty() => Err(format!("its {field} is empty")),
        Ok(content) => Ok(content),
        Err(error) => Err(format!(
            "the file that is its {field} cannot be read: {error}"
        )),
    };
    let named = |path: &mut Option<String>| path.take().filter(|path| !path.is_empty());
    if let (Some(path), None) = (named(&mut user.client_key), &user.client_key_data) {
        user.client_key_data = Some(STANDARD.encode(read("client-key", path)?).into());
    }
    let certificate = named(&mut user.client_certificate);
    if let (Some(path), None) = (certificate, &user.client_certificate_data) {
        user.client_certificate_data = Some(STANDARD.encode(read("client-certificate", path)?));
    }
    // As in client-go, the file wins over a token beside it, which cannot be renewed.
    let inline = user.token.take();
    let token = match (
        named(&mut user.token_file).map(|it| read("tokenFile", it)),
        inline,
    ) {
        (Some(Ok(content)), _) => String::from_utf8_lossy(&content).into_owned(),
        (_, Some(token)) => token.expose_secret().to_owned(),
        (Some(Err(cause)), None) => return Err(cause),
        (None, None) => String::new(),
    };
    let token = token.trim();
    if HeaderValue::from_str(token).is_err() {
        return Err("its token holds a line break or another control character".to_owned());
    }
    user.token = Some(token).filter(|it| !it.is_empty()).map(Into::into);
    Ok(())
}

/// Returns the URL without its `user:password`, and that part.
pub(crate) fn parse_url<'a>(text: &'a str, default_scheme: &str) -> Option<(Uri, Option<&'a str>)> {
    let (scheme, rest) = text.split_once("://").unwrap_or((default_scheme, text));
    let authority = rest.split('/').next()?;
    let (login, rest) = match authority.rfind('@') {
        Some(at) => (Some(&rest[..at]), &rest[at + 1..]),
        None => (None, rest),
    };
    let url: Uri = format!("{scheme}://{rest}").parse().ok()?;
    // A password with a bare slash in it would be taken for a port and a path.
    let is_sound = url.host().is_some_and(|host| !host.is_empty()) && !rest.contains('@');
    is_sound.then_some((url, login))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(cluster: &str, user: &str) -> String {
        format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{{cluster}}}}}]\nusers:\n- name: u\n  user:\n    \
             {user}\n"
        )
    }

    #[tokio::test]
    async fn no_error_quotes_a_credential() {
        let key = STANDARD.encode("-----BEGIN PRIVATE KEY----- s3cret");
        let one_line_key = format!("client-key-data: {key}\n    client-certificate-data: {key}");
        let plugin = |script: &str| format!("exec: {{command: sh, args: [-c, '{script}']}}");
        let server = "server: 'https://api.invalid'";
        for (cluster, user, words) in [
            (server, "token: s3cret\n\tas: x", "line 7"),
            (server, "token: [s3cret]", "line 7"),
            (server, "s3cret", "line"),
            (server, "token: \"s3cret\\ns3cret\"", "line break"),
            (server, "tokenFile: s3cret", "tokenFile cannot be read"),
            (server, "client-key: s3cret", "client-key cannot be read"),
            (server, &one_line_key, "not valid PEM"),
            (server, &plugin("echo s3cret; exit 3"), "sh failed"),
            (server, &plugin("echo {s3cret"), "no ExecCredential"),
            ("server: 'https://me:s3cret/x@api'", "{}", "API's address"),
            ("server: api, proxy-url: 'ftp://me:s3cret@p'", "{}", "proxy"),
        ] {
            let outcome = Client::from_kubeconfig_text(&kubeconfig(cluster, user)).await;
            let message = outcome.err().unwrap().to_string();
            assert!(message.contains(words), "{message}");
            // The numbers are how a slice of bytes would show it.
            assert!(!message.contains("s3cret") && !message.contains("115, 51"));
        }
    }

    #[test]
    fn addresses_and_tokens_are_taken_as_kubectl_takes_them() {
        for (server, user, expected) in [
            ("10.0.0.1:6443", "token: t", "https://10.0.0.1:6443/ t"),
            ("https://me:x@api/k8s", "token: t", "https://api/k8s t"),
            ("api", "token: |\n      t", "https://api/ t"),
            ("api", "{token: t, tokenFile: /none}", "https://api/ t"),
            (
                "api",
                "{token: t, tokenFile: /proc/sys/kernel/ostype}",
                "https://api/ Linux",
            ),
        ] {
            let mut source = Source {
                origin: Origin::Text(kubeconfig(&format!("server: '{server}'"), user)),
                context: None,
                api_server: None,
            };
            let config = source.load().unwrap().config;
            let token = config.auth_info.token.unwrap();
            let found = format!("{} {}", config.cluster_url, token.expose_secret());
            assert_eq!(found, expected);
        }
    }
}
