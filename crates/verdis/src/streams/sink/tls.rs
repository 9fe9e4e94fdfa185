//! TLS for the HTTP and PostgreSQL sinks.

use std::error::Error as StdError;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::connection::{Pem, client_config};
use crate::verdict::Error;

/// Trusts the certificates in `authority`, or else the system's.
pub(super) fn config(authority: Option<&[u8]>) -> Result<ClientConfig, Error> {
    let mut config = client_config(&Pem { authority: authority.map(Vec::from), ..Pem::default() })?;
    if let Some(pem) = authority {
        let trusted: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let provider = config.crypto_provider().clone();
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
        let verifier = AllowSelfSigned { usual: usual.map_err(Error::invalid)?, trusted };
        config.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    Ok(config)
}

/// What to add to the message of `error`, if it is about the server's certificate.
pub(super) fn advice(error: &(dyn StdError + 'static)) -> Option<&'static str> {
    let mut chain = std::iter::successors(Some(error), |&error| {
        // The source of an I/O error skips the error that it wraps.
        error.downcast_ref::<std::io::Error>().map_or(error.source(), |io| Some(io.get_ref()?))
    });
    chain.any(|error| matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))).then_some(
        "; the certificate must name the host, and if it is self-signed or from your own authority, trust it with --sink-cacert FILE (`ca_certificate` in a program)",
    )
}

/// `openssl req -x509` marks a self-signed certificate as an authority, and rustls accepts no
/// authority as a server's own certificate. This accepts one that is itself among the trusted.
#[derive(Debug)]
struct AllowSelfSigned {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for AllowSelfSigned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The dates were checked before this error, and the name was not.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
