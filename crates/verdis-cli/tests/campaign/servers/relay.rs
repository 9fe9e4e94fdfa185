//! A TCP relay before one server, which announces the relay's port as its own. So redirects,
//! Sentinel's answers and replication all lead through it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, copy_bidirectional, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::wire::{Cut, Rest, Wire};

const BUFFER_BYTES: usize = 32 << 10;
/// How long bytes that are already on their way still pass before a cut.
const MOMENT: Duration = Duration::from_millis(2);

/// What happens to the stream from this server to its replica.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replication {
    Flowing,
    /// Both sides take the link for sound, and nothing reaches the replica.
    Frozen,
    Refused,
}

pub(crate) struct Relay {
    pub(crate) port: u16,
    pub(crate) replication: watch::Sender<Replication>,
    /// Turning this off closes every client's connection, and drops what is held for it.
    pub(crate) admits_clients: watch::Sender<bool>,
    clients: AtomicUsize,
    wire: Arc<Wire>,
}

async fn peek(peer: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = [0; 128];
    let length = peer.peek(&mut bytes).await?;
    Ok(bytes[..length].to_vec())
}

impl Relay {
    /// Takes a port. The server needs to know it before it starts.
    pub(crate) fn bind(wire: &Arc<Wire>) -> (Arc<Self>, std::net::TcpListener) {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            replication: watch::Sender::new(Replication::Flowing),
            admits_clients: watch::Sender::new(true),
            clients: AtomicUsize::new(0),
            wire: wire.clone(),
        };
        (Arc::new(relay), listener)
    }

    pub(crate) fn start(self: Arc<Self>, listener: std::net::TcpListener, to: u16, on: &Handle) {
        on.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            loop {
                if let Ok((peer, _)) = listener.accept().await {
                    tokio::spawn(self.clone().serve(peer, to));
                }
            }
        });
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.clients.load(SeqCst) > 0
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
            return copy_bidirectional(&mut peer, &mut server).await.map(drop);
        }
        if says(b"REPLCONF") {
            return self.serve_replica(peer, server).await;
        }
        self.clients.fetch_add(1, SeqCst);
        let mut admits = self.admits_clients.subscribe();
        tokio::select! {
            biased;
            _ = admits.wait_for(|admits| !admits) => {}
            _ = self.serve_client(peer, server) => {}
        }
        self.clients.fetch_sub(1, SeqCst);
        Ok(())
    }

    async fn serve_replica(&self, mut replica: TcpStream, mut master: TcpStream) -> io::Result<()> {
        let (mut from_replica, mut to_replica) = replica.split();
        let (mut from_master, mut to_master) = master.split();
        let (mut state, mut buffer) = (self.replication.subscribe(), vec![0; BUFFER_BYTES]);
        let stream = async {
            while let length @ 1.. = from_master.read(&mut buffer).await? {
                if *self.replication.borrow() == Replication::Flowing {
                    to_replica.write_all(&buffer[..length]).await?;
                }
            }
            Ok(())
        };
        tokio::select! {
            biased;
            _ = state.wait_for(|state| *state == Replication::Refused) => Ok(()),
            ended = stream => ended,
            ended = copy(&mut from_replica, &mut to_master) => ended.map(drop),
        }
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
        if matches!(cut.rest, Rest::Delivered | Rest::Stalled) {
            server.write_all(&rest).await?;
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
            Rest::Held => _ = releases.changed().await,
            Rest::Dropped | Rest::Delivered | Rest::Stalled => return Ok(()),
        }
        server.write_all(&rest).await
    }
}
