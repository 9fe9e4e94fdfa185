//! Finds out from MONITOR who breaks whose WATCH.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
pub(crate) use glob::Pattern;
use verdis::Client;
use verdis::monitor::Monitor;

use super::node::NodeWatcher;
pub(crate) use super::ranking::{Count, Culprit, Ranking};
pub(crate) use super::watches::{AbortReason, Key, Writer};
use verdis::internal::Stop;
use verdis_jobs::Error;

/// What to watch, and for how long.
pub(crate) struct Options {
    /// Only watched keys that match one of these are reported. Empty means all.
    pub(crate) patterns: Vec<Pattern>,
    pub(crate) duration: Duration,
    /// Turns keyspace events on while watching, and restores the setting afterwards.
    pub(crate) enable_events: bool,
}

/// What the caller hears while watching goes on.
pub(crate) enum Event<'a> {
    /// Every master is being watched. Without keyspace events, writers are only likely.
    Started {
        nodes: Vec<String>,
        has_events: bool,
    },
    Conflict(&'a Conflict),
}

/// A transaction that was aborted under WATCH.
pub(crate) struct Conflict {
    pub(crate) time: SystemTime,
    pub(crate) victim_address: String,
    pub(crate) victim_name: Option<String>,
    pub(crate) key: Key,
    pub(crate) reason: AbortReason,
    pub(crate) writer: Option<Writer>,
    pub(crate) writer_name: Option<String>,
}

/// What watching found, and what went wrong with it.
#[derive(Default)]
pub(crate) struct Outcome {
    /// `None` if watching never began.
    pub(crate) ranking: Option<Ranking>,
    /// WATCH commands that were ignored, because all clients of a Unix socket share one address.
    pub(crate) socket_watches: u64,
    /// Watches that were forgotten to bound memory.
    pub(crate) dropped: u64,
    /// Why watching did not begin, or ended early.
    pub(crate) error: Option<Error>,
    /// One error for each server whose event setting could not be restored.
    pub(crate) unrestored: Vec<Error>,
}

/// Reads a pattern as KEYS does. That differs from the shell in `[^a]`, `\x` and `**`.
pub(crate) fn pattern(text: &str) -> Result<Pattern, String> {
    let (mut characters, mut translated) = (text.chars(), String::new());
    while let Some(character) = characters.next() {
        match character {
            '\\' => translated += &Pattern::escape(&characters.next().unwrap_or('\\').to_string()),
            '^' if translated.ends_with('[') => translated.push('!'),
            '*' if translated.ends_with('*') => {}
            other => translated.push(other),
        }
    }
    Pattern::new(&translated).map_err(|error| error.msg.to_owned())
}

/// Watches every master until the time is up or `stop` is requested.
pub(crate) async fn blame(
    client: &Client,
    options: &Options,
    stop: &Stop,
    on_event: impl FnMut(Event<'_>),
) -> Result<Outcome, Error> {
    let (mut monitors, mut outcome) = (client.monitors().await?, Outcome::default());
    outcome.error = watch(&mut monitors, options, stop, on_event, &mut outcome).await.err();
    for monitor in monitors {
        outcome.unrestored.extend(monitor.close().await.err().map(Error::from));
    }
    Ok(outcome)
}

async fn watch(
    monitors: &mut [Monitor],
    options: &Options,
    stop: &Stop,
    mut on_event: impl FnMut(Event<'_>),
    outcome: &mut Outcome,
) -> Result<(), Error> {
    let nodes = monitors.iter().map(Monitor::to_string).collect();
    let mut watchers = Vec::new();
    for monitor in monitors {
        watchers.push(NodeWatcher::start(monitor, options).await?);
    }
    let has_events = watchers.iter().all(|node| node.watches.has_events);
    on_event(Event::Started { nodes, has_events });

    let shared = RefCell::new((outcome.ranking.insert(Ranking::default()), on_event));
    let record = |client: &str, keys: &[Key], conflict: Option<Conflict>| {
        let (ranking, on_event) = &mut *shared.borrow_mut();
        ranking.add(client, keys, conflict.as_ref());
        conflict.iter().for_each(|conflict| on_event(Event::Conflict(conflict)));
    };
    let result = try_join_all(watchers.iter_mut().map(|node| node.run(stop, &record))).await;
    outcome.socket_watches = watchers.iter().map(|node| node.watches.socket_watches).sum();
    outcome.dropped = watchers.iter().map(|node| node.watches.dropped).sum();
    result.map(drop)
}
