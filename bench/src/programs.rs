//! Whole programs as contenders.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::resource::{UsageWho, getrusage};
use tempfile::TempDir;

use crate::measure::{median, rounds};

pub const PEAK_FLAG: &str = "--peak-memory-of";

/// A program that `scripts/bench` names in the environment.
pub fn program(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("start the benchmarks with scripts/bench").into()
}

pub fn python(script: &str) -> Command {
    let mut command = Command::new(program("VERDIS_BENCH_PYTHON"));
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(script));
    command
}

/// Returns what it printed.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A folder for `verdis` to work in.
pub struct Desk {
    folder: TempDir,
    url: String,
}

impl Desk {
    pub fn new(url: String) -> Self {
        Self { folder: TempDir::new().unwrap(), url }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Removes the jobs, and these files.
    pub fn clear(&self, names: &[&str]) {
        for name in ["state.db", "state.db-wal", "state.db-shm"].iter().chain(names) {
            _ = std::fs::remove_file(self.path(name));
        }
    }

    fn prepare(&self, mut command: Command, arguments: &[&str]) -> Command {
        command.args(arguments).current_dir(&self.folder).env("VERDIS_URL", &self.url);
        command.env("VERDIS_STATE", self.path("state.db")).env("NO_PROXY", "127.0.0.1");
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.prepare(Command::new(program("VERDIS_BENCH_CLI")), arguments)
    }

    pub fn verdis(&self, arguments: &[&str]) {
        succeed(&mut self.command(arguments));
    }

    /// Runs `verdis`, and returns its seconds and its peak resident megabytes. A child inherits its
    /// parent's peak, so a fresh copy of this program stands between.
    pub fn weigh(&self, arguments: &[&str]) -> (f64, f64) {
        let mut between = Command::new(std::env::current_exe().unwrap());
        between.arg(PEAK_FLAG).arg(program("VERDIS_BENCH_CLI"));
        let started = std::time::Instant::now();
        let megabytes = succeed(&mut self.prepare(between, arguments)).trim().parse().unwrap();
        (started.elapsed().as_secs_f64(), megabytes)
    }
}

pub fn print_peak(words: &[String]) {
    succeed(Command::new(&words[0]).args(&words[1..]).stdout(Stdio::null()));
    let unit = if cfg!(target_os = "macos") { 1e-6 } else { 1024e-6 };
    println!("{}", getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as f64 * unit);
}

/// Prints how time and memory grow from one size to ten times it, as medians of three.
pub fn growth(title: &str, mut weigh: impl FnMut(usize) -> (f64, f64)) {
    let rounds: Vec<_> = (0..rounds(3)).map(|_| [1_000_000, 10_000_000].map(&mut weigh)).collect();
    let ratio = median(rounds.iter().map(|[small, large]| large.0 / small.0));
    let seconds = median(rounds.iter().map(|[_, large]| large.0));
    let peak = rounds.iter().map(|[_, large]| large.1).fold(0.0, f64::max);
    println!(
        "\n{title}\n  10 million take {seconds:.1} s, {ratio:.1}x the time of 1 million, in {peak:.0} MB"
    );
}
