//! Chooses a proxy as kubectl does, and opens a tunnel through it.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tower::ServiceExt;

use super::dial::{DialError, Stream};
use super::resolve::Endpoint;
use crate::access::parse_url;

#[derive(Clone, PartialEq)]
pub struct Proxy {
    /// Without the login, so that it can be shown.
    pub url: Uri,
    /// The user's name and password.
    login: Option<(String, String)>,
    /// The API is also dialled directly if the proxy fails. A node's HTTPS_PROXY is often meant for
    /// the web alone, with no NO_PROXY to say so.
    pub is_optional: bool,
}

impl Proxy {
    /// `configured` is the kubeconfig's `proxy-url`, to which NO_PROXY does not apply.
    pub fn choose(
        server: &Uri,
        configured: Option<&str>,
        is_in_pod: bool,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Option<Proxy>, String> {
        if let Some(url) = configured.filter(|url| !url.is_empty()) {
            return Proxy::parse("proxy-url", url, false).map(Some);
        }
        let set = |name: &str| variable(name).filter(|value| !value.is_empty());
        let Some(url) = set("HTTPS_PROXY").or_else(|| set("https_proxy")) else {
            return Ok(None);
        };
        let exceptions = set("NO_PROXY").or_else(|| set("no_proxy"));
        let exceptions = exceptions.unwrap_or_default().to_lowercase();
        let target = Endpoint::of(server);
        let (host, port) = (target.host.to_lowercase(), target.port);
        let address = host.parse::<IpAddr>().ok();
        let mut exceptions = exceptions.split(',');
        if server.scheme_str() != Some("https")
            || host == "localhost"
            || address.is_some_and(|address| address.is_loopback())
            || exceptions.any(|entry| excepts(entry.trim(), &host, port))
        {
            return Ok(None);
        }
        let is_optional = is_in_pod || address.is_some_and(is_private);
        Proxy::parse("HTTPS_PROXY", &url, is_optional).map(Some)
    }

    fn parse(origin: &str, text: &str, is_optional: bool) -> Result<Proxy, String> {
        let invalid = || format!("{origin} is not an http://, https:// or socks5:// URL");
        let (url, login) = parse_url(text, "http").ok_or_else(invalid)?;
        if !matches!(
            url.scheme_str(),
            Some("http" | "https" | "socks5" | "socks5h")
        ) {
            return Err(invalid());
        }
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
        Ok(Proxy {
            url,
            login: login.map(|(user, password)| (decode(user), decode(password))),
            is_optional,
        })
    }

    /// `stream` leads to the proxy, and what is returned to the server.
    pub(super) fn open_tunnel(&self, stream: Stream, server: &Uri) -> Result<Opening, DialError> {
        let mut stream = Some(TokioIo::new(stream));
        let connected = tower::service_fn(move |_: Uri| {
            std::future::ready(stream.take().ok_or("the connection is in use"))
        });
        if matches!(self.url.scheme_str(), Some("http" | "https")) {
            let mut tunnel = Tunnel::new(self.url.clone(), connected);
            if let Some((user, password)) = &self.login {
                let login = format!("Basic {}", STANDARD.encode(format!("{user}:{password}")));
                tunnel = tunnel.with_auth(HeaderValue::try_from(login).map_err(DialError::of)?);
            }
            return Ok(tunnel.oneshot(server.clone()).map(opened).boxed());
        }
        let mut tunnel = SocksV5::new(self.url.clone(), connected);
        if let Some((user, password)) = self.login.clone() {
            tunnel = tunnel.with_auth(user, password);
        }
        Ok(tunnel.oneshot(server.clone()).map(opened).boxed())
    }
}

type Opening = BoxFuture<'static, Result<Stream, DialError>>;

fn opened(
    outcome: Result<TokioIo<Stream>, impl std::error::Error + 'static>,
) -> Result<Stream, DialError> {
    outcome.map(TokioIo::into_inner).map_err(DialError::of)
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

/// Whether one entry of NO_PROXY covers the server, by Go's rules.
fn excepts(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(range) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| range.contains(&address));
    }
    let name = match entry.rsplit_once(':') {
        _ if entry == "*" => return true,
        Some((name, only_port)) if entry.parse::<IpAddr>().is_err() => {
            if only_port.parse() != Ok(port) {
                return false;
            }
            name.trim_matches(['[', ']'])
        }
        _ => entry,
    };
    if address.is_some() {
        return name.parse().ok() == address;
    }
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(server: &str, configured: Option<&str>, variables: &[(&str, &str)]) -> String {
        let variable = |name: &str| {
            let found = variables.iter().find(|(key, _)| *key == name);
            found.map(|(_, value)| (*value).to_owned())
        };
        match Proxy::choose(&server.parse().unwrap(), configured, false, &variable) {
            Ok(None) => "direct".to_owned(),
            Ok(Some(proxy)) if proxy.is_optional => format!("{} or direct", proxy.url),
            Ok(Some(proxy)) => proxy.url.to_string(),
            Err(cause) => cause,
        }
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, exceptions, is_direct) in [
            ("api.example.com", "", false),
            ("api.example.com", "*", true),
            ("api.example.com", "a,, * ", true),
            ("API.example.com", "Example.com", true),
            ("api.example.com", ".example.com", true),
            ("api.example.com", "*.example.com", true),
            ("example.com", ".example.com", false),
            ("example.com", "ample.com", false),
            ("example.com", "example.com:443", true),
            ("example.com:6443", "example.com:443", false),
            ("example.com", "0.0.0.0/0", false),
            ("192.0.2.1", "192.0.2.0/24", true),
            ("192.0.2.1:6443", "192.0.2.1:6443", true),
            ("192.0.2.1", "2.1", false),
            ("[2001:db8::1]", "2001:db8:0::1", true),
            ("[2001:db8::1]", "[2001:db8::1]:443", true),
            ("[2001:db8::1]", "2001:db8::/32", true),
            ("localhost", "", true),
            ("127.0.0.2", "", true),
        ] {
            let variables = [("HTTPS_PROXY", "web:3128"), ("no_proxy", exceptions)];
            let expected = ["http://web:3128/", "direct"][usize::from(is_direct)];
            let found = choice(&format!("https://{server}"), None, &variables);
            assert_eq!(found, expected, "{server} with {exceptions:?}");
        }
    }

    #[test]
    fn the_kubeconfig_comes_before_the_environment() {
        let web = [("https_proxy", "http://user:secret@web")];
        let invalid = "proxy-url is not an http://, https:// or socks5:// URL";
        for (server, configured, variables, expected) in [
            ("https://api", None, &[][..], "direct"),
            ("https://api", Some(""), &web, "http://web/"),
            ("http://api", None, &web, "direct"),
            ("https://10.0.0.1", None, &web, "http://web/ or direct"),
            ("https://10.0.0.1", Some("socks5://s"), &web, "socks5://s/"),
            ("https://api", Some("s"), &[("NO_PROXY", "*")], "http://s/"),
            ("https://api", Some("ftp://user:secret@s"), &[], invalid),
        ] {
            assert_eq!(choice(server, configured, variables), expected);
        }
    }
}
