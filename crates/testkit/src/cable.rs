//! A relay whose connections can be held up, or left half dead.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};

use crate::Server;

/// It stands before a server.
pub struct Cable {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    holds_peers: Mutex<bool>,
    changed: Condvar,
    links: Mutex<Vec<Arc<Link>>>,
    is_dropped: AtomicBool,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    /// Its client is a replica or a Sentinel.
    is_peer: AtomicBool,
    is_dead: AtomicBool,
}

impl Cable {
    /// Starts to listen.
    #[must_use]
    pub fn before(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cable = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let (shared, port) = (cable.shared.clone(), server.port());
        std::thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.is_dropped.load(SeqCst))
            {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                _ = (client.set_nodelay(true), server.set_nodelay(true));
                let link =
                    Arc::new(Link { client, server, is_peer: false.into(), is_dead: false.into() });
                shared.links.lock().unwrap().push(link.clone());
                for is_request in [true, false] {
                    let (shared, link) = (shared.clone(), link.clone());
                    std::thread::spawn(move || pass(&shared, &link, is_request));
                }
            }
        });
        cable
    }

    /// Its port.
    #[must_use]
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its `redis://` URL.
    #[must_use]
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Starts a replica of `master` that copies through this cable.
    #[must_use]
    pub fn replica(&self, master: &Server) -> Server {
        let replica = Server::with(&[&format!("replicaof 127.0.0.1 {}", self.port)]);
        master.wait_for_replica(&replica);
        replica
    }

    /// While it holds, nothing passes for replicas and Sentinels. Other clients notice nothing.
    pub fn hold_peers(&self, holds: bool) {
        *self.shared.holds_peers.lock().unwrap() = holds;
        self.shared.changed.notify_all();
    }

    /// Nothing passes on the open connections any more, and the server never sees them end.
    pub fn silence(&self) {
        self.shared.links.lock().unwrap().iter().for_each(|link| link.is_dead.store(true, SeqCst));
    }

    /// Closes the clients' ends of the silenced connections.
    pub fn hang_up_on_clients(&self) {
        let links = self.shared.links.lock().unwrap();
        for link in links.iter().filter(|link| link.is_dead.load(SeqCst)) {
            _ = link.client.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, SeqCst);
        self.silence();
        self.hang_up_on_clients();
        self.hold_peers(false);
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn pass(shared: &Shared, link: &Link, is_request: bool) {
    let (mut from, mut to) =
        if is_request { (&link.client, &link.server) } else { (&link.server, &link.client) };
    let mut buffer = vec![0; 64 << 10];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let has = |word: &[u8]| buffer[..len].windows(word.len()).any(|part| part == word);
        link.is_peer.fetch_or(is_request && (has(b"REPLCONF") || has(b"\nsentinel-")), SeqCst);
        let holds = shared.holds_peers.lock().unwrap();
        drop(shared.changed.wait_while(holds, |holds| *holds && link.is_peer.load(SeqCst)));
        if !link.is_dead.load(SeqCst) && to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    if !link.is_dead.load(SeqCst) {
        _ = to.shutdown(Shutdown::Write);
    }
}
