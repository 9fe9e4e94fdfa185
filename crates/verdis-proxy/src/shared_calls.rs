//! Moves the bytes of the calls that hold many clients' writes. Each login, database and protocol has a
//! connection of its own for them, which is made only once several of its clients write at the same time.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::time::{interval, sleep, timeout};
use verdis::Error;
use verdis::internal::{Conversation, Link, Setup, SharedCalls};

use crate::Shared;

/// Clients past this many logins and databases have calls of their own.
const MAX_CONNECTIONS: usize = 64;
/// After trouble, each client has its own calls for this long. It also paces the look for unused connections.
const PAUSE: Duration = Duration::from_secs(1);

/// By the run of their server, the commands that set up their connection, and its database.
type Place = (Bytes, Vec<Bytes>, i64);

#[derive(Default)]
pub(crate) struct Registry(Mutex<HashMap<Place, Weak<SharedCalls>>>);

/// Lets a conversation share calls, if it can and does not yet.
pub(crate) fn offer(shared: &Arc<Shared>, conversation: &mut Conversation) {
    let Some((run_id, commands)) = conversation.setup_for_shared_calls() else { return };
    let (database, is_resp3) = (conversation.database(), conversation.is_resp3());
    let place = (run_id.clone(), commands.clone(), database);
    let mut all = shared.shared_calls.0.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|_, calls| calls.strong_count() > 0);
    let mut calls = all.get(&place).and_then(Weak::upgrade);
    if calls.is_none()
        && all.len() < MAX_CONNECTIONS
        && let Ok(new) = SharedCalls::new(shared.rules().clone(), run_id, database, is_resp3)
    {
        let new = calls.insert(Arc::new(new));
        all.insert(place, Arc::downgrade(new));
        let setup = Setup { commands, database, ..Setup::default() };
        tokio::spawn(run(shared.clone(), new.clone(), setup));
    }
    conversation.share_calls(calls);
}

async fn run(shared: Arc<Shared>, calls: Arc<SharedCalls>, setup: Setup) {
    while has_clients(&calls) {
        if timeout(PAUSE, poll_fn(|context| calls.poll_wanted(context))).await.is_err() {
            continue;
        }
        let carried = match shared.upstream.connect(&setup, Some(shared.limits.silence)).await {
            Ok(link) => carry(&shared, &calls, link).await,
            Err(error) => Err(error),
        };
        if let Err(error) = carried {
            tracing::debug!("no connection for shared calls: {error}");
        }
        calls.lost();
        sleep(PAUSE).await;
    }
}

fn has_clients(calls: &Arc<SharedCalls>) -> bool {
    Arc::strong_count(calls) > 1
}

/// Ends when the connection is of no more use, or has been silent for too long.
async fn carry(shared: &Shared, calls: &Arc<SharedCalls>, mut link: Link) -> Result<(), Error> {
    let silence = shared.limits.silence;
    calls.wait_for(shared.upstream.replicas(), link.witness.clone(), shared.limits.cut_off_for());
    let (mut ticks, mut heard_at) =
        (interval(PAUSE.min(silence / 4).max(PAUSE / 1000)), Instant::now());
    loop {
        let now = Instant::now();
        if !calls.is_waiting() {
            heard_at = now;
        }
        match link.outgoing(now) {
            Some(wire) => calls.output(now, wire),
            // A failover begins. Each client knows how to wait for its end.
            None => calls.stop(),
        }
        if calls.is_finished() {
            return Ok(());
        }
        tokio::select! {
            biased;
            exchanged = link.exchange(true) => {
                exchanged?;
                while let Some(frame) = link.next_frame()? {
                    if !frame.starts_with(b">") {
                        heard_at = Instant::now();
                        calls.reply(&frame, heard_at)?;
                    }
                }
                shared.counters.writes.record(&shared.upstream, calls.take_events());
            }
            () = poll_fn(|context| calls.poll_output(context)) => {}
            _ = ticks.tick() => {
                let is_silent = calls.is_waiting() && heard_at.elapsed() >= silence;
                if is_silent || !has_clients(calls) {
                    return Ok(());
                }
            }
        }
    }
}
