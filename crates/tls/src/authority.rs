//! A certificate authority, and server certificates from it that renew themselves.

use std::sync::{Arc, Mutex, PoisonError};

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

const DAY: SignedDuration = SignedDuration::from_hours(24);
const LIFETIME: SignedDuration = SignedDuration::from_hours(90 * 24);
const RENEW_AFTER: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Setup(#[from] rustls::Error),
}

/// Both fields are PEM. The authority does not expire, so that kubeconfigs never do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    pub certificate: String,
    key: String,
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but needs no C library to be built"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "marline");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    pub fn generate() -> Result<Self, TlsError> {
        let key = KeyPair::generate()?;
        Ok(Authority {
            certificate: authority_params().self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// `names` are the host names and addresses by which clients reach the server.
    pub fn acceptor(&self, names: Vec<String>) -> Result<tokio_rustls::TlsAcceptor, TlsError> {
        let now = Timestamp::now();
        let current = Mutex::new(Issued {
            at: now,
            key: self.issue(&names, now)?,
        });
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(Renewing {
                authority: self.clone(),
                names,
                current,
            }));
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    fn issue(&self, names: &[String], now: Timestamp) -> Result<Arc<CertifiedKey>, TlsError> {
        let day = |moment: Timestamp| {
            let date = jiff::tz::Offset::UTC.to_datetime(moment);
            rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
        };
        let mut params = CertificateParams::new(names)?;
        params
            .distinguished_name
            .push(DnType::CommonName, "marline server");
        (params.not_before, params.not_after) = (day(now - DAY), day(now + LIFETIME));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(
            &key,
            &Issuer::new(authority_params(), KeyPair::from_pem(&self.key)?),
        )?;
        let signer = rustls::crypto::ring::sign::any_ecdsa_type(
            &PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        )?;
        Ok(Arc::new(CertifiedKey::new(
            vec![certificate.der().clone()],
            signer,
        )))
    }
}

struct Renewing {
    authority: Authority,
    names: Vec<String>,
    current: Mutex<Issued>,
}

struct Issued {
    at: Timestamp,
    key: Arc<CertifiedKey>,
}

impl Renewing {
    fn at(&self, now: Timestamp) -> Arc<CertifiedKey> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        // After the clock was set back by more than a day, the certificate is not valid yet.
        if !(-DAY..RENEW_AFTER).contains(&now.duration_since(current.at)) {
            match self.authority.issue(&self.names, now) {
                Ok(key) => *current = Issued { at: now, key },
                Err(error) => tracing::error!("{error}"),
            }
        }
        current.key.clone()
    }
}

impl std::fmt::Debug for Renewing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.names.fmt(f)
    }
}

impl ResolvesServerCert for Renewing {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.at(Timestamp::now()))
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, UnixTime};

    use super::*;

    #[test]
    fn a_server_that_runs_for_years_shows_a_valid_certificate() {
        let (authority, names, start) = (
            Authority::generate().unwrap(),
            vec!["localhost".to_owned()],
            Timestamp::now(),
        );
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(authority.certificate.as_bytes()).unwrap())
            .unwrap();
        let verifier =
            rustls::client::WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
                .build()
                .unwrap();
        let is_valid = |key: &CertifiedKey, at: Timestamp| {
            let at = UnixTime::since_unix_epoch(at.as_duration().unsigned_abs());
            verifier
                .verify_server_cert(&key.cert[0], &[], &"localhost".try_into().unwrap(), &[], at)
                .is_ok()
        };
        let first = authority.issue(&names, start).unwrap();
        let server = Renewing {
            authority,
            names,
            current: Mutex::new(Issued {
                at: start,
                key: first.clone(),
            }),
        };
        let later = start + DAY * 1000;
        assert!(is_valid(&first, start) && !is_valid(&first, later));
        assert!(is_valid(&server.at(later), later));
    }
}
