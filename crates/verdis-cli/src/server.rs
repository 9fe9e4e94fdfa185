//! The flags that say how to reach a server and how to write to it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use verdis::redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo,
};
use verdis::{Audit, Client, ClientBuilder, Durability, Receipts, Retry, Sentinel};

use verdis_jobs::Target;

use crate::exit::Failure;
use crate::values::positive_duration;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Server", disable_help_flag = true)]
pub(crate) struct ServerArgs {
    /// Server URL; repeat it to give several Cluster nodes [env: VERDIS_URL, then REDIS_URL]
    #[arg(short, long, value_name = "URL")]
    url: Vec<String>,
    /// Host [default: 127.0.0.1]
    #[arg(short, long)]
    host: Option<String>,
    /// Port [default: 6379]
    #[arg(short, long)]
    port: Option<u16>,
    /// Unix socket
    #[arg(short, long, value_name = "PATH", conflicts_with_all = ["host", "port"])]
    socket: Option<PathBuf>,
    /// Database number
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
    database: Option<i64>,
    /// ACL user
    #[arg(long)]
    user: Option<String>,
    /// Password; other users can see flags, so prefer the variable [env: REDISCLI_AUTH, then VALKEYCLI_AUTH]
    #[arg(short = 'a', long, value_name = "PASSWORD", allow_hyphen_values = true)]
    pass: Option<String>,
    /// Speak RESP3
    #[arg(short = '3')]
    resp3: bool,
    /// Accepted as in redis-cli; a Cluster is always detected
    #[arg(short = 'c')]
    cluster: bool,
    /// Accepted as in redis-cli; there is no such warning
    #[arg(long)]
    no_auth_warning: bool,
    /// The address spreads keys over shards (Dragonfly, clustered Redis Cloud); treat it as a Cluster
    #[arg(long, env = "VERDIS_SHARDED", value_parser = clap::builder::FalseyValueParser::new())]
    sharded: bool,
    /// Use TLS
    #[arg(long)]
    tls: bool,
    /// Trust this PEM certificate in place of the system's
    #[arg(long, value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Trust the PEM certificates in this folder in place of the system's
    #[arg(long, value_name = "DIR")]
    cacertdir: Option<PathBuf>,
    /// The name to expect in every server's certificate, whatever its address
    #[arg(long, value_name = "NAME")]
    sni: Option<String>,
    /// Client certificate, as PEM
    #[arg(long, value_name = "FILE", requires = "key_file")]
    cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long = "key", value_name = "FILE", requires = "cert")]
    key_file: Option<PathBuf>,
    /// Ask this Sentinel (HOST:PORT or URL) for the master; repeatable
    #[arg(long, value_name = "ADDR", requires = "master", value_delimiter = ',')]
    sentinel: Vec<String>,
    /// The master's name at the Sentinels
    #[arg(long, value_name = "NAME", requires = "sentinel")]
    master: Option<String>,
    /// ACL user at the Sentinels
    #[arg(long, value_name = "USER", requires = "sentinel")]
    sentinel_user: Option<String>,
    /// Password at the Sentinels
    #[arg(long, value_name = "PASSWORD", env = "VERDIS_SENTINEL_AUTH", hide_env_values = true)]
    sentinel_pass: Option<String>,
    /// How long the server may stay silent while a reply is due
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = positive_duration)]
    pub(crate) timeout: Duration,
    /// How long to keep retrying while nothing gets through [default: 10s; 60s on Cluster and Sentinel]
    #[arg(long, value_name = "DURATION", value_parser = crate::values::duration)]
    pub(crate) retry_for: Option<Duration>,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help, help_heading = "Options")]
    help: Option<bool>,
}

impl ServerArgs {
    /// The same TLS files and timeouts for another server, which has its own credentials.
    pub(crate) fn for_url(&self, url: &str) -> Self {
        let tls = |path: &Option<PathBuf>| {
            path.clone().filter(|_| url.starts_with("rediss") || url.starts_with("valkeys"))
        };
        Self {
            url: vec![url.to_owned()],
            host: None,
            port: None,
            socket: None,
            database: None,
            user: None,
            pass: Some(String::new()),
            tls: false,
            cacert: tls(&self.cacert),
            cacertdir: tls(&self.cacertdir),
            sni: None,
            sharded: false,
            cert: tls(&self.cert),
            sentinel: Vec::new(),
            master: None,
            ..self.clone()
        }
    }

    /// The same, with these passwords in place of any others.
    pub(crate) fn with_passwords(
        &self,
        pass: Option<String>,
        sentinel_pass: Option<String>,
    ) -> Self {
        Self {
            pass: pass.or_else(|| self.pass.clone()),
            sentinel_pass: sentinel_pass.or_else(|| self.sentinel_pass.clone()),
            ..self.clone()
        }
    }

