//! Tokens and certificates, read from their files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use hyper::header::HeaderValue;
use subtle::ConstantTimeEq;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// A shorter token could be guessed, and a longer one would not fit a request.
const TOKEN_LENGTH: std::ops::RangeInclusive<usize> = 16..=1024;

/// A file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {} as {purpose}: {why}", path.display())]
pub struct SecretError {
    path: PathBuf,
    purpose: &'static str,
    why: String,
}

fn refuse<E: fmt::Display>(path: &Path, purpose: &'static str) -> impl Fn(E) -> SecretError {
    move |why| SecretError {
        path: path.to_owned(),
        purpose,
        why: why.to_string(),
    }
}

/// What a client must show.
#[derive(Debug, Clone)]
pub struct Token(HeaderValue);

impl Token {
    /// Reads one, less any space around it.
    pub fn load(path: &Path) -> Result<Self, SecretError> {
        let text = fs::read_to_string(path).map_err(refuse(path, "a token"))?;
        let token = text.trim_start_matches('\u{feff}').trim();
        let is_fit =
            TOKEN_LENGTH.contains(&token.len()) && token.bytes().all(|it| it.is_ascii_graphic());
        let header = HeaderValue::try_from(format!("Bearer {token}"));
        let mut header = header.ok().filter(|_| is_fit).ok_or_else(|| {
            let why = "it must hold one word of 16 to 1,024 ASCII characters, such as \
                       `openssl rand -hex 32` prints";
            refuse(path, "a token")(why)
        })?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    pub(crate) fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    pub(crate) fn admits(&self, shown: &HeaderValue) -> bool {
        self.0.as_bytes().ct_eq(shown.as_bytes()).into()
    }
}

/// A server's certificate and key.
#[derive(Debug, Clone)]
pub struct Identity(Arc<ServerConfig>);

impl Identity {
    /// Reads them from PEM files.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self, SecretError> {
        let chain = certificates(certificate)?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(refuse(key, "a PEM key"))?;
        let config = ServerConfig::builder_with_provider(ciphers())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(chain, secret));
        Ok(Self(Arc::new(
            config.map_err(refuse(key, "the certificate's key"))?,
        )))
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.0).into()
    }
}

/// Whose signature a client trusts.
#[derive(Debug, Clone)]
pub struct Authority(Arc<ClientConfig>);

impl Authority {
    /// Reads its certificates from a PEM file.
    pub fn load(path: &Path) -> Result<Self, SecretError> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(path)? {
            roots
                .add(certificate)
                .map_err(refuse(path, "an authority"))?;
        }
        let config = ClientConfig::builder_with_provider(ciphers())
            .with_safe_default_protocol_versions()
            .map_err(refuse(path, "an authority"))?
            .with_root_certificates(roots);
        Ok(Self(Arc::new(config.with_no_client_auth())))
    }

    pub(crate) fn connector(&self) -> TlsConnector {
        Arc::clone(&self.0).into()
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but aws-lc takes minutes to build"
)]
fn ciphers() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, SecretError> {
    const PURPOSE: &str = "a PEM certificate";
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = Some(all.map_err(refuse(path, PURPOSE))?).filter(|all| !all.is_empty());
    all.ok_or_else(|| refuse(path, PURPOSE)("it holds none"))
}
