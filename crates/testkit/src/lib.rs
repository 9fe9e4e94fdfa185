//! Real servers for tests, on free loopback ports. Each is killed when its handle is dropped.

mod cable;
mod cluster;
mod hosted;
mod postgres;
mod sentinel;
mod server;
mod tls;

use std::time::{Duration, Instant};

pub use cable::Cable;
pub use cluster::Cluster;
pub use hosted::{Endpoint, Hosted};
pub use postgres::Postgres;
pub use sentinel::Sentinels;
pub use server::{Server, free_port};
pub use tls::Certificates;

/// Polls until `condition` holds.
///
/// # Panics
/// After a minute, naming `what` was waited for.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A command from words that spaces separate.
#[must_use]
pub fn cmd(line: &str) -> redis::Cmd {
    let mut command = redis::Cmd::new();
    line.split_whitespace().for_each(|word| _ = command.arg(word));
    command
}

/// A pipeline of such commands.
#[must_use]
pub fn pipe(lines: &[&str]) -> redis::Pipeline {
    let mut pipeline = redis::pipe();
    lines.iter().for_each(|line| _ = pipeline.add_command(cmd(line)));
    pipeline
}
