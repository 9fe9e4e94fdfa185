//! One `redis-server` or `valkey-server` process.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use redis::{Connection, FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{cmd, wait_until};

/// A running server, and an administrator's way to look into it.
pub struct Server {
    child: Child,
    port: u16,
    pub(crate) tls_port: u16,
    config: PathBuf,
    folder: TempDir,
    admin: Mutex<Option<Connection>>,
    read_timeout: Option<Duration>,
}

/// A loopback port that is free now, as is the one 10,000 above it, where a cluster's bus listens.
/// Both lie below the range that the kernel gives to outgoing connections.
///
/// Ports are given out in turn, so that no other test gets that of a server which is down for a while.
#[must_use]
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..10_000).into());
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    loop {
        let port = 11_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 10_000;
        if is_free(port) && is_free(port + 10_000) {
            return port;
        }
    }
}

/// The program that `variable` names, or one of `names` on PATH or in the project's `.tools` folder.
pub(crate) fn find_program(variable: &str, names: &[&str], tools_folder: &str) -> Option<PathBuf> {
    if let Some(path) = std::env::var_os(variable) {
        return Some(path.into());
    }
    let tools =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools").join(tools_folder).join("bin");
    let folders: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH")?).chain([tools]).collect();
    folders
        .iter()
        .flat_map(|folder| names.iter().map(|name| folder.join(name)))
        .find(|path| path.is_file())
}

impl Server {
    /// Starts a server with no persistence.
    #[must_use]
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// Starts a server with these extra lines in its configuration. `{dir}` stands for its folder.
    #[must_use]
    pub fn with(lines: &[&str]) -> Self {
        // Another test can take a free port first.
        let mut log = String::new();
        for _ in 0..10 {
            let (port, tls_port, folder) = (free_port(), free_port(), TempDir::new().unwrap());
            let config = folder.path().join("server.conf");
            let own = format!("port {port}\nbind 127.0.0.1\ndir {{dir}}\n");
            let is_sentinel = lines.iter().any(|line| line.starts_with("sentinel "));
            let usual = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
            let text = format!("{own}{usual}{}\n", lines.join("\n"));
            fs::write(
                &config,
                text.replace("{dir}", folder.path().to_str().unwrap())
                    .replace("{tls-port}", &tls_port.to_string()),
            )
            .unwrap();
            match launch(&config) {
                Ok(child) => {
                    let (admin, read_timeout) = (Mutex::new(None), Some(Duration::from_secs(60)));
                    return Self { child, port, tls_port, config, folder, admin, read_timeout };
                }
                Err(text) => log = text,
            }
        }
        panic!("the server did not start:\n{log}");
    }

    /// For a test that handles signals, as Tokio does for its child processes. A signal makes a read
    /// fail if the read has a timeout.
    #[must_use]
    pub fn without_read_timeout(mut self) -> Self {
        self.read_timeout = None;
        self
    }

    /// Its port.
    #[must_use]
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its `rediss://` URL, if it was given [`Certificates::server_config`](crate::Certificates::server_config).
    #[must_use]
    pub fn tls_url(&self) -> String {
        format!("rediss://127.0.0.1:{}", self.tls_port)
    }

    /// Its `redis://` URL.
    #[must_use]
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Its working folder.
    #[must_use]
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A new connection as the default user.
    ///
    /// # Errors
    /// If the server is down.
    pub fn connect(&self) -> RedisResult<Connection> {
        let connection = redis::Client::open(self.url())?
            .get_connection_with_timeout(Duration::from_secs(30))?;
        connection.set_read_timeout(self.read_timeout)?;
        Ok(connection)
    }

