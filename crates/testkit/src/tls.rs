//! A throwaway certificate authority.

use std::fs;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// `ca.pem`, and a `cert.pem` and `key.pem` for 127.0.0.1 that serve both server and client.
pub struct Certificates {
    folder: TempDir,
}

impl Certificates {
    /// Makes new ones.
    #[must_use]
    pub fn generate() -> Self {
        Self::for_name("127.0.0.1")
    }

    /// Makes new ones for another name than 127.0.0.1.
    #[must_use]
    pub fn for_name(name: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        let certificates = Self { folder: TempDir::new().unwrap() };
        for (name, pem) in
            [("ca", authority.pem()), ("cert", leaf.pem()), ("key", key.serialize_pem())]
        {
            fs::write(certificates.path(name), pem).unwrap();
        }
        certificates
    }

    /// The file `ca`, `cert` or `key`.
    #[must_use]
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name).with_extension("pem")
    }

    /// That file's contents.
    #[must_use]
    pub fn pem(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Configuration for a server that takes TLS, with client certificates, on its `tls_port`.
    #[must_use]
    pub fn server_config(&self) -> String {
        let [ca, cert, key] =
            ["ca", "cert", "key"].map(|name| self.path(name).display().to_string());
        format!(
            "tls-port {{tls-port}}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}"
        )
    }
}
