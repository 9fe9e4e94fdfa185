//! Rebuilds every client's WATCH window on one server, and judges each EXEC. No I/O.
//!
//! MONITOR shows a committed transaction as MULTI, its commands and EXEC, and an aborted one as MULTI
//! and EXEC alone. A keyspace event comes just before the command that caused it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use verdis::Arguments;

/// Past this many watched keys or bytes of them, the older half of the windows is dropped.
const MAX_WATCHES: usize = 100_000;
const MAX_WATCHED_BYTES: usize = 16 << 20;

/// Writes by the command table, or events, that abort no transaction.
const HARMLESS: &[&str] =
    &["xgroup", "xsetid", "xreadgroup", "xack", "xclaim", "xautoclaim", "keymiss", "new"];

type Key = (i64, Rc<[u8]>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Writer {
    pub(super) address: String,
    pub(super) command: String,
    pub(super) is_in_script: bool,
}

/// From the weakest explanation to the strongest. A key that had expired before WATCH is also
/// announced as expired, so a real write wins over that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    Unattributed,
    LikelyWrite,
    Flush,
    Expired,
    Evicted,
    Write,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Touch {
    pub(super) cause: Cause,
    pub(super) writer: Option<Writer>,
    order: u64,
}

/// An EXEC under WATCH.
pub(super) struct Exec {
    pub(super) client: String,
    /// The watched keys that the patterns take.
    pub(super) keys: Vec<Key>,
    /// If it was aborted: by what, on which key.
    pub(super) conflict: Option<(Key, Touch)>,
}

#[derive(Default)]
struct Window {
    keys: HashMap<Key, Touch>,
    opened: u64,
    /// Inside MULTI, whether a queued command has run.
    has_run: Option<bool>,
}

/// One line of MONITOR.
pub(super) struct Command<'a> {
    pub(super) client: &'a str,
    pub(super) database: i64,
    /// In lower case.
    pub(super) name: &'a str,
    pub(super) arguments: Arguments<'a>,
    pub(super) written: &'a [Vec<u8>],
}

#[derive(Default)]
pub(super) struct Windows {
    /// Whether a write without an event is known to have changed nothing.
    pub(super) has_events: bool,
    pub(super) dropped: u64,
    pub(super) socket_watches: u64,
    clients: HashMap<Rc<str>, Window>,
    /// For each key, the windows that no real write to it has touched yet.
    watchers: HashMap<Key, HashSet<Rc<str>>>,
    watches: usize,
    bytes: usize,
    /// Watched keys whose events wait for their command.
    changed: HashMap<Key, Cause>,
    script_caller: String,
    clock: u64,
}

impl Windows {
    /// Whether [`Command::written`] is needed for a command of this name.
    pub(super) fn wants_written_keys(&self, name: &str) -> bool {
        (!self.has_events || !self.changed.is_empty())
            && !self.watchers.is_empty()
            && !HARMLESS.contains(&name)
    }

    pub(super) fn event(&mut self, database: i64, key: &[u8], name: &str) {
        let key = (database, key.into());
        match name {
            _ if !self.watchers.contains_key(&key) => {}
            "expired" | "hexpired" => self.touch(&key, Cause::Expired, None),
            "evicted" => self.touch(&key, Cause::Evicted, None),
            _ if HARMLESS.contains(&name.split('-').next().unwrap_or_default()) => {}
            // Valkey announces one that removed nothing, and that aborts nothing.
            "ltrim" => _ = self.changed.entry(key).or_insert(Cause::LikelyWrite),
            _ => _ = self.changed.insert(key, Cause::Write),
        }
    }

    pub(super) fn command(
        &mut self,
        command: &Command<'_>,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Option<Exec> {
        self.clock += 1;
        self.charge(command);
        let Command { client, name, .. } = *command;
        let window = self.clients.get_mut(client);
        match (name, window.as_ref().and_then(|window| window.has_run)) {
            ("exec", Some(has_run)) => {
                return self
                    .close(client)
                    .and_then(|window| judge(client, window, has_run, is_wanted));
            }
            ("discard", Some(_)) | ("unwatch" | "hello", None) | ("reset" | "quit", _) => {
                _ = self.close(client)
            }
            ("watch" | "multi", Some(_)) => {}
            (_, Some(_)) => window?.has_run = Some(true),
            ("multi", None) => window?.has_run = Some(false),
            ("watch", None) if client.starts_with("unix:") => self.socket_watches += 1,
            ("watch", None) => self.watch(command),
            _ => {}
        }
        None
    }

