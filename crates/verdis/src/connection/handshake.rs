//! Opens a socket, logs in, and learns what kind of server is behind it.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::socket::{Socket, closed, dial};
use super::{Address, Request, Settings};
use crate::resp::{Reply, Scanner};
use crate::verdict::{Cause, Error};

/// The state that a connection is opened with, and keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Purpose {
    pub(crate) database: i64,
    /// It needs pushes, and so RESP3 whatever the settings say.
    pub(crate) tracking: bool,
    /// It carries a replay's pages, apart from other traffic, and takes no larger reply than this.
    pub(crate) page_bytes: Option<usize>,
}

impl Purpose {
    pub(crate) fn database(database: i64) -> Self {
        Self { database, tracking: false, page_bytes: None }
    }

    /// For a transaction. With `tracking` it gets pushes, and so RESP3 whatever the settings say.
    #[allow(dead_code)]
    pub(crate) fn transaction(database: i64, tracking: bool) -> Self {
        Self { tracking, ..Self::database(database) }
    }

    /// For reading a replay's pages. A reply above `max_bytes` ends the connection.
    #[allow(dead_code)]
    pub(crate) fn pages(database: i64, max_bytes: usize) -> Self {
        Self { page_bytes: Some(max_bytes), ..Self::database(database) }
    }

    /// For a sink's writes, which must not hold up the client's other commands.
    #[allow(dead_code)]
    pub(crate) fn sink(database: i64) -> Self {
        Self::pages(database, usize::MAX - 1)
    }
}

/// What the server said of itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Greeting {
    /// All zero if the server would not tell.
    pub(crate) version: [u32; 3],
    pub(crate) is_cluster: bool,
    pub(crate) is_sentinel: bool,
    pub(crate) is_replica: bool,
}

impl Greeting {
    fn new(version: Option<&str>, mode: Option<&str>, role: Option<&str>) -> Self {
        let mut parts =
            version.unwrap_or_default().split('.').map(|part| part.parse().unwrap_or(0));
        Self {
            version: std::array::from_fn(|_| parts.next().unwrap_or(0)),
            is_cluster: mode == Some("cluster"),
            is_sentinel: mode == Some("sentinel"),
            is_replica: matches!(role, Some("replica" | "slave")),
        }
    }
}

/// A socket that is read frame by frame, with no accounting.
pub(crate) struct RawConnection {
    pub(crate) socket: Socket,
    pub(super) buffer: BytesMut,
    scanner: Scanner,
}

impl RawConnection {
    /// A socket on which nothing has been said.
    pub(crate) async fn dial(settings: &Settings, address: &Address) -> Result<Self, Error> {
        let socket = in_time(settings, address, dial(settings, address)).await?;
        Ok(Self {
            socket,
            buffer: BytesMut::new(),
            scanner: Scanner::new(settings.max_reply_bytes),
        })
    }

    pub(crate) async fn open(
        settings: &Settings,
        address: &Address,
        purpose: Purpose,
    ) -> Result<(Self, Greeting), Error> {
        let mut raw = Self::dial(settings, address).await?;
        let greeting = in_time(settings, address, raw.greet(settings, purpose)).await?;
        Ok((raw, greeting))
    }

