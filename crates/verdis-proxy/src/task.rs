//! Moves one client's bytes, and keeps it connected to the server.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{Sleep, sleep, timeout};
use tracing::Instrument;
use verdis::internal::error;
use verdis::internal::{Conversation, ServerLink, Setup, is_transient, make_room};
use verdis::{Cause, Error};

use crate::client_state::{ClientState, End};
use crate::listener::Socket;
use crate::{Shared, put_backs, shared_calls};

/// How often a link is asked again while a failover holds its writes back.
const HOLD_POLL: Duration = Duration::from_millis(10);
/// A server that was busy answers the old connection and the new one at about the same time.
const HEAD_START: Duration = Duration::from_millis(100);
/// A client closes its socket within this time of shutting it down.
const RESET_WITHIN: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_millis(500);
/// How long to keep trying to block a write that its client left in doubt.
const BLOCK_FOR: Duration = Duration::from_secs(60);

struct ClientTask {
    shared: Arc<Shared>,
    state: ClientState,
    link: Option<ServerLink>,
    /// A new link. If there is one already, it has been silent for too long.
    dialing: Option<BoxFuture<'static, Result<ServerLink, Error>>>,
    has_dialed: bool,
    /// The link was made while the server's layout was unknown, for lack of a login.
    is_unchecked: bool,
    put_backs: JoinSet<()>,
}

pub(crate) async fn run(shared: Arc<Shared>, mut client: Socket) {
    let Ok(mut state) = ClientState::new(shared.clone(), &client.host(), Instant::now()) else {
        return;
    };
    state.conversation.set_address(client.own_address());
    let mut task = ClientTask {
        shared,
        state,
        link: None,
        dialing: None,
        has_dialed: false,
        is_unchecked: false,
        put_backs: JoinSet::new(),
    };
    let end = task.carry(&mut client).await;
    let (link, replies) = (task.link.take(), std::mem::take(&mut task.state.replies));
    task.dialing = None;
    task.state.conversation.release_keys();
    if task.state.may_have_missed_reply()
        && timeout(RESET_WITHIN, client.reset()).await.is_ok_and(|reset| reset.is_ok())
    {
        task.state.missed_reply(Instant::now());
    }
    task.start_put_backs();
    if let (End::Relay(command), Some(link)) = (end, link) {
        let first = [&command[..], task.state.requests.buffer()].concat();
        let setup = task.state.setup();
        let relay = async {
            let link = match link {
                ServerLink::One(link) => Ok(*link),
                ServerLink::Cluster(link) => link.dial(setup, None).await,
            };
            if let (Ok(()), Ok(link)) = (client.write_all(&replies).await, link) {
                link.relay(&first, &mut client).await;
            }
        };
        tokio::select! {
            () = relay.boxed() => {}
            () = task.shared.draining.requested() => {}
        }
    } else {
        _ = timeout(LINGER, client.write_all(&replies)).await;
    }
    _ = tokio::join!(timeout(LINGER, close(client)), task.block_loose_write().boxed());
    task.put_backs.join_all().await;
}

/// Closing with unread bytes would reset the connection, and drop replies that are still on their way.
pub(crate) async fn close(mut client: Socket) {
    _ = client.shutdown().await;
    _ = tokio::io::copy(&mut client, &mut tokio::io::sink()).await;
}

impl ClientTask {
    async fn carry(&mut self, client: &mut Socket) -> End {
        let draining = self.shared.draining.clone();
        let (mut draining, mut is_draining) = (pin!(draining.requested()), false);
        let mut timer = pin!(sleep(Duration::ZERO));
        let (mut from_client, mut to_client) = tokio::io::split(client);
        let mut now = Instant::now();
        loop {
            self.prepare_link(now);
            let wire = self.link.as_mut().map(|link| link.outgoing(now));
            let is_held = matches!(wire, Some(None));
            if let Some(end) = self.state.advance(now, wire.flatten()) {
                return end;
            }
            self.tend_link(now);
            self.tend_pops();
            if self.state.may_share_calls() {
                shared_calls::offer(&self.shared, &mut self.state.conversation);
            }
            let stall = self.state.stalls_at().filter(|_| self.dialing.is_none());
            let poll = (is_held && self.state.is_busy()).then(|| now + HOLD_POLL);
            let wake = [self.state.wakes_at(now), stall, poll].into_iter().flatten().min();
            if let Some(moment) = wake {
                arm(timer.as_mut(), moment);
            }
            let state = &mut self.state;
            let (gives, takes, reads) =
                (state.has_replies_to_give(now), state.wants_requests(), state.wants_frames());
            make_room(state.requests.buffer());
            // A late reply must not count as delivered to a client that has already hung up.
            if gives
                && takes
                && state.has_waited()
                && let Some(read) = from_client.read_buf(state.requests.buffer()).now_or_never()
            {
                self.handle(Wakeup::Read(read.ok()), now);
                continue;
            }
            // The server comes before the client, so that no command is put on a link that has closed.
            // Time counts last, so that a proxy that was paused first sees what has come meanwhile.
            let event = tokio::select! {
                biased;
                written = to_client.write_buf(&mut state.replies), if gives => Wakeup::Written(written.is_ok()),
                () = poll_fn(|context| state.conversation.poll_shared_call(context)) => Wakeup::SharedCall,
                result = or_never(self.link.as_mut().map(|link| link.exchange(reads))) => Wakeup::Exchanged(result),
                read = from_client.read_buf(state.requests.buffer()), if takes => Wakeup::Read(read.ok()),
                link = or_never(self.dialing.as_mut()) => Wakeup::Dialed(link),
                () = &mut draining, if !is_draining => Wakeup::Draining,
                () = &mut timer, if wake.is_some() => Wakeup::Time,
            };
            is_draining |= matches!(event, Wakeup::Draining);
            now = Instant::now();
            self.handle(event, now);
        }
    }

