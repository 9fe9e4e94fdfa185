//! Where connections go, and their limits.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::ConnectionAddr;

use super::{Login, Renewable};
use crate::stats::Counters;
use crate::verdict::Error;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Address {
    /// The address, and whether it asks for TLS.
    pub(crate) fn of(address: &ConnectionAddr) -> Result<(Self, bool), Error> {
        match address {
            ConnectionAddr::Tcp(host, port) => Ok((Self::Tcp(host.clone(), *port), false)),
            ConnectionAddr::TcpTls { insecure: true, .. } => Err(Error::invalid(
                "#insecure is not supported; name the server's CA certificate instead",
            )),
            ConnectionAddr::TcpTls { host, port, .. } => Ok((Self::Tcp(host.clone(), *port), true)),
            ConnectionAddr::Unix(path) => Ok((Self::Unix(path.clone()), false)),
            _ => Err(Error::invalid("this kind of address is not supported")),
        }
    }

    /// The address of a node as this one names it. An empty host means "the same as mine".
    pub(crate) fn peer(&self, host: &str, port: u16) -> Self {
        match (host, self) {
            ("" | "?", Self::Tcp(own, _)) => Self::Tcp(own.clone(), port),
            ("" | "?", Self::Unix(_)) => self.clone(),
            _ => Self::Tcp(host.to_owned(), port),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

/// How much may be on its way without an answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) commands: usize,
    pub(crate) bytes: usize,
}

impl Window {
    /// Whether `more` fits beside `used`. An empty window takes any load, however large.
    pub(crate) fn admits(self, used: Self, more: Self) -> bool {
        used.commands == 0
            || (used.commands + more.commands <= self.commands
                && used.bytes + more.bytes <= self.bytes)
    }

    pub(crate) const EMPTY: Self = Self { commands: 0, bytes: 0 };

    pub(crate) fn add(&mut self, other: Self) {
        self.commands += other.commands;
        self.bytes += other.bytes;
    }

    pub(crate) fn remove(&mut self, other: Self) {
        self.commands -= other.commands;
        self.bytes -= other.bytes;
    }
}

/// Certificates and keys, as PEM.
#[derive(Clone, Default)]
#[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "only TLS reads certificates"))]
pub(crate) struct Pem {
    pub(crate) authority: Option<Vec<u8>>,
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// What earlier handshakes found out, so that later ones need not try again.
#[derive(Default)]
pub(crate) struct Learned {
    /// See [`Login::PasswordOrUser`].
    pub(super) word_is_user: AtomicBool,
    /// The server has answered HELLO before, so a hang-up there is an ordinary fault.
    pub(super) survives_hello: AtomicBool,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) login: Renewable<Login>,
    pub(crate) database: i64,
    pub(crate) resp3: bool,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::Tls>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) learned: Arc<Learned>,
    pub(crate) timeout: Duration,
    pub(crate) window: Window,
    pub(crate) max_reply_bytes: usize,
    pub(crate) pool_size: usize,
    pub(crate) pool_timeout: Duration,
    /// How many replicas a write waits for, if not for all.
    pub(crate) wait_replicas: Option<u32>,
    pub(crate) counters: Arc<Counters>,
}

impl Settings {
    /// The arguments of AUTH, in the reading that last worked.
    pub(crate) async fn login_arguments(&self) -> Result<Vec<String>, Error> {
        self.login.get().arguments(self.learned.word_is_user.load(Ordering::Relaxed)).await
    }

    /// From now on, new connections use the login and the certificates of `newer`.
    pub(crate) fn adopt_credentials(&self, newer: &Self) {
        self.login.adopt(&newer.login);
        #[cfg(feature = "tls")]
        if let (Some(own), Some(newer)) = (&self.tls, &newer.tls) {
            own.config.adopt(&newer.config);
        }
    }
}

/// The error leaves the URL out, since it may hold a password.
pub(crate) fn parse_url(
    url: impl redis::IntoConnectionInfo,
) -> Result<redis::ConnectionInfo, Error> {
    url.into_connection_info().map_err(|error| {
        let remedy = match error.to_string().contains("feature is not enabled") {
            true => "turn on Verdis's feature `tls`",
            false => "write it as redis://[user:password@]host:port/db",
        };
        Error::invalid(format_args!("the server URL cannot be used ({error}); {remedy}"))
    })
}
