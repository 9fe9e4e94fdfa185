//! Rebuilds what every client of one server is watching, and judges each EXEC. No I/O.
//!
//! MONITOR shows a committed transaction as MULTI, its commands and EXEC, and an aborted one as MULTI
//! and EXEC alone. A keyspace event comes just before the command that caused it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use verdis::internal::SeenCommand;

/// Past this many watched keys or bytes of them, the older half of the watches is dropped.
const MAX_WATCHED_KEYS: usize = 100_000;
const MAX_WATCHED_BYTES: usize = 16 << 20;

/// Writes by the command table, or events, that abort no transaction.
const HARMLESS: &[&str] =
    &["xgroup", "xsetid", "xreadgroup", "xack", "xclaim", "xautoclaim", "keymiss", "new"];

/// A database number and a key.
pub(crate) type Key = (i64, Rc<[u8]>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Writer {
    pub(crate) address: String,
    pub(crate) command: String,
    pub(crate) is_in_script: bool,
}

/// Why a transaction was aborted, from the weakest explanation to the strongest.
///
/// A write ranks above expiry, because a key that expired before WATCH also gets an expiry event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum AbortReason {
    #[default]
    Unattributed,
    LikelyWrite,
    Flush,
    Expired,
    Evicted,
    Write,
}

/// The best explanation so far for a change to one watched key.
#[derive(Clone, Default)]
pub(super) struct Suspect {
    pub(super) reason: AbortReason,
    pub(super) writer: Option<Writer>,
    order: u64,
}

/// An EXEC under WATCH.
pub(super) struct WatchedExec {
    /// The watched keys that match the patterns.
    pub(super) keys: Vec<Key>,
    /// If it was aborted: by what, on which key.
    pub(super) conflict: Option<(Key, Suspect)>,
}

/// One client's watched keys, from its first WATCH to its EXEC.
#[derive(Default)]
struct ClientWatch {
    keys: HashMap<Key, Suspect>,
    opened: u64,
    /// Inside MULTI, whether a queued command has run.
    has_run: Option<bool>,
}

#[derive(Default)]
pub(super) struct Watches {
    /// Whether a write without an event is known to have changed nothing.
    pub(super) has_events: bool,
    pub(super) dropped: u64,
    pub(super) socket_watches: u64,
    clients: HashMap<Rc<str>, ClientWatch>,
    /// For each key, the watches that no real write to it has touched yet.
    watchers: HashMap<Key, HashSet<Rc<str>>>,
    watched_keys: usize,
    bytes: usize,
    /// Watched keys that had an event, and whose command is the next line.
    changed: HashMap<Key, AbortReason>,
    script_caller: String,
    clock: u64,
}

impl Watches {
    /// Whether [`command`](Self::command) needs the written keys of a command of this name.
    pub(super) fn wants_written_keys(&self, name: &str) -> bool {
        (!self.has_events || !self.changed.is_empty())
            && !self.watchers.is_empty()
            && !HARMLESS.contains(&name)
    }

    pub(super) fn event(&mut self, database: i64, key: &[u8], name: &str) {
        let key = (database, key.into());
        match name {
            _ if !self.watchers.contains_key(&key) => {}
            "expired" | "hexpired" => self.touch(&key, AbortReason::Expired, None),
            "evicted" => self.touch(&key, AbortReason::Evicted, None),
            _ if HARMLESS.contains(&name.split('-').next().unwrap_or_default()) => {}
            // Valkey sends this event even if nothing was removed, which aborts no transaction.
            "ltrim" => _ = self.changed.entry(key).or_insert(AbortReason::LikelyWrite),
            _ => _ = self.changed.insert(key, AbortReason::Write),
        }
    }

