//! A TCP relay before one server, which announces the relay's port as its own. So redirects,
//! Sentinel's answers, replication and a Cluster's bus all lead through it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::wire::{Cut, Rest, Wire};

const BUFFER_BYTES: usize = 32 << 10;
/// How long bytes that are already on their way still pass before a cut.
const MOMENT: Duration = Duration::from_millis(2);

pub(crate) struct Relay {
    pub(crate) port: u16,
    pub(crate) bus_port: u16,
    /// Turning this off closes every client's connection, and drops what is held for it.
    pub(crate) admits_clients: watch::Sender<bool>,
    clients: AtomicUsize,
    pub(super) wire: Arc<Wire>,
    runtimes: Runtimes,
}

/// Heartbeats must not queue behind the clients' traffic, or a loaded machine takes a Cluster down.
#[derive(Clone)]
pub(crate) struct Runtimes {
    pub(crate) for_clients: Handle,
    pub(crate) for_servers: Handle,
}

/// For clients, and for the bus.
type Listeners = [std::net::TcpListener; 2];

async fn peek(peer: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = [0; 512];
    let length = peer.peek(&mut bytes).await?;
    Ok(bytes[..length].to_vec())
}

/// The port that a replica announces in its first words.
fn replica_port(opening: &[u8]) -> Option<u16> {
    let text = String::from_utf8_lossy(opening);
    text.lines().skip_while(|line| *line != "listening-port").nth(2)?.parse().ok()
}

impl Relay {
    /// Takes its ports. The server needs to know them before it starts.
    pub(crate) fn bind(wire: &Arc<Wire>, runtimes: &Runtimes) -> (Arc<Self>, Listeners) {
        let listeners = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, bus_port] = listeners.each_ref().map(|one| one.local_addr().unwrap().port());
        let relay = Self {
            port,
            bus_port,
            admits_clients: watch::Sender::new(true),
            clients: AtomicUsize::new(0),
            wire: wire.clone(),
            runtimes: runtimes.clone(),
        };
        (Arc::new(relay), listeners)
    }

    pub(crate) fn start(self: &Arc<Self>, listeners: Listeners, to: u16) {
        for (listener, is_bus) in listeners.into_iter().zip([false, true]) {
            let relay = self.clone();
            listener.set_nonblocking(true).unwrap();
            self.runtimes.for_servers.spawn(async move {
                let listener = TcpListener::from_std(listener).unwrap();
                loop {
                    match listener.accept().await {
                        Ok((peer, _)) if is_bus => {
                            _ = tokio::spawn(relay.clone().serve_bus(peer, to))
                        }
                        Ok((peer, _)) => _ = tokio::spawn(relay.clone().serve(peer, to)),
                        Err(_) => {}
                    }
                }
            });
        }
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.clients.load(SeqCst) > 0
    }

    /// Each message on the bus has its sender's port in its header.
    async fn serve_bus(self: Arc<Self>, peer: TcpStream, port: u16) -> io::Result<()> {
        let server = TcpStream::connect(("127.0.0.1", port + 10_000)).await?;
        peer.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let Some(&[high, low]) = peek(&peer).await?.get(10..12) else { return Ok(()) };
        self.wire.network.carry(&[self.port, u16::from_be_bytes([high, low])], peer, server).await
    }

    /// Tells replicas and Sentinels from clients by their first words. Only clients are cut.
    async fn serve(self: Arc<Self>, mut peer: TcpStream, port: u16) -> io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        peer.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let mut opening = peek(&peer).await?;
        // A replica starts with PING, and so may a client that was cut.
        if opening == b"*1\r\n$4\r\nPING\r\n" && *self.admits_clients.borrow() {
            peer.read_exact(&mut opening).await?;
            server.write_all(&opening).await?;
            let mut reply = [0; 256];
            let length = server.read(&mut reply).await?;
            peer.write_all(&reply[..length]).await?;
            opening = peek(&peer).await?;
        }
        let says = |words: &[u8]| memchr::memmem::find(&opening, words).is_some();
        if says(b"sentinel-") {
            return self.wire.network.carry(&[self.port], peer, server).await;
        }
        if says(b"REPLCONF") {
            let replica = replica_port(&opening).unwrap_or_default();
            return self.wire.network.replicate((self.port, server), (replica, peer)).await;
        }
        self.clients.fetch_add(1, SeqCst);
        let sockets = [peer.into_std(), server.into_std()];
        self.runtimes.for_clients.clone().spawn(async move {
            if let [Ok(client), Ok(server)] = sockets.map(|one| TcpStream::from_std(one?)) {
                let mut admits = self.admits_clients.subscribe();
                tokio::select! {
                    biased;
                    _ = admits.wait_for(|admits| !admits) => {}
                    _ = self.serve_client(client, server) => {}
                }
            }
            self.clients.fetch_sub(1, SeqCst);
        });
        Ok(())
    }

    async fn serve_client(&self, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
        if let Ok(Some((cut, rest))) = self.pass_until_cut(&mut client, &mut server).await {
            self.carry_out(cut, rest, client, &mut server).await?;
        } else {
            drop(client);
        }
        // The server runs all that it was given before it sees the end.
        server.shutdown().await?;
        copy(&mut server, &mut sink()).await.map(drop)
    }

    /// Returns the cut and the request bytes behind it, or `None` if one side closed.
    async fn pass_until_cut(
        &self,
        client: &mut TcpStream,
        server: &mut TcpStream,
    ) -> io::Result<Option<(Cut, Vec<u8>)>> {
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            cut = self.pass(from_client, to_server, true) => cut,
            cut = self.pass(from_server, to_client, false) => cut,
        }
    }

    async fn pass(
        &self,
        mut from: impl AsyncReadExt + Unpin,
        mut to: impl AsyncWrite + Unpin,
        is_request: bool,
    ) -> io::Result<Option<(Cut, Vec<u8>)>> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let length @ 1.. = from.read(&mut buffer).await? {
            let cut = self.wire.cut_in(&buffer[..length], is_request);
            let (mut passing, rest) =
                buffer[..length].split_at(cut.as_ref().map_or(length, |c| c.0));
            while !passing.is_empty() {
                let slice = self.wire.slice().min(passing.len());
                passing = &passing[to.write(&passing[..slice]).await?..];
                if !passing.is_empty() {
                    tokio::task::yield_now().await;
                }
            }
            if let Some((_, cut)) = cut {
                if !is_request {
                    return Ok(Some((cut, Vec::new())));
                }
                // Meanwhile the other direction passes the replies to earlier commands.
                sleep(MOMENT).await;
                return Ok(Some((cut, rest.to_vec())));
            }
        }
        Ok(None)
    }

    async fn carry_out(
        &self,
        cut: Cut,
        mut rest: Vec<u8>,
        mut client: TcpStream,
        server: &mut TcpStream,
    ) -> io::Result<()> {
        let mut releases = self.wire.releases.subscribe();
        _ = timeout(MOMENT, copy(&mut client, &mut rest)).await;
        if matches!(cut.rest, Rest::Delivered | Rest::Stalled | Rest::Orphaned) {
            server.write_all(&std::mem::take(&mut rest)).await?;
        }
        if cut.rest == Rest::Stalled {
            _ = copy(&mut client, server).await;
        }
        if cut.resets {
            _ = client.set_zero_linger();
        }
        drop(client);
        match cut.rest {
            Rest::Delayed(delay) => sleep(delay).await,
            Rest::Held | Rest::Orphaned => _ = releases.changed().await,
            Rest::Dropped | Rest::Delivered | Rest::Stalled => return Ok(()),
        }
        server.write_all(&rest).await
    }
}
