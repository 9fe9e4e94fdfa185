//! A client's settings.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use redis::{ConnectionInfo, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};

use super::Client;
use crate::connection::{Address, Login, Pem, Provider, Retry, Settings, Window, parse_url};
use crate::context::{Context, State};
use crate::process::Ids;
use crate::receipt::{Audit, Receipts};
use crate::session::driver::Sessions;
use crate::stats::Counters;
use crate::topology::{Entrance, Sentinel, Topology};
use crate::verdict::{Error, Redactor};

/// The settings of a [`Client`]: where it connects, how it logs in, and its limits.
///
/// Start with [`Client::builder`], and end with [`connect`](Self::connect) or
/// [`connect_blocking`](Self::connect_blocking).
///
/// ```no_run
/// # async fn example() -> Result<(), verdis::Error> {
/// use std::time::Duration;
///
/// let client = verdis::Client::builder("redis://127.0.0.1:6390")
///     .database(2)
///     .timeout(Duration::from_secs(2))
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    urls: Vec<Result<ConnectionInfo, Error>>,
    login: RedisConnectionInfo,
    username: Option<String>,
    provider: Option<Provider>,
    max_connection_age: Option<Duration>,
    is_sharded: bool,
    sentinel: Option<Sentinel>,
    #[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "only TLS reads it"))]
    pem: Pem,
    #[cfg(feature = "tls")]
    server_name: Option<String>,
    uses_tls: bool,
    timeout: Duration,
    window: Window,
    max_reply_bytes: usize,
    pool_size: usize,
    pool_timeout: Duration,
    retry: Option<Retry>,
    wait_replicas: Option<u32>,
    pub(crate) counts_for_process: bool,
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
            username: None,
            provider: None,
            max_connection_age: None,
            is_sharded: false,
            sentinel: None,
            pem: Pem::default(),
            #[cfg(feature = "tls")]
            server_name: None,
            uses_tls: false,
            timeout: Duration::from_secs(10),
            window: Window { commands: 4096, bytes: 8 << 20 },
            max_reply_bytes: 1 << 30,
            pool_size: 64,
            pool_timeout: Duration::from_secs(10),
            retry: None,
            wait_replicas: None,
            counts_for_process: false,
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

    /// Declares that the address spreads keys over several shards, as Dragonfly and a clustered
    /// Redis Cloud database do. Default: off.
    ///
    /// The client then treats it as a Cluster with one node. Receipts, audit trails and checkpoints
    /// are stored in their key's slot, scripts declare every key, and a Cluster's rules on
    /// slots apply. Give every client of that database the same setting, since it changes the names
    /// under which receipts are looked up.
    pub fn sharded(mut self, is_sharded: bool) -> Self {
        self.is_sharded = is_sharded;
        self
    }

    /// The ACL user, in place of the URL's.
    pub fn username(mut self, username: impl AsRef<str>) -> Self {
        self.username = Some(username.as_ref().to_owned());
        self
    }

    /// The password, in place of the URL's.
    pub fn password(mut self, password: impl AsRef<str>) -> Self {
        self.login = self.login.set_password(password);
        self
    }

    /// Gets the user name and password from `provider` for each new connection, so that they can
    /// change while the client runs. An empty user name means the default user.
    ///
    /// Open connections stay logged in. If the server closes them when their token expires, also set
    /// [`max_connection_age`](Self::max_connection_age). A provider that fails is treated like a
    /// server that cannot be reached, and its error is shown, so keep secrets out of that.
    ///
    /// ```no_run
    /// # async fn current_token() -> std::io::Result<String> { Ok(String::new()) }
    /// # async fn example(url: &str) -> Result<(), verdis::Error> {
    /// let client = verdis::Client::builder(url)
    ///     .credentials(|| async { current_token().await.map(|token| ("app".to_owned(), token)) })
    ///     .connect()
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn credentials<F, E>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: fmt::Display,
    {
        let provide = move || provider().map(|got| got.map_err(|error| error.to_string())).boxed();
        self.provider = Some(Arc::new(AssertUnwindSafe(Box::new(provide))));
        self
    }

    /// As [`credentials`](Self::credentials), for a provider that blocks. It runs on a helper thread.
    ///
    /// ```no_run
    /// # fn example(url: &str) -> Result<(), verdis::Error> {
    /// let read = || std::fs::read_to_string("/run/secrets/redis-token");
    /// let client = verdis::Client::builder(url)
    ///     .credentials_blocking(move || read().map(|token| ("app".into(), token.trim().into())))
    ///     .connect_blocking()?;
    /// # Ok(()) }
    /// ```
    pub fn credentials_blocking<E: fmt::Display>(
        self,
        provider: impl Fn() -> Result<(String, String), E> + Send + Sync + 'static,
    ) -> Self {
        let provider = Arc::new(provider);
        self.credentials(move || {
            let provider = provider.clone();
            tokio::task::spawn_blocking(move || provider().map_err(|error| error.to_string()))
                .map(|joined| joined.unwrap_or_else(|_| Err("it panicked".to_owned())))
        })
    }

    /// Gives new work a new connection, with a new login, once the old one has been open this long.
    /// Work that is running finishes on the old one. Default: no limit.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.max_connection_age = Some(age);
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

    /// Uses TLS, and expects this name in the certificate of every server, whatever its address. It
    /// is also sent as the SNI. Use it when a Cluster or Sentinel names its servers by IP address.
    #[cfg(feature = "tls")]
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self.tls()
    }

    /// How long the server may stay silent while a reply is due, and how long connecting may take.
    /// After that the connection is closed, for all who share it. A blocking command such as BLPOP
    /// adds its own timeout. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How many commands may wait for their replies on one connection. This is also the most that
    /// one cut can leave unknown. A larger atomic group is sent by itself. Default: 4,096.
    pub fn window(mut self, commands: usize) -> Self {
        self.window.commands = commands.clamp(1, 1 << 30);
        self
    }

    /// As [`window`](Self::window), in bytes. A larger command is sent by itself. Default: 8 MiB.
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.window.bytes = bytes.clamp(1, 1 << 30);
        self
    }

    /// The largest single reply, at most 4 GiB. A larger one closes the connection. Default: 1 GiB.
    pub fn max_reply_bytes(mut self, bytes: usize) -> Self {
        self.max_reply_bytes = bytes.min(u32::MAX as usize);
        self
    }

    /// The size of each node's connection pool. Transactions, blocking commands and waits for
    /// durability each borrow a connection from it. Default: 64.
    pub fn pool_size(mut self, connections: usize) -> Self {
        self.pool_size = connections.clamp(1, 1 << 20);
        self
    }

    /// How long to wait for a free connection of the pool. Default: 10 s.
    pub fn pool_timeout(mut self, timeout: Duration) -> Self {
        self.pool_timeout = timeout;
        self
    }

    /// How long to keep trying during a fault: to resend once-operations, follow redirects and
    /// reconnect a replay. The count starts again after any progress.
    /// Default: 10 s, and 60 s on Cluster and Sentinel.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = Some(retry);
        self
    }

    /// How many replicas must have a write before it is confirmed. Default: all that the master has.
    ///
    /// With 0 nothing waits, and a failover can lose confirmed writes. If a replica stays away, writes
    /// go on without it, which [`Stats::replica_fallbacks`](crate::Stats::replica_fallbacks) counts.
    pub fn wait_replicas(mut self, replicas: u32) -> Self {
        self.wait_replicas = Some(replicas);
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
        if self.timeout.is_zero() || self.max_connection_age.is_some_and(|age| age.is_zero()) {
            return Err(Error::invalid("the timeout and the connection age must be above zero"));
        }
        let seeds = self.urls.iter().map(|url| Address::of(url.clone()?.addr()));
        let (seeds, asks_for_tls): (Vec<_>, Vec<_>) = seeds.collect::<Result<_, _>>()?;
        let login = match &self.provider {
            Some(provider) => Login::Provided(provider.clone()),
            None => Login::new(&self.login, self.username.as_deref()),
        };
        let settings =
            self.settings(&seeds, self.uses_tls || asks_for_tls.contains(&true), login)?;
        let entrance = match &self.sentinel {
            Some(sentinel) => self.through_sentinels(sentinel)?,
            None => Entrance::Seeds(seeds),
        };
        let ids = Ids::new()?;
        let context = Context::new(settings.database, move |database, counters: Arc<Counters>| {
            let counters = if self.counts_for_process {
                crate::internal::counters().clone()
            } else {
                counters
            };
            let settings = Settings { database, counters: counters.clone(), ..settings.clone() };
            let topology = Topology::new(settings, entrance.clone(), self.retry, self.is_sharded);
            State {
                receipts: self.receipts.clone(),
                audit: self.audit.clone(),
                actor: self.actor.clone(),
                redactor: Redactor::new(&self.salt),
                ids: ids.for_this_process(),
                scripts: Arc::default(),
                sessions: Sessions::new(
                    topology.clone(),
                    Arc::clone(&counters),
                    ids.for_this_process(),
                ),
                session_rules: Default::default(),
                exactly_once: self.exactly_once,
                allows_at_most_once: self.allows_at_most_once,
                lost_state: Default::default(),
                selected: Default::default(),
                topology,
                counters,
            }
        });
        Ok(Client { context: Arc::new(context), handle: Default::default() })
    }

    fn settings(&self, addresses: &[Address], tls: bool, login: Login) -> Result<Settings, Error> {
        let has_socket = addresses.iter().any(|address| matches!(address, Address::Unix(_)));
        if tls && (cfg!(not(feature = "tls")) || has_socket) {
            return Err(Error::invalid("TLS needs a TCP address and the `tls` feature of verdis"));
        }
        Ok(Settings {
            login: crate::connection::Renewable::new(login),
            database: self.login.db(),
            resp3: self.login.protocol().supports_resp3(),
            #[cfg(feature = "tls")]
            tls: tls
                .then(|| crate::connection::Tls::new(&self.pem, self.server_name.as_deref()))
                .transpose()?,
            max_age: self.max_connection_age,
            learned: Arc::default(),
            timeout: self.timeout,
            window: self.window,
            max_reply_bytes: self.max_reply_bytes,
            pool_size: self.pool_size,
            pool_timeout: self.pool_timeout,
            wait_replicas: self.wait_replicas,
            counters: Arc::default(),
        })
    }

    fn through_sentinels(&self, sentinel: &Sentinel) -> Result<Entrance, Error> {
        if sentinel.addresses.is_empty() {
            return Err(Error::invalid("no Sentinel address was given"));
        }
        let mut sentinels = Vec::new();
        for url in &sentinel.addresses {
            let url = url.clone()?;
            let (address, tls) = Address::of(url.addr())?;
            let login = Login::new(url.redis_settings(), None);
            let mut settings = self.settings(std::slice::from_ref(&address), tls, login)?;
            // A Sentinel that was given by name has that name in its certificate.
            #[cfg(feature = "tls")]
            if let (Some(tls), Address::Tcp(host, _)) = (&mut settings.tls, &address) {
                tls.server_name.take_if(|_| host.parse::<std::net::IpAddr>().is_err());
            }
            settings.resp3 = false;
            settings.max_reply_bytes = 1 << 20;
            sentinels.push((address, settings));
        }
        Ok(Entrance::Sentinels(sentinel.name.clone(), sentinels))
    }
}

redacted_debug!(ClientBuilder, timeout);