    /// The first server, with every flag applied that a URL can express.
    pub(crate) fn info(&self) -> Result<ConnectionInfo, Failure> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        // A password from the environment's URL must not go to a host named by flags.
        let names_a_place = self.host.is_some()
            || self.port.is_some()
            || self.socket.is_some()
            || self.master.is_some();
        let inherited =
            || variable("VERDIS_URL").or_else(|| variable("REDIS_URL")).filter(|_| !names_a_place);
        let info = parse(
            &self.url.first().cloned().or_else(inherited).unwrap_or_else(|| "127.0.0.1".to_owned()),
        )?;
        let mut address =
            self.socket.clone().map_or_else(|| info.addr().clone(), ConnectionAddr::Unix);
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            *host = self.host.clone().unwrap_or_else(|| host.clone());
            *port = self.port.unwrap_or(*port);
        }
        let login = info.redis_settings().clone();
        let stored = variable("REDISCLI_AUTH").or_else(|| variable("VALKEYCLI_AUTH"));
        // With --user, the word of `redis://word@host` can only be the password.
        let word =
            login.username().filter(|word| self.user.as_ref().is_some_and(|user| user != word));
        let fallback = stored.or(word.map(str::to_owned)).filter(|_| login.password().is_none());
        let password = self.pass.clone().or(fallback);
        let password = password.filter(|password| !password.is_empty());
        let mut login = with_login(login, self.user.as_ref(), password.as_ref());
        if let Some(database) = self.database {
            login = login.set_db(database);
        }
        Ok(info.set_addr(address).set_redis_settings(login))
    }

    pub(crate) fn builder(&self) -> Result<ClientBuilder, Failure> {
        let mut builder = Client::builder(self.info()?).timeout(self.timeout).sharded(self.sharded);
        if let Some(user) = &self.user {
            builder = builder.username(user);
        }
        if let Some(name) = &self.sni {
            builder = builder.server_name(name);
        }
        if self.resp3 {
            builder = builder.protocol(ProtocolVersion::RESP3);
        }
        for seed in self.url.iter().skip(1) {
            builder = builder.seed(parse(seed)?);
        }
        if self.tls {
            builder = builder.tls();
        }
        if self.cacert.is_some() || self.cacertdir.is_some() {
            builder = builder.ca_certificate(self.authorities()?);
        }
        if let (Some(chain), Some(key)) = (&self.cert, &self.key_file) {
            builder = builder.client_certificate(read_file(chain)?, read_file(key)?);
        }
        if let Some(name) = &self.master {
            builder = builder.sentinel(
                self.sentinels()?.into_iter().fold(Sentinel::new(name), Sentinel::address),
            );
        }
        if let Some(deadline) = self.retry_for {
            builder = builder.retry(Retry::new().attempts(u32::MAX).deadline(deadline));
        }
        Ok(builder)
    }

    /// Whether connections prove who they are, by a login or a client certificate.
    pub(crate) fn has_credentials(&self) -> Result<bool, Failure> {
        let info = self.info()?;
        let login = info.redis_settings();
        Ok(login.username().or(login.password()).is_some() || self.cert.is_some())
    }

    /// The contents of --cacert and of every file in --cacertdir, as one PEM text.
    fn authorities(&self) -> Result<Vec<u8>, Failure> {
        let mut files = Vec::from_iter(self.cacert.clone());
        if let Some(folder) = &self.cacertdir {
            let entries = folder.read_dir().map_err(|error| unreadable(folder, &error))?;
            files.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
        }
        let texts = files.iter().map(|path| read_file(path)).collect::<Result<Vec<_>, _>>()?;
        Ok(texts.join(&b'\n'))
    }

    fn sentinels(&self) -> Result<Vec<ConnectionInfo>, Failure> {
        let has_files =
            [&self.cacert, &self.cacertdir, &self.cert].into_iter().any(Option::is_some);
        let scheme = if self.tls || has_files || self.sni.is_some() { "rediss" } else { "redis" };
        let sentinel = |address: &String| {
            let port = if address.contains(':') { "" } else { ":26379" };
            let info = parse(&if address.contains("://") {
                address.clone()
            } else {
                format!("{scheme}://{address}{port}")
            })?;
            let login = info.redis_settings().clone();
            let login = with_login(login, self.sentinel_user.as_ref(), self.sentinel_pass.as_ref());
            Ok(info.set_redis_settings(login))
        };
        self.sentinel.iter().map(sentinel).collect()
    }

    pub(crate) fn target(&self, client: &Client) -> Result<Target, Failure> {
        let addresses = match &self.master {
            Some(name) => self
                .sentinels()?
                .iter()
                .map(|sentinel| format!("{name}@{}", sentinel.addr()))
                .collect(),
            None => client.addresses(),
        };
        let addresses =
            addresses.iter().map(|address| address.replace("localhost:", "127.0.0.1:")).collect();
        Ok(Target { addresses, database: self.info()?.redis_settings().db() })
    }
}