    /// Puts what the command changed on the windows that watch it.
    fn charge(&mut self, command: &Command<'_>) {
        let Command { client, database, name, .. } = *command;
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
            let written: HashSet<_> = command.written.iter().map(Vec::as_slice).collect();
            for (key, cause) in std::mem::take(&mut self.changed) {
                self.touch(&key, cause, writer.clone().filter(|_| written.contains(&*key.1)));
            }
        }
        let is_flushed = |number: i64| match name {
            "flushdb" => number == database,
            "swapdb" => {
                command.arguments.clone().any(|argument| argument == number.to_string().as_bytes())
            }
            _ => true,
        };
        let (cause, keys): (_, Vec<Key>) = match name {
            "flushall" | "flushdb" | "swapdb" => (
                Cause::Flush,
                self.watchers.keys().filter(|key| is_flushed(key.0)).cloned().collect(),
            ),
            // It refreshes a cache inside its key, which aborts a watch and gives no event.
            "pfcount" => (
                Cause::LikelyWrite,
                command.arguments.clone().skip(1).map(|key| (database, key.into())).collect(),
            ),
            _ if self.has_events => return,
            _ => (
                Cause::LikelyWrite,
                command.written.iter().map(|key| (database, key.as_slice().into())).collect(),
            ),
        };
        keys.iter().for_each(|key| self.touch(key, cause, writer.clone()));
    }

    fn touch(&mut self, key: &Key, cause: Cause, writer: Option<Writer>) {
        for client in self.watchers.get(key).into_iter().flatten() {
            let touch = self.clients.get_mut(client).and_then(|window| window.keys.get_mut(key));
            if let Some(touch) = touch.filter(|touch| cause > touch.cause) {
                *touch = Touch { cause, writer: writer.clone(), order: self.clock };
            }
        }
        // Nothing can explain these windows better, so a hot key's later writes skip them.
        if cause == Cause::Write || (cause == Cause::LikelyWrite && !self.has_events) {
            self.watchers.remove(key);
        }
    }

    fn watch(&mut self, command: &Command<'_>) {
        let client: Rc<str> = command.client.into();
        let window = self.clients.entry(client.clone()).or_default();
        window.opened = self.clock;
        for key in command.arguments.clone().skip(1).map(|key| (command.database, Rc::from(key))) {
            if !window.keys.contains_key(&key) {
                (self.watches, self.bytes) = (self.watches + 1, self.bytes + key.1.len());
                window.keys.insert(
                    key.clone(),
                    Touch { cause: Cause::Unattributed, writer: None, order: self.clock },
                );
                self.watchers.entry(key).or_default().insert(client.clone());
            }
        }
        // MONITOR does not show a client leaving, so windows that are never closed pile up.
        while self.watches > MAX_WATCHES || self.bytes > MAX_WATCHED_BYTES {
            let mut by_age: Vec<_> = self
                .clients
                .iter()
                .map(|(client, window)| (window.opened, client.clone()))
                .collect();
            by_age.sort_unstable();
            for (_, client) in &by_age[..by_age.len().div_ceil(2)] {
                self.dropped += u64::from(self.close(client).is_some());
            }
        }
    }

    fn close(&mut self, client: &str) -> Option<Window> {
        let window = self.clients.remove(client)?;
        for key in window.keys.keys() {
            (self.watches, self.bytes) = (self.watches - 1, self.bytes - key.1.len());
            if self
                .watchers
                .get_mut(key)
                .is_some_and(|watchers| watchers.remove(client) && watchers.is_empty())
            {
                self.watchers.remove(key);
            }
        }
        Some(window)
    }
}

fn judge(
    client: &str,
    window: Window,
    has_run: bool,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Option<Exec> {
    let (mut wanted, others): (Vec<_>, Vec<_>) =
        window.keys.into_iter().partition(|(key, _)| is_wanted(&key.1));
    wanted.sort_by(|a, b| (b.1.cause, a.1.order, &a.0).cmp(&(a.1.cause, b.1.order, &b.0)));
    let best = wanted.first()?.clone();
    let is_explained_elsewhere = best.1.cause == Cause::Unattributed
        && others.iter().any(|(_, touch)| touch.cause != Cause::Unattributed);
    let conflict = (!has_run && !is_explained_elsewhere).then_some(best);
    Some(Exec {
        client: client.to_owned(),
        keys: wanted.into_iter().map(|(key, _)| key).collect(),
        conflict,
    })
}
