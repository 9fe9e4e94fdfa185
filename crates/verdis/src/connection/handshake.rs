//! Opens a socket, logs in, and learns what kind of server is behind it.

use std::sync::atomic::Ordering::Relaxed;

use super::raw::in_time;
use super::{Address, Login, Purpose, RawConnection, Request, Settings, Traffic};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

/// After this many hang-ups at HELLO, the server counts as a strict proxy. Fewer could be a bad network.
const STRICT_AFTER_HANG_UPS: usize = 6;

/// What the server said about itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Greeting {
    /// All zero if the server would not tell.
    pub(crate) version: [u32; 3],
    pub(crate) is_cluster: bool,
    pub(crate) is_sentinel: bool,
    pub(crate) is_replica: bool,
    /// It hangs up at any command that it does not know, as twemproxy does.
    pub(crate) is_strict_proxy: bool,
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
            is_strict_proxy: false,
        }
    }

    /// Valkey 9 can stop reading a connection if requests arrive while a command blocks it.
    /// Any Valkey can be set to call itself Redis 7.2.4.
    pub(super) fn stalls_after_blocking(&self) -> bool {
        matches!(self.version, [9, ..] | [7, 2, 4])
    }
}

struct Handshake<'a> {
    settings: &'a Settings,
    address: &'a Address,
    purpose: Purpose,
    /// The arguments of AUTH.
    login: Vec<String>,
}

impl RawConnection {
    /// Connects, logs in and selects the database.
    pub(crate) async fn open(
        settings: &Settings,
        address: &Address,
        purpose: Purpose,
    ) -> Result<(Self, Greeting), Error> {
        let login = &settings.login.get();
        let attempt = |word_is_user| async move {
            let login = login.arguments(word_is_user);
            let login = tokio::time::timeout(settings.timeout, login).await.map_err(|_| {
                Error::new(Cause::Timeout, "the credentials provider did not answer in time")
            })??;
            let opened = Handshake { settings, address, purpose, login }.run().await?;
            settings.learned.word_is_user.store(word_is_user, Relaxed);
            Ok::<_, Error>(opened)
        };
        let word_is_user = settings.learned.word_is_user.load(Relaxed);
        match (attempt(word_is_user).await, login) {
            // Try once more. In `redis://word@host` the word can be a password or a user name, and a
            // provider may have a newer token by now.
            (Err(refused), Login::PasswordOrUser(_) | Login::Provided(_))
                if refused.cause() == Cause::Credentials =>
            {
                let second = attempt(!word_is_user).await;
                second.map_err(|e| if e.cause() == Cause::Unsupported { refused } else { e })
            }
            (result, _) => result,
        }
    }
}

impl Handshake<'_> {
    async fn run(&self) -> Result<(RawConnection, Greeting), Error> {
        let Self { settings, address, purpose, .. } = *self;
        let is_hang_up = |error: &Error| {
            error.cause() == Cause::Closed && !settings.learned.survives_hello.load(Relaxed)
        };
        let (mut raw, mut login) = (RawConnection::dial(settings, address).await?, &self.login[..]);
        for _ in 0..STRICT_AFTER_HANG_UPS {
            match in_time(settings, address, self.hello(&mut raw, login)).await {
                Err(error) if is_hang_up(&error) => {}
                greeting => return Ok((raw, greeting?)),
            }
            // This logs in, and shows that the server is there.
            (raw, login) = (self.ping().await?, &[]);
        }
        if settings.resp3 || purpose != Purpose::database(0) {
            return Err(strict_proxy_refusal(address));
        }
        Ok((raw, Greeting { is_strict_proxy: true, ..Greeting::default() }))
    }

    /// Opens a connection with only those commands that every proxy knows.
    async fn ping(&self) -> Result<RawConnection, Error> {
        let Self { settings, address, .. } = *self;
        let mut raw = RawConnection::dial(settings, address).await?;
        let exchange = async {
            log_in(&mut raw, &self.login, Request::of(["PING"])).await?;
            match Error::check("the connection", Some(Reply::new(&raw.frame().await?))) {
                Err(error) if error.cause() == Cause::Credentials => Err(error),
                _ => Ok(()),
            }
        };
        in_time(settings, address, exchange).await.map_err(|error| match error.cause() {
            Cause::Closed => Error::new(
                Cause::Closed,
                format_args!("{address} closed the connection without an answer; if it expects TLS, use rediss://"),
            ),
            _ => error,
        })?;
        Ok(raw)
    }

    async fn hello(&self, raw: &mut RawConnection, login: &[String]) -> Result<Greeting, Error> {
        let resp3 = self.purpose.traffic == Traffic::Tracked || self.settings.resp3;
        let database = self.purpose.database;
        let mut request = Request::of(["HELLO", if resp3 { "3" } else { "2" }]);
        if database != 0 {
            request.push(["SELECT", &database.to_string()]);
        }
        log_in(raw, login, request).await?;
        let hello = raw.frame().await?;
        self.settings.learned.survives_hello.store(true, Relaxed);
        let hello = Reply::new(&hello);
        let lacks_hello = ["ERR unknown command", "unsupported command", "NOPERM", "NOPROTO"];
        match hello.as_error() {
            Some(line) if !lacks_hello.iter().any(|start| line.starts_with(start.as_bytes())) => {
                return Err(turned_away("the connection", line, Cause::Denied));
            }
            Some(_) if resp3 => {
                return Err(Error::new(Cause::Unsupported, "RESP3 needs Redis 6.0 or later"));
            }
            _ => {}
        }
        if database != 0 {
            check_select(database, Reply::new(&raw.frame().await?))?;
        }
        if hello.as_error().is_some() {
            return greeting_from_info(raw).await;
        }
        let field = |name| hello.field(name).and_then(Reply::as_str);
        Ok(Greeting::new(field("version"), field("mode"), field("role")))
    }
}

