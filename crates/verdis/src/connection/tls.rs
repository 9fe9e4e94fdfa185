//! TLS through rustls.

use std::io;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Pem;
use crate::verdict::{Cause, Error};

/// Trusts `pem`'s authority, or else the system's.
pub(crate) fn client_config(pem: &Pem) -> Result<ClientConfig, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &pem.authority {
        Some(authority) => certificates(authority, "CA certificate")?,
        None => rustls_native_certs::load_native_certs().certs,
    });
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

pub(super) async fn wrap(
    config: &Arc<ClientConfig>,
    host: &str,
    stream: TcpStream,
) -> Result<TlsStream<TcpStream>, Error> {
    let name = ServerName::try_from(host.to_owned()).map_err(Error::invalid)?;
    match TlsConnector::from(config.clone()).connect(name, stream).await {
        Ok(stream) => Ok(stream),
        Err(error) => {
            let cause = if error.kind() == io::ErrorKind::InvalidData {
                Cause::Credentials
            } else {
                Cause::Unreachable
            };
            Err(Error::new(cause, format_args!("the TLS handshake with {host} failed: {error}")))
        }
    }
}
