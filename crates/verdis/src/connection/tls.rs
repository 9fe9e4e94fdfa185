//! TLS through rustls.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{Pem, Renewable};
use crate::verdict::{Cause, Error};

#[derive(Clone)]
pub(crate) struct Tls {
    pub(super) config: Renewable<Arc<ClientConfig>>,
    /// Used in place of the host's own name, if given.
    pub(crate) server_name: Option<ServerName<'static>>,
}

impl Tls {
    pub(crate) fn new(pem: &Pem, server_name: Option<&str>) -> Result<Self, Error> {
        let server_name = server_name.map(parse_name).transpose()?;
        Ok(Self { config: Renewable::new(Arc::new(client_config(pem)?)), server_name })
    }

    pub(super) async fn wrap(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> Result<TlsStream<TcpStream>, Error> {
        let name = self.server_name.clone().map_or_else(|| parse_name(host), Ok)?;
        TlsConnector::from(self.config.get()).connect(name, stream).await.map_err(|error| {
            let (cause, advice) = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(
                    CertificateError::NotValidForName
                    | CertificateError::NotValidForNameContext { .. },
                )) => (
                    Cause::Credentials,
                    "; give the certificate's name with --sni or `server_name`",
                ),
                Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => (
                    Cause::Credentials,
                    "; give the CA's certificate with --cacert or `ca_certificate`",
                ),
                Some(_) => (Cause::Credentials, ""),
                None => (Cause::Unreachable, ""),
            };
            Error::new(cause, format_args!("the TLS handshake with {host} failed: {error}{advice}"))
        })
    }
}

fn parse_name(name: &str) -> Result<ServerName<'static>, Error> {
    ServerName::try_from(name.to_owned())
        .map_err(|_| Error::invalid(format_args!("{name:?} is not a valid TLS server name")))
}

/// Trusts the given authority, or else the system's.
pub(crate) fn client_config(pem: &Pem) -> Result<ClientConfig, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &pem.authority {
        Some(authority) => certificates(authority, "CA certificate")?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if pem.authority.is_some() && roots.is_empty() {
        return Err(Error::invalid("the CA certificate is damaged"));
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()
    .map_err(Error::invalid)?
    .with_root_certificates(roots);
    let Some((chain, key)) = &pem.identity else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| Error::invalid("the client key holds no unencrypted PEM private key"))?;
    builder.with_client_auth_cert(certificates(chain, "client certificate")?, key).map_err(
        |error| Error::invalid(format_args!("the client certificate cannot be used: {error}")),
    )
}

fn certificates(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| Error::invalid(format_args!("the {what} holds no PEM certificate")))
}
