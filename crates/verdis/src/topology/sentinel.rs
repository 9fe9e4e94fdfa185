//! Finds the master through Sentinel.

use std::fmt;
use std::time::Duration;

use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{ConnectionInfo, ErrorKind, IntoConnectionInfo, RedisConnectionInfo, RedisError};

use super::first_answer;
use crate::connection::{Address, Pem};
use crate::verdict::{Cause, Error};

/// The Sentinels that know a master, for [`ClientBuilder::sentinel`].
///
/// ```
/// let sentinel = verdis::Sentinel::new("orders")
///     .address("redis://:sentinel-password@10.0.0.1:26379")
///     .address("redis://:sentinel-password@10.0.0.2:26379");
/// ```
///
/// [`ClientBuilder::sentinel`]: crate::ClientBuilder::sentinel
#[derive(Clone)]
#[must_use]
pub struct Sentinel {
    name: String,
    addresses: Vec<Result<ConnectionInfo, Error>>,
}

impl Sentinel {
    /// Looks for the master that the Sentinels monitor under `master_name`.
    pub fn new(master_name: impl Into<String>) -> Self {
        Self { name: master_name.into(), addresses: Vec::new() }
    }

    /// Adds a Sentinel. Its URL carries the Sentinel's own credentials, and `rediss://` for TLS.
    pub fn address(mut self, url: impl IntoConnectionInfo) -> Self {
        self.addresses.push(crate::connection::parse_url(url));
        self
    }
}

impl fmt::Debug for Sentinel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sentinel").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(crate) struct Discovery {
    pub(super) name: String,
    sentinels: Vec<ConnectionInfo>,
    login: RedisConnectionInfo,
    master_uses_tls: bool,
    #[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "only TLS reads certificates"))]
    pem: Pem,
}

impl Discovery {
    pub(crate) fn new(
        sentinel: Sentinel,
        login: RedisConnectionInfo,
        master_uses_tls: bool,
        pem: Pem,
    ) -> Result<Self, Error> {
        let sentinels = sentinel.addresses.into_iter().collect::<Result<Vec<_>, _>>()?;
        if sentinels.is_empty() {
            return Err(Error::invalid("no Sentinel address was given"));
        }
        sentinels.iter().try_for_each(|sentinel| Address::of(sentinel.addr()).map(drop))?;
        Ok(Self { name: sentinel.name, sentinels, login, master_uses_tls, pem })
    }

    /// Sentinels are asked side by side, so that a frozen one does not use up the timeout.
    pub(super) async fn master(&self, timeout: Duration) -> Result<Address, Error> {
        let attempts = self.sentinels.iter().map(|sentinel| self.ask(sentinel)).collect();
        tokio::time::timeout(timeout, first_answer(attempts)).await.unwrap_or_else(|_| {
            Err(Error::new(
                Cause::Timeout,
                format_args!("no Sentinel named a master within {timeout:?}"),
            ))
        })
    }

    async fn ask(&self, sentinel: &ConnectionInfo) -> Result<Address, Error> {
        let found = async { self.builder(sentinel)?.build()?.async_get_client().await };
        let client = found.await.map_err(|error| self.explain(&error))?;
        Ok(Address::of(client.get_connection_info().addr())?.0)
    }

    fn builder(&self, sentinel: &ConnectionInfo) -> Result<SentinelClientBuilder, RedisError> {
        let mut builder = SentinelClientBuilder::new(
            [sentinel.addr().clone()],
            &self.name,
            SentinelServerType::Master,
        )?;
        if let Some(user) = sentinel.redis_settings().username() {
            builder = builder.set_client_to_sentinel_username(user);
        }
        if let Some(password) = sentinel.redis_settings().password() {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if let Some(user) = self.login.username() {
            builder = builder.set_client_to_redis_username(user);
        }
        if let Some(password) = self.login.password() {
            builder = builder.set_client_to_redis_password(password);
        }
        if self.master_uses_tls {
            builder = builder.set_client_to_redis_tls_mode(redis::TlsMode::Secure);
        }
        #[cfg(feature = "tls")]
        {
            let certificates = || redis::TlsCertificates {
                client_tls: (self.pem.identity.clone()).map(|(client_cert, client_key)| {
                    redis::ClientTlsConfig { client_cert, client_key }
                }),
                root_cert: self.pem.authority.clone(),
            };
            if self.master_uses_tls {
                builder = builder.set_client_to_redis_certificates(certificates());
            }
            if matches!(sentinel.addr(), redis::ConnectionAddr::TcpTls { .. }) {
                builder = builder
                    .set_client_to_sentinel_tls_mode(redis::TlsMode::Secure)
                    .set_client_to_sentinel_certificates(certificates());
            }
        }
        Ok(builder)
    }

    fn explain(&self, error: &RedisError) -> Error {
        let name = &self.name;
        if error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH") {
            return Error::new(
                Cause::Credentials,
                "a Sentinel or the master did not accept the credentials",
            );
        }
        if error.code() == Some("NOPERM") {
            return Error::new(
                Cause::Denied,
                "finding the master needs SENTINEL on the Sentinels and ROLE on the master; grant +role",
            );
        }
        let why = match error.kind() {
            ErrorKind::MasterNameNotFoundBySentinel => {
                "the name is unknown, the master is down, or it refused the login".to_owned()
            }
            _ => error.to_string(),
        };
        Error::new(Cause::Unreachable, format_args!("Sentinel gave no master for {name:?}: {why}"))
    }
}