    /// Takes one line of MONITOR. `name` is the command's, in lower case.
    pub(super) fn command(
        &mut self,
        command: &SeenCommand,
        name: &str,
        written: &[Vec<u8>],
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Option<WatchedExec> {
        self.clock += 1;
        self.suspect(command, name, written);
        let client = command.client.as_str();
        let watch = self.clients.get_mut(client);
        match (name, watch.as_ref().and_then(|watch| watch.has_run)) {
            ("exec", Some(has_run)) => return judge(self.close(client)?, has_run, is_wanted),
            ("discard", Some(_)) | ("unwatch" | "hello", None) | ("reset" | "quit", _) => {
                _ = self.close(client)
            }
            ("watch" | "multi", Some(_)) => {}
            (_, Some(_)) => watch?.has_run = Some(true),
            ("multi", None) => watch?.has_run = Some(false),
            ("watch", None) if client.starts_with("unix:") => self.socket_watches += 1,
            ("watch", None) => self.watch(command),
            _ => {}
        }
        None
    }

    /// Records the command as a suspect for each watched key that it changed.
    fn suspect(&mut self, command: &SeenCommand, name: &str, written: &[Vec<u8>]) {
        let (client, database) = (command.client.as_str(), command.database);
        if name.starts_with("eval") || name.starts_with("fcall") {
            client.clone_into(&mut self.script_caller);
        }
        if self.watchers.is_empty() {
            return self.changed.clear();
        }
        let is_in_script = matches!(client, "lua" | "function");
        let address = if is_in_script { self.script_caller.clone() } else { client.to_owned() };
        let writer = Some(Writer { address, command: name.to_ascii_uppercase(), is_in_script });
        if !self.changed.is_empty() {
            // A blocked client that is served changes a key with no line of its own.
            let written: HashSet<_> = written.iter().map(Vec::as_slice).collect();
            for (key, reason) in std::mem::take(&mut self.changed) {
                self.touch(&key, reason, writer.clone().filter(|_| written.contains(&*key.1)));
            }
        }
        let is_flushed = |number: i64| match name {
            "flushdb" => number == database,
            "swapdb" => {
                command.arguments().any(|argument| argument == number.to_string().as_bytes())
            }
            _ => true,
        };
        let (reason, keys): (_, Vec<Key>) = match name {
            "flushall" | "flushdb" | "swapdb" => (
                AbortReason::Flush,
                self.watchers.keys().filter(|key| is_flushed(key.0)).cloned().collect(),
            ),
            // It refreshes a cache inside its key, which aborts a watch and gives no event.
            "pfcount" => (
                AbortReason::LikelyWrite,
                command.arguments().skip(1).map(|key| (database, key.into())).collect(),
            ),
            _ if self.has_events => return,
            _ => (
                AbortReason::LikelyWrite,
                written.iter().map(|key| (database, key.as_slice().into())).collect(),
            ),
        };
        keys.iter().for_each(|key| self.touch(key, reason, writer.clone()));
    }

    fn touch(&mut self, key: &Key, reason: AbortReason, writer: Option<Writer>) {
        for client in self.watchers.get(key).into_iter().flatten() {
            let suspect = self.clients.get_mut(client).and_then(|watch| watch.keys.get_mut(key));
            if let Some(suspect) = suspect.filter(|suspect| reason > suspect.reason) {
                *suspect = Suspect { reason, writer: writer.clone(), order: self.clock };
            }
        }
        // No later change can be a better suspect, so a busy key's further writes skip these.
        if reason == AbortReason::Write || (reason == AbortReason::LikelyWrite && !self.has_events)
        {
            self.watchers.remove(key);
        }
    }

    fn watch(&mut self, command: &SeenCommand) {
        let client: Rc<str> = command.client.as_str().into();
        let watch = self.clients.entry(client.clone()).or_default();
        watch.opened = self.clock;
        for key in command.arguments().skip(1).map(|key| (command.database, Rc::from(key))) {
            if !watch.keys.contains_key(&key) {
                self.watched_keys += 1;
                self.bytes += key.1.len();
                watch.keys.insert(key.clone(), Suspect { order: self.clock, ..Suspect::default() });
                self.watchers.entry(key).or_default().insert(client.clone());
            }
        }
        // MONITOR does not show a client leaving, so watches that are never closed pile up.
        while self.watched_keys > MAX_WATCHED_KEYS || self.bytes > MAX_WATCHED_BYTES {
            let mut by_age: Vec<_> =
                self.clients.iter().map(|(client, watch)| (watch.opened, client.clone())).collect();
            by_age.sort_unstable();
            for (_, client) in &by_age[..by_age.len().div_ceil(2)] {
                self.dropped += u64::from(self.close(client).is_some());
            }
        }
    }

    fn close(&mut self, client: &str) -> Option<ClientWatch> {
        let watch = self.clients.remove(client)?;
        for key in watch.keys.keys() {
            self.watched_keys -= 1;
            self.bytes -= key.1.len();
            let watchers = self.watchers.get_mut(key);
            if watchers.is_some_and(|watchers| watchers.remove(client) && watchers.is_empty()) {
                self.watchers.remove(key);
            }
        }
        Some(watch)
    }
}

fn judge(
    watch: ClientWatch,
    has_run: bool,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Option<WatchedExec> {
    let (mut wanted, others): (Vec<_>, Vec<_>) =
        watch.keys.into_iter().partition(|(key, _)| is_wanted(&key.1));
    wanted.sort_by(|a, b| (b.1.reason, a.1.order, &a.0).cmp(&(a.1.reason, b.1.order, &b.0)));
    let best = wanted.first()?.clone();
    let is_explained_elsewhere = best.1.reason == AbortReason::Unattributed
        && others.iter().any(|(_, suspect)| suspect.reason != AbortReason::Unattributed);
    let conflict = (!has_run && !is_explained_elsewhere).then_some(best);
    Some(WatchedExec { keys: wanted.into_iter().map(|(key, _)| key).collect(), conflict })
}