    async fn greet(&mut self, settings: &Settings, purpose: Purpose) -> Result<Greeting, Error> {
        let login = &settings.login;
        let resp3 = purpose.tracking || login.protocol().supports_resp3();
        // AUTH goes first: Redis 8 sends no reply to a failed login behind other output.
        let mut request = Request::default();
        match (login.username(), login.password()) {
            (Some(user), password) => request.push(["AUTH", user, password.unwrap_or_default()]),
            (None, Some(password)) => request.push(["AUTH", password]),
            (None, None) => {}
        }
        let logs_in = request.commands > 0;
        request.push(["HELLO", if resp3 { "3" } else { "2" }]);
        if purpose.database != 0 {
            request.push(["SELECT", &purpose.database.to_string()]);
        }
        self.send(&request).await?;
        if logs_in
            && let Err(error) = Error::check("the login", Some(Reply::new(&self.frame().await?)))
        {
            if error.to_string().contains("wrong number of arguments") {
                return Err(Error::new(Cause::Unsupported, "a user name needs Redis 6.0 or later"));
            }
            return Err(turned_away(error, Cause::Credentials));
        }
        let hello = self.frame().await?;
        let hello = Reply::new(&hello);
        let greeting = match hello.as_error() {
            None => {
                let field = |name| hello.field(name).and_then(Reply::as_str);
                Some(Greeting::new(field("version"), field("mode"), field("role")))
            }
            Some(line)
                if !line.starts_with(b"ERR unknown command") && !line.starts_with(b"NOPERM") =>
            {
                return Err(turned_away(Error::refused("the connection", line), Cause::Denied));
            }
            Some(_) if resp3 => {
                return Err(Error::new(Cause::Unsupported, "RESP3 needs Redis 6.0 or later"));
            }
            Some(_) => None,
        };
        if purpose.database != 0 {
            Error::check(
                &format!("SELECT {}", purpose.database),
                Some(Reply::new(&self.frame().await?)),
            )?;
        }
        match greeting {
            Some(greeting) => Ok(greeting),
            None => self.greet_without_hello().await,
        }
    }

    async fn greet_without_hello(&mut self) -> Result<Greeting, Error> {
        self.send(&Request::of(["INFO"])).await?;
        let frame = self.frame().await?;
        match Error::check("the connection", Some(Reply::new(&frame))) {
            Err(error) if error.cause() != Cause::Denied => Err(error),
            reply => {
                let info = reply.ok().and_then(Reply::as_str).unwrap_or_default();
                let field = |name| info_field(info, name);
                Ok(Greeting::new(field("redis_version"), field("redis_mode"), field("role")))
            }
        }
    }

    pub(crate) fn allow_long_lines(&mut self) {
        self.scanner.allow_long_lines();
    }

    pub(crate) async fn send(&mut self, request: &Request) -> Result<(), Error> {
        self.socket.write_all(&request.wire).await.map_err(|error| broken(&error))?;
        self.socket.flush().await.map_err(|error| broken(&error))
    }

    /// The next frame. Dropping the future loses nothing.
    pub(crate) async fn frame(&mut self) -> Result<Bytes, Error> {
        loop {
            let found =
                self.scanner.scan(&self.buffer).map_err(|why| Error::new(Cause::Protocol, why))?;
            if let Some(frame) = found {
                return Ok(self.buffer.split_to(frame.len).freeze());
            }
            self.buffer.reserve(16 << 10);
            if self.socket.read_buf(&mut self.buffer).await.map_err(|error| broken(&error))? == 0 {
                return Err(Error::new(Cause::Closed, "the server closed the connection"));
            }
        }
    }
}

async fn in_time<T>(
    settings: &Settings,
    address: &Address,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(settings.timeout, step).await.unwrap_or_else(|_| {
        Err(Error::new(
            Cause::Timeout,
            format_args!("{address} did not answer within {:?}", settings.timeout),
        ))
    })
}

/// A full server greets with an error too, and that passes.
fn turned_away(error: Error, otherwise: Cause) -> Error {
    match error.cause() {
        Cause::Denied if error.to_string().contains("max number of clients") => {
            error.with_cause(Cause::Unreachable)
        }
        Cause::Denied => error.with_cause(otherwise),
        _ => error,
    }
}

/// TLS 1.3 reports a rejected client certificate at the first read, as invalid data.
fn broken(error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            Error::new(Cause::Credentials, format_args!("TLS failed: {error}"))
        }
        _ => closed(error),
    }
}

/// One value of an `INFO` reply.
pub(crate) fn info_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
