//! A client's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionInfo, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};

use super::Client;
use crate::audit::Audit;
use crate::connection::{Address, Pem, Retry, Settings, Window, parse_url};
use crate::context::{Context, Ids};
use crate::receipt::Receipts;
use crate::topology::{Discovery, Sentinel, Topology};
use crate::verdict::{Error, Redactor};

/// Sets up a [`Client`]. Start with [`Client::builder`].
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    urls: Vec<Result<ConnectionInfo, Error>>,
    login: RedisConnectionInfo,
    sentinel: Option<Sentinel>,
    pem: Pem,
    uses_tls: bool,
    timeout: Duration,
    window: Window,
    max_reply_bytes: usize,
    pool_size: usize,
    pool_timeout: Duration,
    retry: Option<Retry>,
    receipts: Receipts,
    audit: Audit,
    actor: Option<Arc<str>>,
    salt: Vec<u8>,
    exactly_once: bool,
    allows_at_most_once: bool,
}

impl ClientBuilder {
    pub(super) fn new(url: impl IntoConnectionInfo) -> Self {
        let url = parse_url(url);
        Self {
            login: url.as_ref().map(|url| url.redis_settings().clone()).unwrap_or_default(),
            urls: vec![url],
            sentinel: None,
            pem: Pem::default(),
            uses_tls: false,
            timeout: Duration::from_secs(10),
            window: Window { commands: 4096, bytes: 8 << 20 },
            max_reply_bytes: 1 << 30,
            pool_size: 64,
            pool_timeout: Duration::from_secs(10),
            retry: None,
            receipts: Receipts::new(),
            audit: Audit::new(),
            actor: None,
            salt: Vec::new(),
            exactly_once: false,
            allows_at_most_once: false,
        }
    }

    /// Adds another node of a Cluster to start from. Only its host and port count.
    pub fn seed(mut self, url: impl IntoConnectionInfo) -> Self {
        self.urls.push(parse_url(url));
        self
    }

    /// Finds the master through Sentinel. The client's URL then gives the master's credentials,
    /// database and TLS; its host and port are not used.
    pub fn sentinel(mut self, sentinel: Sentinel) -> Self {
        self.sentinel = Some(sentinel);
        self
    }

    /// The ACL user, in place of the URL's.
    pub fn username(mut self, username: impl AsRef<str>) -> Self {
        self.login = self.login.set_username(username);
        self
    }

    /// The password, in place of the URL's.
    pub fn password(mut self, password: impl AsRef<str>) -> Self {
        self.login = self.login.set_password(password);
        self
    }

    /// The database number, in place of the URL's.
    pub fn database(mut self, database: i64) -> Self {
        self.login = self.login.set_db(database);
        self
    }

    /// RESP2, the default, or RESP3.
    pub fn protocol(mut self, protocol: ProtocolVersion) -> Self {
        self.login = self.login.set_protocol(protocol);
        self
    }