fn with_login(
    mut login: RedisConnectionInfo,
    user: Option<&String>,
    password: Option<&String>,
) -> RedisConnectionInfo {
    if let Some(user) = user {
        login = login.set_username(user);
    }
    if let Some(password) = password {
        login = login.set_password(password);
    }
    login
}

/// An address to listen on: HOST:PORT, or a port of the loopback address.
pub(crate) fn address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.trim_start_matches(':').parse::<u16>() {
        return Ok(([127, 0, 0, 1], port).into());
    }
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; write HOST:PORT"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the name has no address".to_owned())
}

pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>, Failure> {
    std::fs::read(path).map_err(|error| unreadable(path, &error))
}

fn unreadable(path: &Path, error: &std::io::Error) -> Failure {
    Failure::usage(format_args!("cannot read {}: {error}", path.display()))
}

/// The error leaves the URL out, since it may hold a password.
fn parse(url: &str) -> Result<ConnectionInfo, Failure> {
    let url = url.trim();
    let url = if url.contains("://") || url.starts_with("unix:") {
        url.to_owned()
    } else {
        format!("redis://{url}")
    };
    url.into_connection_info().map_err(|error| {
        Failure::usage(format_args!("the server URL cannot be used ({error}); write it as redis://[user:password@]host:port/db, with special characters percent-encoded"))
    })
}

#[derive(clap::Args, Clone)]
pub(crate) struct PrefixArgs {
    /// What the names of receipts, sessions, job cursors and checkpoints start with
    #[arg(long, value_name = "PREFIX", default_value = "verdis:", env = "VERDIS_RECEIPT_PREFIX")]
    pub(crate) receipt_prefix: String,
}

impl PrefixArgs {
    pub(crate) fn receipts(&self) -> Receipts {
        Receipts::new().prefix(&self.receipt_prefix)
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Receipts")]
pub(crate) struct ReceiptArgs {
    #[command(flatten)]
    pub(crate) prefix: PrefixArgs,
    /// How long receipts and job cursors last
    #[arg(long, value_name = "DURATION", default_value = "24h", env = "VERDIS_RECEIPT_TTL", value_parser = positive_duration)]
    pub(crate) receipt_ttl: Duration,
    /// Declare that the server never fills up; needed under an allkeys-* policy, or where INFO is denied
    #[arg(long)]
    assume_no_eviction: bool,
}

impl ReceiptArgs {
    pub(crate) fn receipts(&self) -> Receipts {
        self.prefix.receipts().ttl(self.receipt_ttl).assume_no_eviction(self.assume_no_eviction)
    }
}

#[derive(clap::Args, Clone)]
pub(crate) struct TrailArgs {
    /// What the names of audit trails start with
    #[arg(
        long,
        value_name = "PREFIX",
        default_value = "verdis:audit:",
        env = "VERDIS_AUDIT_PREFIX"
    )]
    audit_prefix: String,
}

impl TrailArgs {
    pub(crate) fn audit(&self) -> Audit {
        Audit::new().prefix(&self.audit_prefix)
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Durability")]
pub(crate) struct DurabilityArgs {
    /// Wait for N replicas, and exit 7 if fewer have the writes; 0 turns the waiting off [default: all that keep up]
    #[arg(long, value_name = "N")]
    pub(crate) wait_replicas: Option<u32>,
    /// Wait until the append-only files are synced (Redis 7.2 or later)
    #[arg(long)]
    wait_aof: bool,
    /// How long to wait for replicas or the append-only files
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = positive_duration)]
    wait_timeout: Duration,
}

impl DurabilityArgs {
    pub(crate) fn durability(&self) -> Option<Durability> {
        let replicas =
            self.wait_replicas.filter(|&count| count > 0).or(self.wait_aof.then_some(0))?;
        Some(Durability::replicas(replicas).fsync(self.wait_aof).timeout(self.wait_timeout))
    }

    pub(crate) fn apply(&self, builder: ClientBuilder) -> ClientBuilder {
        if self.wait_replicas == Some(0) { builder.wait_replicas(0) } else { builder }
    }
}

/// The flags of every command that writes.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Audit trail")]
pub(crate) struct WriteArgs {
    /// Record the writes in the audit trail under this name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) actor: Option<String>,
    #[command(flatten)]
    trail: TrailArgs,
    #[command(flatten)]
    pub(crate) receipts: ReceiptArgs,
    #[command(flatten)]
    pub(crate) durability: DurabilityArgs,
}

impl WriteArgs {
    pub(crate) fn apply(&self, builder: ClientBuilder) -> ClientBuilder {
        let builder = self.durability.apply(builder);
        let builder = builder.receipts(self.receipts.receipts()).audit(self.trail.audit());
        if let Some(actor) = &self.actor { builder.actor(actor) } else { builder }
    }
}
