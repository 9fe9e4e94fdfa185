use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use testkit::Server;
use verdis::drill::Drill;

/// A folder to work in, with its own state file and server URL.
pub(crate) struct Desk {
    folder: TempDir,
    pub(crate) url: String,
}

pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Desk {
    pub(crate) fn new(url: String) -> Self {
        Self { folder: TempDir::new().unwrap(), url }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The page of the program that was spawned with `--metrics`.
    pub(crate) fn metrics(&self) -> String {
        use std::io::{Read, Write};
        let address = || {
            let said = self.read("stderr");
            Some(said.split_once("metrics on ")?.1.split_once('\n')?.0.to_owned())
        };
        testkit::wait_until("it serves metrics", || address().is_some());
        let mut socket = std::net::TcpStream::connect(address().unwrap()).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: verdis\r\n\r\n").unwrap();
        let mut page = String::new();
        socket.read_to_string(&mut page).unwrap();
        page
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// These counts of a summary, which leaves some out when they are 0.
    pub(crate) fn counts<const N: usize>(&self, name: &str, fields: [&str; N]) -> [u64; N] {
        let summary = self.json(name);
        fields.map(|field| summary[field].as_u64().unwrap_or(0))
    }

    /// Runs a replay or a consumer, and returns one count of its JSON summary.
    pub(crate) fn count_after(&self, line: &str, code: i32, field: &str) -> u64 {
        self.run(&format!("{line} --summary counted.json"), code);
        self.counts("counted.json", [field])[0]
    }

    pub(crate) fn rows(&self, name: &str) -> Vec<Value> {
        json_lines(&self.read(name))
    }

    /// The numbers of the lines that a report has as unknown.
    pub(crate) fn unknown_lines(&self, report: &str) -> Vec<u64> {
        let unknown = self.rows(report).into_iter().filter(|row| row["verdict"] == "unknown");
        unknown.map(|row| row["line"].as_u64().unwrap()).collect()
    }

    /// A letter per row of a report: Confirmed, unMet, Failed, Unknown, Not run.
    pub(crate) fn letters(&self, report: &str) -> String {
        let letter = |row: &Value| match row["verdict"].as_str().unwrap() {
            "unmet" => 'M',
            other => other.chars().next().unwrap().to_ascii_uppercase(),
        };
        self.rows(report).iter().map(letter).collect()
    }

    /// `verdis` with these arguments, split as a shell would.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_verdis"));
        for (name, _) in std::env::vars()
            .filter(|(name, _)| name.starts_with("VERDIS_") || name.starts_with("REDIS"))
        {
            command.env_remove(name);
        }
        command.args(shlex::split(line).unwrap()).current_dir(self.folder.path());
        command
            .env("VERDIS_URL", &self.url)
            .env("VERDIS_STATE", self.path("state.db"))
            .env("TZ", "UTC");
        command.env("VERDIS", env!("CARGO_BIN_EXE_verdis")).env("NO_PROXY", "127.0.0.1");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Starts it with its output in the files `stdout` and `stderr`.
    pub(crate) fn spawn(&self, line: &str) -> Running {
        let file = |name| fs::File::create(self.path(name)).unwrap();
        Running(self.command(line).stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap())
    }

    /// Kills the job at 20 random points on its way to `total`, and then lets it finish.
    pub(crate) fn kill_often(&self, line: &str, total: u64, progress: impl Fn() -> u64) {
        let mut random = fastrand::Rng::with_seed(total);
        for kill in 0..20 {
            let goal = (total * kill + random.u64(..total)) / 25;
            let mut running = self.spawn(&format!("{line} --count 500 --rate 100000"));
            // Each run must have moved, also where resuming first takes the progress back.
            let start = progress();
            testkit::wait_until("it has come far enough", || {
                assert!(!running.has_ended(), "{}", self.read("stderr"));
                progress() > goal.max(start)
            });
        }
        self.run(line, 0);
    }

    /// Runs it under `ulimit` with these options.
    pub(crate) fn run_limited(&self, limit: &str, line: &str) -> Ended {
        let (own, mut shell) = (self.command(line), Command::new("sh"));
        shell
            .args(["-c", r#"ulimit $0 && exec "$@""#, limit])
            .arg(own.get_program())
            .args(own.get_args());
        shell.env_clear().envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.current_dir(self.folder.path()).output().unwrap().into()
    }

    pub(crate) fn try_run(&self, line: &str) -> Ended {
        self.command(line).output().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn run(&self, line: &str, code: i32) -> Ended {
        let ended = self.try_run(line);
        assert_eq!(ended.code, Some(code), "verdis {line}\n{}", ended.stderr);
        ended
    }
}

impl From<std::process::Output> for Ended {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ended {
    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} in:\n{}", self.stderr);
        self
    }

    pub(crate) fn rows(&self) -> Vec<Value> {
        json_lines(&self.stdout)
    }

    /// The arguments of the last command that it suggested.
    pub(crate) fn suggestion(&self) -> &str {
        self.stderr.lines().rev().find_map(|line| line.strip_prefix("  verdis ")).unwrap()
    }
}

/// A process that is killed with SIGKILL when dropped.
pub(crate) struct Running(Child);

impl Running {
    pub(crate) fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", r#"kill -s "$0" "$1""#, name, &self.0.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub(crate) fn wait(mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A server, a fault proxy before it, and a desk that uses the proxy.
pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) drill: Drill,
    pub(crate) desk: Desk,
    runtime: tokio::runtime::Runtime,
}

impl Rig {
    pub(crate) fn start() -> Self {
        let server = Server::start();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let drill = runtime
            .block_on(async { Drill::start(&verdis::Client::connect(server.url()).await?).await })
            .unwrap();
        Self { desk: Desk::new(drill.url()), server, drill, runtime }
    }

    /// Asserts how often faults have fired, and waits until the server has run what they let through.
    #[track_caller]
    pub(crate) fn settle(&self, fired: u64) {
        assert_eq!(self.drill.fired(), fired);
        self.runtime.block_on(self.drill.settle());
    }
}

pub(crate) fn direct() -> (Server, Desk) {
    let server = Server::start();
    let desk = Desk::new(server.url());
    (server, desk)
}

pub(crate) fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

/// The number of keys, without Verdis's own.
pub(crate) fn data_keys(server: &Server) -> u64 {
    server.query::<u64>("DBSIZE") - server.query::<Vec<String>>("KEYS verdis:*").len() as u64
}
