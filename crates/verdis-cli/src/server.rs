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
    /// Host. With no value, -h prints this help [default: 127.0.0.1]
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
    /// Password. Other users can see it in the process list, so prefer the environment variable
    /// [env: REDISCLI_AUTH, then VALKEYCLI_AUTH]
    #[arg(short = 'a', long, value_name = "PASSWORD", allow_hyphen_values = true)]
    pass: Option<String>,
    /// Time out if the server sends nothing for this long while Verdis waits for a reply
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = positive_duration)]
    pub(crate) timeout: Duration,
    /// Stop retrying after this long without progress [default: 10s; 60s on Cluster and Sentinel]
    #[arg(long, value_name = "DURATION", value_parser = crate::values::duration)]
    pub(crate) retry_for: Option<Duration>,
    /// Treat the server as a Cluster. For servers with several shards behind one address, such as
    /// Dragonfly or clustered Redis Cloud
    #[arg(long, env = "VERDIS_SHARDED", value_parser = clap::builder::FalseyValueParser::new())]
    sharded: bool,
    /// Use RESP3
    #[arg(short = '3')]
    resp3: bool,
    /// Ignored, for compatibility with redis-cli. Verdis detects a Cluster by itself
    #[arg(short = 'c')]
    cluster: bool,
    /// Ignored, for compatibility with redis-cli
    #[arg(long)]
    no_auth_warning: bool,
    /// Use TLS
    #[arg(long, help_heading = "TLS")]
    tls: bool,
    /// Trust this CA certificate (PEM) instead of the system's certificates
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    cacert: Option<PathBuf>,
    /// Trust the CA certificates (PEM) in this folder instead of the system's
    #[arg(long, value_name = "DIR", help_heading = "TLS")]
    cacertdir: Option<PathBuf>,
    /// Check each server's certificate against this name instead of its address
    #[arg(long, value_name = "NAME", help_heading = "TLS")]
    sni: Option<String>,
    /// Client certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "key_file", help_heading = "TLS")]
    cert: Option<PathBuf>,
    /// Private key of the client certificate (PEM)
    #[arg(long = "key", value_name = "FILE", requires = "cert", help_heading = "TLS")]
    key_file: Option<PathBuf>,
    /// Ask this Sentinel (HOST:PORT or URL) for the master; repeatable
    #[arg(
        long,
        value_name = "ADDR",
        requires = "master",
        value_delimiter = ',',
        help_heading = "Sentinel"
    )]
    sentinel: Vec<String>,
    /// The name under which the Sentinels monitor the master
    #[arg(long, value_name = "NAME", requires = "sentinel", help_heading = "Sentinel")]
    master: Option<String>,
    /// ACL user for the Sentinels
    #[arg(long, value_name = "USER", requires = "sentinel", help_heading = "Sentinel")]
    sentinel_user: Option<String>,
    /// Password for the Sentinels
    #[arg(
        long,
        value_name = "PASSWORD",
        env = "VERDIS_SENTINEL_AUTH",
        hide_env_values = true,
        help_heading = "Sentinel"
    )]
    sentinel_pass: Option<String>,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help, help_heading = None::<&str>)]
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
    /// Prefix of the keys that Verdis stores on the server to track applied writes and job progress
    #[arg(long, value_name = "PREFIX", default_value = "verdis:", env = "VERDIS_RECEIPT_PREFIX")]
    pub(crate) receipt_prefix: String,
}

impl PrefixArgs {
    pub(crate) fn receipts(&self) -> Receipts {
        Receipts::new().prefix(&self.receipt_prefix)
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Receipts (the server's records of which writes have applied)")]
pub(crate) struct ReceiptArgs {
    /// How long the server remembers applied ids and a job's progress
    #[arg(long, value_name = "DURATION", default_value = "24h", env = "VERDIS_RECEIPT_TTL", value_parser = positive_duration)]
    pub(crate) receipt_ttl: Duration,
    #[command(flatten)]
    pub(crate) prefix: PrefixArgs,
    /// Promise that the server never fills up, and so never evicts a receipt. Without this, ids are
    /// refused under an allkeys-* policy, and a lost reply can stay unknown if INFO is denied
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
    /// Prefix of the keys that hold the audit trails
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
    /// Wait until N replicas have the writes, or exit 7 if they do not in time. 0 turns waiting off
    /// [default: all replicas, except those that are down or lagging]
    #[arg(long, value_name = "N")]
    pub(crate) wait_replicas: Option<u32>,
    /// Wait until the writes are synced to the append-only file (Redis 7.2 or later)
    #[arg(long)]
    wait_aof: bool,
    /// How long --wait-replicas and --wait-aof may wait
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
pub(crate) struct WriteArgs {
    #[command(flatten)]
    pub(crate) durability: DurabilityArgs,
    /// Record NAME as the writer of each key, for `verdis audit` to show
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = "Audit trail")]
    pub(crate) actor: Option<String>,
    #[command(flatten, next_help_heading = "Audit trail")]
    trail: TrailArgs,
    #[command(flatten)]
    pub(crate) receipts: ReceiptArgs,
}

impl WriteArgs {
    pub(crate) fn apply(&self, builder: ClientBuilder) -> ClientBuilder {
        let builder = self.durability.apply(builder);
        let builder = builder.receipts(self.receipts.receipts()).audit(self.trail.audit());
        if let Some(actor) = &self.actor { builder.actor(actor) } else { builder }
    }
}
