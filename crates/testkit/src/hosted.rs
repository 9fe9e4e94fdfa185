//! A master and its replica behind one address, as hosted services have them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::{Server, cmd};

const COMMAND: &[u8] = b"*1\r\n$7\r\nCOMMAND\r\n";

/// An address that can be moved to another server. Open connections stay where they are.
pub struct Endpoint {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// 0 ends the listener.
    target: AtomicU16,
    connections: AtomicU64,
    in_place_of_command: Mutex<Option<Vec<u8>>>,
    hold: Mutex<Hold>,
}

#[derive(Default)]
struct Hold {
    text: Option<String>,
    to_pass: u32,
    is_holding: bool,
}

impl Hold {
    fn holds(&mut self, request: &[u8]) -> bool {
        if !self.text.as_ref().is_some_and(|text| String::from_utf8_lossy(request).contains(text)) {
            return false;
        }
        self.is_holding = self.to_pass == 0;
        self.to_pass = self.to_pass.saturating_sub(1);
        self.is_holding
    }
}

impl Endpoint {
    /// An address that leads to `server`.
    #[must_use]
    pub fn before(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        endpoint.move_to(server);
        let shared = endpoint.shared.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let port @ 1.. = shared.target.load(SeqCst) else { return };
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                shared.connections.fetch_add(1, SeqCst);
                relay(&client, &server, shared.clone());
                relay(&server, &client, Arc::default());
            }
        });
        endpoint
    }

    /// Its `redis://` URL.
    #[must_use]
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Leads new connections to `server`.
    pub fn move_to(&self, server: &Server) {
        self.shared.target.store(server.port(), SeqCst);
    }

    /// How many connections it has passed on.
    #[must_use]
    pub fn connections(&self) -> u64 {
        self.shared.connections.load(SeqCst)
    }

    /// On new connections, COMMAND is answered with what this Lua script returns.
    pub fn answer_command_with(&self, script: &str) {
        let request = cmd("EVAL").arg(script).arg(0).get_packed_command();
        *self.shared.in_place_of_command.lock().unwrap() = Some(request);
    }

    /// Lets `to_pass` requests with this text through. Later ones wait, until the next call or a `release`.
    pub fn hold(&self, text: &str, to_pass: u32) {
        *self.shared.hold.lock().unwrap() =
            Hold { text: Some(text.into()), to_pass, is_holding: false };
    }

    /// Whether a request is waiting.
    #[must_use]
    pub fn is_holding(&self) -> bool {
        self.shared.hold.lock().unwrap().is_holding
    }

    /// Lets all requests through.
    pub fn release(&self) {
        *self.shared.hold.lock().unwrap() = Hold::default();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shared.target.store(0, SeqCst);
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn relay(from: &TcpStream, to: &TcpStream, shared: Arc<Shared>) {
    let in_place_of_command = shared.in_place_of_command.lock().unwrap().clone();
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    _ = to.set_nodelay(true);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            while shared.hold.lock().unwrap().holds(&buffer[..len]) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            let sent = match (buffer[..len].strip_suffix(COMMAND), &in_place_of_command) {
                (Some(before), Some(other)) => to.write_all(&[before, other].concat()),
                _ => to.write_all(&buffer[..len]),
            };
            if sent.is_err() {
                break;
            }
        }
        _ = to.shutdown(Shutdown::Write);
    });
}

/// The two servers, and their address.
pub struct Hosted {
    /// The master at first.
    pub old: Server,
    /// Its replica at first.
    pub new: Server,
    /// It leads to `old` until it is moved.
    pub endpoint: Endpoint,
}

impl Hosted {
    /// Starts them, and waits until the replica is in step.
    #[must_use]
    pub fn start() -> Self {
        let old = Server::start();
        Self { new: old.replica(&[]), endpoint: Endpoint::before(&old), old }
    }

    /// Swaps the roles without losing a write. The address stays.
    ///
    /// Unless it `replicates`, the old master keeps its data and gets no more.
    pub fn demote(&self, replicates: bool) {
        // The replica is cut off only once no more writes can come.
        self.old.run("CLIENT PAUSE 60000 WRITE");
        let offset: u64 = self.old.info("master_repl_offset").parse().unwrap();
        crate::wait_until("the replica has caught up", || {
            self.new.info("slave_repl_offset").parse().is_ok_and(|own: u64| own >= offset)
        });
        self.new.run("REPLICAOF NO ONE");
        if !replicates {
            self.old.run("CONFIG SET masterauth wrong");
        }
        self.old.run(&format!("REPLICAOF 127.0.0.1 {}", self.new.port()));
        self.old.run("CLIENT UNPAUSE");
    }

    /// Swaps the roles, and moves the address.
    pub fn fail_over(&self) {
        self.demote(false);
        self.endpoint.move_to(&self.new);
    }

    /// How many writes and scripts the old master has refused as a replica.
    #[must_use]
    pub fn refusals(&self) -> u64 {
        let count = self.old.info("errorstat_READONLY");
        count.strip_prefix("count=").map_or(0, |count| count.parse().unwrap())
    }
}