    /// Runs a command on the administrator's connection, which is opened again if it was closed.
    ///
    /// # Errors
    /// If the server is down, or answers with an error.
    pub fn try_query<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        let mut admin = self.admin.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if let Some(connection) = admin.as_mut() {
            match command.query(connection) {
                Err(error) if error.is_io_error() => {}
                result => return result,
            }
        }
        command.query(admin.insert(self.connect()?))
    }

    /// Runs a command given as words, and converts its reply.
    #[track_caller]
    #[must_use]
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_query(&cmd(line)).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    /// Runs a command given as words.
    #[track_caller]
    pub fn run(&self, line: &str) {
        let _: redis::Value = self.query(line);
    }

    /// The number at `key`, or 0 if there is none.
    #[track_caller]
    #[must_use]
    pub fn number(&self, key: &str) -> i64 {
        self.query::<Option<i64>>(&format!("GET {key}")).unwrap_or(0)
    }

    /// Adds the entries `<n>-0` to a stream, each with the fields `n` and `event`, which is `n / 2`.
    pub fn add_entries(&self, key: &str, numbers: std::ops::RangeInclusive<u64>) {
        let script = "for n = ARGV[1] + 0, ARGV[2] + 0 do
            redis.call('XADD', KEYS[1], string.format('%d-0', n), 'n', n, 'event', math.floor(n / 2))
        end";
        let mut command = cmd("EVAL");
        self.try_query::<()>(
            command.arg(script).arg(1).arg(key).arg(numbers.start()).arg(numbers.end()),
        )
        .unwrap();
    }

    /// The first field's value of every entry of a stream, as a number.
    #[must_use]
    pub fn entry_numbers(&self, key: &str) -> Vec<u64> {
        let script = "local numbers = {}
            for index, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', '+')) do numbers[index] = entry[2][2] end
            return table.concat(numbers, ' ')";
        let text: String = self.try_query(cmd("EVAL").arg(script).arg(1).arg(key)).unwrap();
        text.split_whitespace().map(|number| number.parse().unwrap()).collect()
    }

    /// One field of `INFO everything`, or an empty string.
    #[must_use]
    pub fn info(&self, field: &str) -> String {
        let sections = ["INFO", "INFO commandstats"]
            .map(|line| self.try_query::<String>(&cmd(line)).unwrap_or_default());
        let mut lines = sections.iter().flat_map(|section| section.lines());
        lines
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
            .unwrap_or_default()
            .to_owned()
    }

    /// How often a command has run.
    #[must_use]
    pub fn calls(&self, command: &str) -> u64 {
        let stats = self.info(&format!("cmdstat_{command}"));
        stats.split([',', '=']).nth(1).map_or(0, |calls| calls.parse().unwrap())
    }

    /// Whether it has the features of this Redis version. Valkey counts as 7.2.
    #[must_use]
    pub fn is_at_least(&self, major: u32, minor: u32) -> bool {
        let version: Vec<u32> =
            self.info("redis_version").split('.').map(|part| part.parse().unwrap()).collect();
        (version[0], version[1]) >= (major, minor)
    }

    /// Starts a replica of this server, and waits until it is in step.
    #[must_use]
    pub fn replica(&self, lines: &[&str]) -> Self {
        let replica =
            Self::with(&[&[format!("replicaof 127.0.0.1 {}", self.port).as_str()], lines].concat());
        self.wait_for_replica(&replica);
        replica
    }

    pub(crate) fn wait_for_replica(&self, replica: &Self) {
        wait_until("the replica is online", || {
            replica.info("master_link_status") == "up"
                && self.info("slave0").contains("state=online")
        });
        // A master streams to a new replica only after its first acknowledgement.
        self.run("PUBLISH testkit ready");
        let offset: u64 = self.info("master_repl_offset").parse().unwrap();
        wait_until("the replica has caught up", || {
            replica.info("slave_repl_offset").parse().is_ok_and(|own: u64| own >= offset)
        });
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }

    /// Kills it, and starts it again on the same port and folder.
    pub fn restart(&mut self) {
        self.kill();
        self.child = launch(&self.config).unwrap();
    }

    /// Sends it a signal, such as `STOP` or `CONT`.
    pub fn signal(&self, name: &str) {
        let sent = Command::new("sh")
            .args(["-c", r#"kill -s "$0" "$1""#, name, &self.child.id().to_string()])
            .status();
        assert!(sent.unwrap().success());
    }
}

fn launch(config: &Path) -> Result<Child, String> {
    let program = find_program("VERDIS_TEST_SERVER", &["redis-server", "valkey-server"], "server")
        .expect(
            "the tests need redis-server or valkey-server; run scripts/test, which installs one",
        );
    let is_sentinel = fs::read_to_string(config).unwrap().contains("\nsentinel ");
    let log = config.with_extension("log");
    let file = fs::File::create(&log).unwrap();
    let mut command = Command::new(program);
    command.arg(config).args(is_sentinel.then_some("--sentinel")).stdin(Stdio::null());
    let mut child = command.stderr(file.try_clone().unwrap()).stdout(file).spawn().unwrap();
    let read_log = || fs::read_to_string(&log).unwrap_or_default();
    let is_ready =
        || ["Ready to accept connections", "+monitor"].iter().any(|line| read_log().contains(line));
    wait_until("the server starts", || is_ready() || child.try_wait().unwrap().is_some());
    if child.try_wait().unwrap().is_none() { Ok(child) } else { Err(read_log()) }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
