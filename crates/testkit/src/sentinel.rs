//! A master, a replica and three Sentinels.

use std::collections::HashMap;

use crate::{Cable, Server, wait_until};

/// A running Sentinel setup, whose master is named `main`.
pub struct Sentinels {
    /// The first master.
    pub master: Server,
    /// Its replica, which takes over after about two seconds.
    pub replica: Server,
    /// The three Sentinels.
    pub sentinels: Vec<Server>,
}

impl Sentinels {
    /// Starts it. The lines go into the configuration of the data servers and of the Sentinels.
    #[must_use]
    pub fn with(server_lines: &[&str], sentinel_lines: &[&str]) -> Self {
        let master = Server::with(server_lines);
        let replica = master.replica(server_lines);
        Self::watch(master.port(), master, replica, sentinel_lines)
    }

    /// Starts it with the Sentinels watching, and so naming, the master's TLS port.
    #[must_use]
    pub fn over_tls(server_lines: &[&str], sentinel_lines: &[&str]) -> Self {
        let master = Server::with(server_lines);
        let replica = master.replica(server_lines);
        let lines = [sentinel_lines, &["tls-replication yes"]].concat();
        Self::watch(master.tls_port, master, replica, &lines)
    }

    /// Starts it with a cable before the master, through which everyone reaches that.
    #[must_use]
    pub fn with_cable() -> (Self, Cable) {
        let master = Server::start();
        let cable = Cable::before(&master);
        let replica = cable.replica(&master);
        (Self::watch(cable.port(), master, replica, &[]), cable)
    }

    fn watch(port: u16, master: Server, replica: Server, sentinel_lines: &[&str]) -> Self {
        let monitor = format!("sentinel monitor main 127.0.0.1 {port} 2");
        let lines = [
            &[
                &monitor,
                "sentinel down-after-milliseconds main 1500",
                "sentinel failover-timeout main 4000",
            ],
            sentinel_lines,
        ]
        .concat();
        let sentinels: Vec<_> = (0..3).map(|_| Server::with(&lines)).collect();
        for sentinel in &sentinels {
            wait_until("the Sentinels know each other and the replica", || {
                let state: HashMap<String, String> = sentinel.query("SENTINEL MASTER main");
                state["num-other-sentinels"] == "2" && state["num-slaves"] == "1"
            });
        }
        Self { master, replica, sentinels }
    }
}