/// Sends AUTH, if there is a login, and `rest` after it. Reads only the reply to AUTH.
async fn log_in(raw: &mut RawConnection, login: &[String], rest: Request) -> Result<(), Error> {
    if login.is_empty() {
        return raw.send(&rest).await;
    }
    // AUTH goes first, because Redis 8 does not answer a failed login that follows other commands.
    let mut request = Request::of([&["AUTH".to_owned()], login].concat());
    request.push_encoded(&rest.wire, rest.commands);
    raw.send(&request).await?;
    match Reply::new(&raw.frame().await?).as_error() {
        None => Ok(()),
        Some(line) if line.starts_with(b"ERR wrong number of arguments") => {
            Err(Error::new(Cause::Unsupported, "a user name needs Redis 6.0 or later"))
        }
        Some(line) => Err(turned_away("the login", line, Cause::Credentials)),
    }
}

fn check_select(database: i64, reply: Reply<'_>) -> Result<(), Error> {
    let Err(error) = Error::check(&format!("SELECT {database}"), Some(reply)) else {
        return Ok(());
    };
    if error.code() != Some("NOPERM") {
        return Err(error);
    }
    let advice = format!("the user needs +select and, on Valkey, {database} in its ACL rule db=");
    Err(Error::new(error.cause(), format_args!("{error}; {advice}")).with_code("NOPERM"))
}

async fn greeting_from_info(raw: &mut RawConnection) -> Result<Greeting, Error> {
    raw.send(&Request::of(["INFO"])).await?;
    let frame = raw.frame().await?;
    match Error::check("the connection", Some(Reply::new(&frame))) {
        Err(error) if error.cause() != Cause::Denied => Err(error),
        reply => {
            let info = reply.ok().and_then(Reply::as_str).unwrap_or_default();
            let field = |name| info_field(info, name);
            let mode = field("redis_mode").or_else(|| field("server_mode"));
            Ok(Greeting::new(field("redis_version"), mode, field("role")))
        }
    }
}

/// The error for a refused handshake. A server with too many clients may have room later.
fn turned_away(step: &str, line: &[u8], otherwise: Cause) -> Error {
    let error = Error::refused(step, line);
    match error.cause() {
        _ if line.starts_with(b"ERR max number of clients") => error.with_cause(Cause::Unreachable),
        Cause::Denied => error.with_cause(otherwise),
        _ => error,
    }
}

pub(super) fn strict_proxy_refusal(address: &Address) -> Error {
    Error::new(
        Cause::Unsupported,
        format_args!(
            "{address} hangs up at commands that it does not know, as twemproxy does, so it can only take plain commands, in RESP2 and database 0; for anything else, connect to the server behind it"
        ),
    )
}

/// One value of an `INFO` reply.
pub(crate) fn info_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
