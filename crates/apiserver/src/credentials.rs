//! The server's authority and its one token, kept so that kubeconfigs outlive a restart.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use marline_tls::Authority;
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Credentials {
    pub authority: Authority,
    token: String,
}

impl Credentials {
    pub fn load_or_create(path: &Path) -> io::Result<Self> {
        match fs::read(path) {
            Ok(stored) => serde_json::from_slice(&stored).map_err(|error| {
                io::Error::other(format!(
                    "it is damaged ({error}); delete it to get new credentials"
                ))
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mut secret = [0; 32];
                SystemRandom::new()
                    .fill(&mut secret)
                    .map_err(|_| io::Error::other("the system gives no random numbers"))?;
                let credentials = Credentials {
                    authority: Authority::generate().map_err(io::Error::other)?,
                    token: URL_SAFE_NO_PAD.encode(secret),
                };
                write_private(path, &serde_json::to_vec(&credentials)?)?;
                Ok(credentials)
            }
            Err(error) => Err(error),
        }
    }

    /// Digests are compared, so that the time taken says nothing about the token.
    pub fn accepts(&self, authorization: &[u8]) -> bool {
        let offered = authorization
            .split_at_checked(7)
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        offered.is_some_and(|(_, token)| {
            digest(&SHA256, token).as_ref() == digest(&SHA256, self.token.as_bytes()).as_ref()
        })
    }

    pub fn kubeconfig(&self, server: SocketAddr) -> String {
        let (authority, token) = (STANDARD.encode(&self.authority.certificate), &self.token);
        format!(
            "\
apiVersion: v1
kind: Config
current-context: marline
contexts:
- name: marline
  context:
    cluster: marline
    user: marline
clusters:
- name: marline
  cluster:
    server: https://{server}
    certificate-authority-data: {authority}
users:
- name: marline
  user:
    token: \"{token}\"
"
        )
    }
}

/// Replaces a file in one step, for its owner's eyes only.
pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    // So that a start needs no room on the disk.
    let is_private = fs::metadata(path).is_ok_and(|file| file.mode() & 0o777 == 0o600);
    if is_private && fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    let unfinished = path.with_extension("new");
    let _ = fs::remove_file(&unfinished);
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&unfinished)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(unfinished, path)?;
    File::open(path.with_file_name("."))?.sync_all()
}
