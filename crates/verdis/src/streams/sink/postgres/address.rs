//! Reads a PostgreSQL URL or connection string, with the TLS settings that the driver does not know.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

use crate::verdict::Error;

/// Where and how to connect.
pub(super) struct Address {
    pub(super) config: Config,
    names_ssl_mode: bool,
    /// `sslrootcert`, unless that is `system`.
    pub(super) authority_file: Option<PathBuf>,
}

impl Address {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let is_url = text.starts_with("postgres://") || text.starts_with("postgresql://");
        let (place, settings, separator) = match text.split_once('?') {
            _ if !is_url => ("", text, " "),
            Some((place, query)) => (&text[..=place.len()], query, "&"),
            None => (text, "", "&"),
        };
        let value = |text: &str| match is_url {
            true => percent_decode_str(text).decode_utf8_lossy().into_owned(),
            false => text.trim_matches('\'').to_owned(),
        };
        let (mut mode, mut authority, mut others) = (None, None, Vec::new());
        for setting in settings.split(separator) {
            match setting.split_once('=') {
                Some(("sslmode", text)) => mode = Some(value(text)),
                Some(("sslrootcert", text)) => authority = Some(value(text)),
                _ => others.push(setting),
            }
        }
        // The parser's own message can quote the password.
        let config: Config = (place.to_owned() + &others.join(separator)).parse().map_err(|_| {
            Error::invalid("the database URL cannot be used; write it as postgres://user:password@host:port/database?sslmode=verify-full")
        })?;
        let names_ssl_mode = config.get_ssl_mode() != SslMode::Prefer;
        let mut address = Self { config, names_ssl_mode, authority_file: None };
        address.default_tls(mode, authority)?;
        Ok(address)
    }

    /// Fills what the address left out from the variables that `psql` reads.
    pub(super) fn fill(&mut self, variable: impl Fn(&str) -> Option<String>) -> Result<(), Error> {
        let config = &mut self.config;
        let list = |name| variable(name).unwrap_or_default();
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            list("PGHOST").split_terminator(',').for_each(|host| _ = config.host(host));
        }
        if config.get_ports().is_empty() {
            for port in list("PGPORT").split_terminator(',') {
                config.port(
                    port.trim().parse().map_err(|_| Error::invalid("PGPORT is no port number"))?,
                );
            }
        }
        if let (None, Some(user)) = (config.get_user(), variable("PGUSER")) {
            config.user(user);
        }
        if let (None, Some(name)) = (config.get_dbname(), variable("PGDATABASE")) {
            config.dbname(name);
        }
        if let (None, Some(password)) = (config.get_password(), variable("PGPASSWORD")) {
            config.password(password);
        }
        self.default_tls(variable("PGSSLMODE"), variable("PGSSLROOTCERT"))
    }

    fn default_tls(
        &mut self,
        mode: Option<String>,
        authority: Option<String>,
    ) -> Result<(), Error> {
        if let Some(mode) = mode.filter(|_| !self.names_ssl_mode) {
            self.names_ssl_mode = true;
            self.config.ssl_mode(match mode.as_str() {
                "disable" => SslMode::Disable,
                "allow" | "prefer" => SslMode::Prefer,
                // Every TLS connection is verified in full, so these three come to the same.
                "require" | "verify-ca" | "verify-full" => SslMode::Require,
                _ => {
                    return Err(Error::invalid(
                        "sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
                    ));
                }
            });
        }
        let file = authority.filter(|name| name != "system").map(PathBuf::from);
        self.authority_file = self.authority_file.take().or(file);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_settings_are_read_from_both_forms_and_win_over_the_environment() {
        for text in [
            "postgres://me@db/shop?sslmode=verify-full&sslrootcert=%2Fca.pem",
            "postgresql://me@db/shop?sslrootcert=/ca.pem&connect_timeout=5&sslmode=verify-ca",
            "host=db sslmode=verify-full user=me password='a b' sslrootcert='/ca.pem' dbname=shop",
        ] {
            let mut address = Address::parse(text).unwrap();
            address
                .fill(|name| Some(if name == "PGPORT" { "1" } else { "disable" }.into()))
                .unwrap();
            let Address { config, authority_file, .. } = address;
            assert_eq!(
                (config.get_ssl_mode(), authority_file),
                (SslMode::Require, Some("/ca.pem".into()))
            );
            assert_eq!((config.get_user(), config.get_dbname()), (Some("me"), Some("shop")));
            assert_eq!(config.get_hosts().len(), 1);
        }
        assert!(Address::parse("postgres://db?sslmode=verify").is_err());
    }
}
