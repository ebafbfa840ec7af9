//! Stands in for a kube-apiserver that has just started, and forbids everything until its RBAC
//! rules have synced.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use marline_lab::Host;
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

/// Each request's client and first line.
type Refusals = Arc<Mutex<Vec<(IpAddr, String)>>>;

/// Stops listening when dropped.
pub struct StartingApi {
    pub port: u16,
    listener: Arc<TcpListener>,
    refusals: Refusals,
}

impl StartingApi {
    /// Its certificate is from the authority in `credentials`, a file of the test's embedded API.
    pub fn listen(host: &Host, address: IpAddr, credentials: &Path) -> StartingApi {
        let bind = || TcpListener::bind(SocketAddr::new(address, 0)).unwrap();
        let listener = Arc::new(host.namespace.run(bind).unwrap());
        let api = StartingApi {
            port: listener.local_addr().unwrap().port(),
            listener: listener.clone(),
            refusals: Refusals::default(),
        };
        let (tls, refusals) = (tls_config(address, credentials), api.refusals.clone());
        std::thread::spawn(move || {
            while let Ok((stream, client)) = listener.accept() {
                let (tls, refusals) = (tls.clone(), refusals.clone());
                std::thread::spawn(move || {
                    let refusal = refuse(tls, stream).map(|request| (client.ip(), request));
                    refusals.lock().unwrap().extend(refusal);
                });
            }
        });
        api
    }

    /// Whether it has refused `client` a request whose path has `word` in it.
    pub fn has_refused(&self, client: IpAddr, word: &str) -> bool {
        let refusals = self.refusals.lock().unwrap();
        (refusals.iter()).any(|(from, request)| *from == client && request.contains(word))
    }
}

impl Drop for StartingApi {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Both);
    }
}

#[expect(deprecated, reason = "ring needs no C library to be built")]
fn tls_config(address: IpAddr, credentials: &Path) -> Arc<ServerConfig> {
    let stored: Value = serde_json::from_slice(&std::fs::read(credentials).unwrap()).unwrap();
    let mut authority = CertificateParams::default();
    (authority.distinguished_name).push(DnType::CommonName, "marline");
    let authority_key = KeyPair::from_pem(stored["authority"]["key"].as_str().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([address.to_string()])
        .unwrap()
        .signed_by(&key, &Issuer::new(authority, authority_key))
        .unwrap();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())
        .unwrap()
        .into()
}

/// Answers one request, and returns its first line.
fn refuse(tls: Arc<ServerConfig>, stream: TcpStream) -> Option<String> {
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    let mut stream = StreamOwned::new(ServerConnection::new(tls).ok()?, stream);
    let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let request = head.into_iter().next()?;
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": 403,
        "reason": "Forbidden",
        "message": format!("forbidden: the user cannot {request}"),
    })
    .to_string();
    let answer = format!(
        "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{status}",
        status.len()
    );
    stream.write_all(answer.as_bytes()).ok()?;
    stream.conn.send_close_notify();
    stream.flush().ok()?;
    Some(request)
}