    fn handle(&mut self, event: Wakeup, now: Instant) {
        match event {
            Wakeup::Written(true) => self.state.delivered(now),
            Wakeup::Written(false) => self.state.refused_replies(now),
            Wakeup::Read(None) => self.state.hung_up(false, now),
            Wakeup::Read(Some(0)) => self.state.hung_up(true, now),
            Wakeup::Read(Some(bytes)) => self.state.heard(bytes, now),
            Wakeup::Exchanged(result) => {
                self.dialing = None;
                if let Some(link) = &self.link {
                    link.report_replicas(&self.shared.counters.writes);
                }
                match result.and_then(|()| self.take_frames(now)) {
                    Ok(()) if self.is_refused() => self.state.leave_server(now),
                    Ok(()) => {}
                    Err(error) => self.state.lost(&error, now),
                }
            }
            Wakeup::Dialed(link) => self.dialed(link, now),
            Wakeup::SharedCall => self.state.conversation.prepare(now),
            Wakeup::Draining => self.state.leave(now),
            Wakeup::Time => {
                self.state.wake(now);
                if self.dialing.is_none()
                    && self.state.stalls_at().is_some_and(|moment| moment <= now)
                {
                    self.dial();
                }
                if self.state.rest(now) {
                    self.link.iter_mut().for_each(ServerLink::shrink);
                }
            }
        }
    }

    fn take_frames(&mut self, now: Instant) -> Result<(), Error> {
        self.state.exchanged(now);
        while let Some(link) = &mut self.link
            && let Some(frame) = link.next_frame()?
        {
            self.state.frame(&frame, now);
        }
        self.state.conversation.breakage().cloned().map_or(Ok(()), Err)
    }

