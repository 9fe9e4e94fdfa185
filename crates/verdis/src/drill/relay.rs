//! Moves one client's bytes through its tap, and carries out the cut.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::DrillShared;
use super::fault::{Armed, FaultAction};
use super::tap::Tap;
use crate::connection::{RawConnection, lock};

/// A client that has sent nothing for this long has sent its whole pipeline.
const QUIET: Duration = Duration::from_millis(25);
/// The longest wait for the server's answers before a cut, since a command may be blocking.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// A client that never falls quiet is cut this long after the fault.
const GRACE: Duration = Duration::from_secs(2);
const MAX_BUFFER_BYTES: usize = 4 << 20;

struct Relay {
    shared: Arc<DrillShared>,
    server: RawConnection,
    tap: Tap,
    /// Set once a fault has hit. `Drill::settle` waits until it is dropped.
    disturbance: Option<watch::Receiver<()>>,
}

pub(super) async fn run(shared: Arc<DrillShared>, mut client: TcpStream, number: u64) {
    let topology = &shared.upstream.context.topology;
    let dial = async {
        let address = topology.routes().await?.owner(0).locate().await?;
        RawConnection::dial(&topology.settings, &address).await
    };
    let Ok(server) = dial.await else { return };
    let source = server.socket.kernel_socket().local_addr().ok().and_then(|own| own.as_socket());
    lock(&shared.state).sources.extend(source.map(|source| source.to_string()));
    _ = client.set_nodelay(true);
    let mut releases = shared.releases.subscribe();
    let mut relay = Relay { shared, server, tap: Tap::new(number), disturbance: None };
    _ = relay.until_cut(&mut client, &mut releases).await;
    if relay.tap.hit.is_none() {
        return;
    }
    lock(&relay.shared.state).log.event(number, "closed".to_owned());
    let resets = relay.tap.resets;
    let aftermath = async move {
        if let Some(FaultAction::Delay(delay)) = relay.tap.hit {
            _ = timeout(delay.unwrap_or(Duration::MAX), releases.changed()).await;
            let text = "its held requests went to the server".to_owned();
            lock(&relay.shared.state).log.event(number, text);
        }
        _ = timeout(CLOSE_TIMEOUT, relay.drain()).await;
    };
    tokio::join!(cut(client, resets), aftermath);
}

async fn cut(mut client: TcpStream, resets: bool) {
    if resets {
        _ = socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO));
        return;
    }
    // Closing with unread bytes would reset the connection, and drop replies still on their way.
    _ = client.shutdown().await;
    _ = timeout(CLOSE_TIMEOUT, tokio::io::copy(&mut client, &mut tokio::io::sink())).await;
}

impl Relay {
    /// Relays until a side closes, or a fault is ready to cut.
    async fn until_cut(
        &mut self,
        client: &mut TcpStream,
        releases: &mut watch::Receiver<()>,
    ) -> io::Result<()> {
        let (mut from_client, mut to_client) = client.split();
        let (mut from_server, mut to_server) = tokio::io::split(&mut self.server.socket);
        let (mut client_is_open, mut server_is_open, mut needs_flush) = (true, true, false);
        let mut hit_at = None;
        loop {
            let tap = &mut self.tap;
            let is_overdue =
                tap.hit.is_some() && hit_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            let slice = lock(&self.shared.state).faults.iter_mut().find_map(Armed::slice);
            let is_relayed = tap.replies.output.is_empty();
            let wait = match tap.hit {
                _ if !server_is_open && is_relayed => return Ok(()),
                Some(FaultAction::Sever) if is_relayed => return Ok(()),
                Some(FaultAction::CutBefore) if is_relayed && tap.is_answered() => {
                    return Ok(());
                }
                Some(_) if !client_is_open => return Ok(()),
                None | Some(FaultAction::Stall) => None,
                Some(_) if is_overdue && is_relayed && (tap.withholds || tap.is_answered()) => {
                    return Ok(());
                }
                Some(_) => {
                    Some(if is_relayed && tap.is_answered() { QUIET } else { CLOSE_TIMEOUT })
                }
            };
            tap.requests.input.reserve(16 << 10);
            tap.replies.input.reserve(16 << 10);
            tokio::select! {
                read = from_client.read_buf(&mut tap.requests.input), if client_is_open && tap.requests.output.len() < MAX_BUFFER_BYTES => {
                    client_is_open = read? > 0;
                    if tap.hit.is_none() {
                        releases.mark_unchanged();
                    }
                    let mut state = lock(&self.shared.state);
                    tap.on_requests(&mut state, self.shared.table.as_deref());
                    note_hit(&self.shared, tap, &mut self.disturbance);
                    needs_flush |= !client_is_open;
                }
                read = from_server.read_buf(&mut tap.replies.input), if server_is_open && tap.replies.output.len() < MAX_BUFFER_BYTES => {
                    server_is_open = read.is_ok_and(|bytes| bytes > 0);
                    let mut state = lock(&self.shared.state);
                    tap.on_replies(&mut state);
                    note_hit(&self.shared, tap, &mut self.disturbance);
                }
                written = write(&mut to_client, &mut tap.replies.output, slice, false), if !is_relayed => written.map(drop)?,
                written = write(&mut to_server, &mut tap.requests.output, slice, !client_is_open), if needs_flush || !tap.requests.output.is_empty() => {
                    // The server may have said why it closed, so reading goes on.
                    if written.is_err() {
                        tap.requests.output.clear();
                    }
                    needs_flush = written.unwrap_or(false);
                }
                () = sleep(wait.unwrap_or_default()), if wait.is_some() => return Ok(()),
            }
            if slice.is_some() {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Lets the server run all that it was given, so that the log knows what ran.
    async fn drain(&mut self) -> io::Result<()> {
        self.tap.deliver_late();
        self.server.socket.write_all_buf(&mut self.tap.requests.output).await?;
        self.server.socket.flush().await?;
        while !self.tap.is_answered()
            && self.server.socket.read_buf(&mut self.tap.replies.input).await? > 0
        {
            self.tap.on_replies(&mut lock(&self.shared.state));
        }
        Ok(())
    }
}

fn note_hit(shared: &DrillShared, tap: &Tap, disturbance: &mut Option<watch::Receiver<()>>) {
    if tap.hit.is_some() {
        disturbance.get_or_insert_with(|| shared.disturbed.subscribe());
    }
}

/// Writes some of `bytes` and returns true, or if there are none, flushes or closes and returns false.
async fn write(
    to: &mut (impl AsyncWrite + Unpin),
    bytes: &mut BytesMut,
    slice: Option<usize>,
    closes: bool,
) -> io::Result<bool> {
    if !bytes.is_empty() {
        return to.write_buf(&mut bytes.take(slice.unwrap_or(usize::MAX))).await.map(|_| true);
    }
    if closes { to.shutdown().await } else { to.flush().await }.map(|()| false)
}