    /// Uses TLS even if the URL does not say `rediss://`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self) -> Self {
        self.uses_tls = true;
        self
    }

    /// Uses TLS, and trusts these PEM certificates in place of the system's.
    #[cfg(feature = "tls")]
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.pem.authority = Some(pem.into());
        self.tls()
    }

    /// Uses TLS, and presents this PEM certificate chain and private key.
    #[cfg(feature = "tls")]
    pub fn client_certificate(
        mut self,
        chain_pem: impl Into<Vec<u8>>,
        key_pem: impl Into<Vec<u8>>,
    ) -> Self {
        self.pem.identity = Some((chain_pem.into(), key_pem.into()));
        self.tls()
    }

    /// The longest silence while a reply is due, and the longest wait for a connection. Past it, the
    /// connection closes for all its callers. A blocking command adds its own timeout. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The most commands in flight on a connection, and so the most that one cut leaves unknown.
    /// A larger atomic group goes alone. Default: 4,096.
    pub fn window(mut self, commands: usize) -> Self {
        self.window.commands = commands.clamp(1, 1 << 30);
        self
    }

    /// The most bytes of commands in flight on a connection. A larger one goes alone. Default: 8 MiB.
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.window.bytes = bytes.clamp(1, 1 << 30);
        self
    }

    /// The largest single reply, at most 4 GiB. A larger one closes the connection. Default: 1 GiB.
    pub fn max_reply_bytes(mut self, bytes: usize) -> Self {
        self.max_reply_bytes = bytes.min(u32::MAX as usize);
        self
    }

    /// How many connections per node may be leased at once, by transactions, blocking commands and
    /// waits for durability. Default: 64.
    pub fn pool_size(mut self, connections: usize) -> Self {
        self.pool_size = connections.clamp(1, 1 << 20);
        self
    }

    /// The longest wait for a leased connection. Default: 10 s.
    pub fn pool_timeout(mut self, timeout: Duration) -> Self {
        self.pool_timeout = timeout;
        self
    }

    /// The budget for riding out a fault: resending once-operations, following redirects and
    /// reconnecting a replay. Progress renews it. Default: 10 s, and 60 s on Cluster and Sentinel.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = Some(retry);
        self
    }

    /// Makes every write of this client apply once and in order, with no ids to invent.
    ///
    /// After a cut or a timeout the client sends the write again, and the server answers with the
    /// original reply if it had already applied it. Writes run inside a script for this, so the
    /// user needs permission to run scripts. Default: off.
    pub fn exactly_once(mut self, enabled: bool) -> Self {
        self.exactly_once = enabled;
        self
    }

    /// What [`exactly_once`](Self::exactly_once) does where the server denies scripts.
    ///
    /// By default such writes fail. With `true` they are sent as plain commands and never sent
    /// again, so a cut can leave them unknown.
    pub fn allow_at_most_once(mut self, allowed: bool) -> Self {
        self.allows_at_most_once = allowed;
        self
    }

    /// The names, lifetime and size of receipts.
    pub fn receipts(mut self, receipts: Receipts) -> Self {
        self.receipts = receipts;
        self
    }

    /// The names, length and lifetime of audit trails.
    pub fn audit(mut self, audit: Audit) -> Self {
        self.audit = audit;
        self
    }

    /// Records every write of this client's batches and transactions in the audit trail, under this
    /// name. Writes then run in a script, with the same restrictions as `once`.
    pub fn actor(mut self, actor: impl AsRef<str>) -> Self {
        self.actor = Some(actor.as_ref().into());
        self
    }

    /// Mixes a secret into the key digests of log records, so that keys cannot be guessed from them.
    pub fn key_salt(mut self, salt: impl Into<Vec<u8>>) -> Self {
        self.salt = salt.into();
        self
    }

    /// Makes the client and connects it. Dropping the future closes what it opened.
    ///
    /// # Errors
    /// If a setting is invalid, the server cannot be reached, or it refuses the login or database.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.build()?;
        client.context.topology.routes().await?;
        Ok(client)
    }

    /// Makes the client without any I/O. It connects when it is first used.
    ///
    /// # Errors
    /// If a setting is invalid.
    pub fn build(self) -> Result<Client, Error> {
        self.receipts.check()?;
        self.audit.check()?;
        if self.timeout.is_zero() {
            return Err(Error::invalid("the timeout must be above zero"));
        }
        let seeds = self
            .urls
            .into_iter()
            .map(|url| Address::of(url?.addr()))
            .collect::<Result<Vec<_>, _>>()?;
        let uses_tls = self.uses_tls || seeds.iter().any(|(_, uses_tls)| *uses_tls);
        if uses_tls
            && (cfg!(not(feature = "tls"))
                || seeds.iter().any(|(address, _)| matches!(address, Address::Unix(_))))
        {
            return Err(Error::invalid("TLS needs a TCP address and the `tls` feature of verdis"));
        }
        let settings = Settings {
            login: self.login.clone(),
            #[cfg(feature = "tls")]
            tls: uses_tls
                .then(|| crate::connection::client_config(&self.pem).map(Arc::new))
                .transpose()?,
            timeout: self.timeout,
            window: self.window,
            max_reply_bytes: self.max_reply_bytes,
            pool_size: self.pool_size,
            pool_timeout: self.pool_timeout,
        };
        let discovery = self
            .sentinel
            .map(|sentinel| Discovery::new(sentinel, self.login, uses_tls, self.pem))
            .transpose()?;
        let context = Context {
            topology: Topology::new(
                settings,
                seeds.into_iter().map(|seed| seed.0).collect(),
                discovery,
                self.retry,
            ),
            receipts: self.receipts,
            audit: self.audit,
            actor: self.actor,
            redactor: Redactor::new(&self.salt),
            ids: Ids::new()?,
            exactly_once: self.exactly_once,
            allows_at_most_once: self.allows_at_most_once,
        };
        Ok(Client { context: Arc::new(context) })
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