    fn is_refused(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_refused(&self.state.conversation))
    }

    fn prepare_link(&mut self, now: Instant) {
        let state = &mut self.state;
        if self.is_unchecked && state.is_linked() {
            // No command for data may go before the layout is known, and with a login it can be.
            let may_know =
                self.shared.upstream.layout().is_none() && state.setup().login().is_some();
            if (may_know || state.has_wrong_rules()) && !state.conversation.is_waiting() {
                state.leave_server(now);
            }
        }
        self.link.take_if(|_| !state.is_linked());
        if let Some(link) = &mut self.link {
            link.prepare(&mut state.conversation, now);
        }
    }

    fn tend_link(&mut self, now: Instant) {
        let state = &self.state;
        if !state.is_busy() {
            self.dialing = None;
        } else if self.dialing.is_none() && state.wants_link(now) {
            self.dial();
        }
        let Some(link) = &mut self.link else { return };
        link.flush(&self.state.conversation, || self.state.setup(), now);
        if self.state.is_leaving() && self.state.is_blocked() {
            link.hang_up();
        }
    }

    fn tend_pops(&mut self) {
        if self.state.is_linked() && self.state.conversation.lacks_watcher() {
            let link = self.link.as_ref().map(|link| (link, &self.state.conversation));
            let watcher = self.shared.upstream.watcher(link, &self.state.setup());
            self.state.conversation.set_watcher(watcher);
        }
        self.start_put_backs();
    }

    fn start_put_backs(&mut self) {
        let jobs = self.state.conversation.take_put_backs();
        if !jobs.is_empty() {
            while self.put_backs.try_join_next().is_some() {}
            let put_backs = put_backs::run(self.shared.clone(), self.state.setup(), jobs);
            self.put_backs.spawn(put_backs.in_current_span());
        }
    }

    /// A silent link is given up only once a new one works. Until then the server may just be busy, and
    /// sending it the same commands again would add to its load.
    fn dial(&mut self) {
        let (shared, setup, is_second) =
            (self.shared.clone(), self.state.setup(), self.state.is_linked());
        let proof = match (is_second, self.has_dialed) {
            (true, _) => Some(shared.limits.silence * 2),
            (false, true) => Some(shared.limits.silence),
            (false, false) => None,
        };
        let silent_node = match &self.link {
            Some(ServerLink::Cluster(link)) if is_second => Some(link.dial(setup.clone(), proof)),
            _ => None,
        };
        self.dialing = Some(Box::pin(async move {
            if let Some(dial) = silent_node {
                dial.await?;
            }
            let link = shared.connect(&setup, proof).await?;
            if is_second {
                sleep(HEAD_START).await;
            }
            Ok(link)
        }));
    }

    fn dialed(&mut self, link: Result<ServerLink, Error>, now: Instant) {
        self.dialing = None;
        match link {
            Ok(link) => {
                if self.state.is_linked() {
                    self.state.lost(
                        &error(Cause::Timeout, "the connection to the server fell silent"),
                        now,
                    );
                }
                self.shared
                    .counters
                    .reconnects
                    .add(std::mem::replace(&mut self.has_dialed, true).into());
                let server = match &link {
                    ServerLink::One(link) => link.server(),
                    ServerLink::Cluster(_) => self.shared.upstream.to_string(),
                };
                if self.state.has_wrong_rules() {
                    self.state.take_new_rules();
                }
                self.is_unchecked =
                    self.shared.upstream.layout().is_none() && self.state.setup().login().is_none();
                self.state.linked(server, now);
                self.state.conversation.set_witness(link.witness());
                self.link = Some(link);
            }
            Err(_) if self.state.is_linked() => self.state.exchanged(now),
            Err(error) => {
                tracing::warn!(cause = error.cause().as_str(), "a client has no server: {error}");
                self.state.lost(&error, now);
            }
        }
    }

    /// Keeps a write that was given up in doubt from applying late, after the client's own retry. It
    /// sends a write that changes nothing, because the session then opens a new key and closes the old
    /// one.
    async fn block_loose_write(&mut self) {
        let started = Instant::now();
        while self.state.has_loose_write {
            match timeout(self.shared.limits.grace(), self.write_nothing()).await {
                Ok(Ok(())) => return,
                Ok(Err(error)) if !is_transient(&error) => break,
                _ if started.elapsed() > BLOCK_FOR || self.shared.draining.is_requested() => break,
                _ => sleep(self.shared.limits.silence / 4).await,
            }
        }
        if self.state.has_loose_write {
            tracing::warn!(
                server = %self.shared.upstream,
                "a write that its client left in doubt could not be blocked, and may still apply"
            );
        }
    }

    async fn write_nothing(&mut self) -> Result<(), Error> {
        self.state
            .conversation
            .give_up(&error(Cause::Cancelled, "the client hung up"), Instant::now());
        let setup = Setup { needs_writes: false, ..self.state.setup() };
        let link = self.shared.connect(&setup, Some(self.shared.limits.silence)).await?;
        let conversation = &mut self.state.conversation;
        conversation.take_failure();
        conversation.forget_pipeline();
        conversation.block_loose_writes();
        drive(&self.shared, conversation, link, &setup).await?;
        conversation.take_failure().map_or(Ok(()), |failure| Err(failure.error))
    }
}

/// Carries a conversation that has no client, until it is idle or its server is of no use.
pub(crate) async fn drive(
    shared: &Shared,
    conversation: &mut Conversation,
    mut link: ServerLink,
    setup: &Setup,
) -> Result<(), Error> {
    conversation.set_witness(link.witness());
    while !conversation.is_idle() {
        let now = Instant::now();
        if link.is_refused(conversation) {
            return Err(error(Cause::Unreachable, "the server is no longer the master"));
        }
        link.prepare(conversation, now);
        if let Some(wire) = link.outgoing(now) {
            conversation.output(now, wire);
        }
        link.flush(conversation, || setup.clone(), now);
        let exchanged = timeout(HOLD_POLL, link.exchange(true)).await;
        link.report_replicas(&shared.counters.writes);
        exchanged.unwrap_or(Ok(()))?;
        while let Some(frame) = link.next_frame()? {
            if !frame.starts_with(b">") {
                conversation.reply(&frame, now);
            }
        }
        conversation.breakage().cloned().map_or(Ok(()), Err)?;
    }
    Ok(())
}

enum Wakeup {
    Written(bool),
    /// `None` if the connection is broken.
    Read(Option<usize>),
    Exchanged(Result<(), Error>),
    Dialed(Result<ServerLink, Error>),
    SharedCall,
    Draining,
    Time,
}

/// Moving a timer costs more than waking too early now and then, so it is only ever moved closer.
fn arm(timer: Pin<&mut Sleep>, moment: Instant) {
    if timer.is_elapsed() || moment < timer.deadline().into_std() {
        timer.reset(moment.into());
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
