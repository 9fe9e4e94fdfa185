//! Tells waiting pops when their keys have elements, over one connection with client tracking.
//!
//! Asking for a key's length has the server report its next change. For each element the watcher ends the
//! wait of one pop, the one that has waited longest. So a push does not wake all of them.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::connection::{Request, lock};
use crate::resp::Reply;

/// A pop that was woken gets this long to take its element, before the next one is woken for it.
const TURN: Duration = Duration::from_millis(50);
/// While others keep taking a key's elements first, it is looked at less and less often.
const LONGEST_PAUSE: Duration = Duration::from_millis(64);
const EMPTY_LOOKS_WITHOUT_PAUSE: u32 = 3;
/// A connection that is not blocked after so many tries, with doubling pauses, is not going to be.
const MAX_MISSES: u32 = 9;

/// A connection, as the server knows it.
#[derive(Clone, Debug)]
pub(in crate::session) struct Waiter {
    id: i64,
    /// The server's own address. Another server could have another client with this id.
    server: String,
    /// How many times the watcher may have ended a wait of it, and it has not seen that yet.
    wakes: Arc<AtomicU32>,
}

impl Waiter {
    /// Reads the reply to CLIENT INFO.
    pub(in crate::session) fn parse(info: Reply<'_>) -> Option<Self> {
        let field = |name| info.as_str()?.split(' ').find_map(|part| part.strip_prefix(name));
        let (id, server) = (field("id=")?.parse().ok()?, field("laddr=")?.to_owned());
        Some(Self { id, server, wakes: Arc::default() })
    }

    /// Whether the watcher has tried to end a wait, and may still.
    pub(in crate::session) fn is_being_woken(&self) -> bool {
        self.wakes.load(Relaxed) > 0
    }

    /// Call it when a wait has been unblocked. Returns whether the watcher did that.
    pub(in crate::session) fn was_woken(&self) -> bool {
        self.wakes.fetch_update(Relaxed, Relaxed, |wakes| wakes.checked_sub(1)).is_ok()
    }
}

/// One wait's place in the queues of its keys. Keep it until the take after that wait has ended.
#[derive(Debug)]
pub(in crate::session) struct Ticket {
    watcher: Arc<Watcher>,
    number: u64,
    /// In a forked child, the watcher's lock may be held by a thread that is not there.
    process: forkguard::Guard,
}

#[derive(Debug)]
struct Wait {
    waiter: Waiter,
    keys: Vec<Name>,
    /// No take has shown it yet that its keys have the right type.
    checks_type: bool,
    woken_at: Option<Instant>,
    misses: u32,
}

/// A key, and the command that gives its length.
type Name = (Bytes, &'static str);

#[derive(Debug, Default)]
struct Key {
    /// Oldest first.
    tickets: VecDeque<u64>,
    /// The server has said that it is empty, and has not reported a change since.
    is_empty: bool,
    is_asked_for: bool,
    needs_look: bool,
    not_before: Option<Instant>,
    empty_looks: u32,
}

#[derive(Debug)]
enum Due {
    Length(Name),
    Unblock(u64, Waiter),
    Ping,
}

/// Shared by all pops with the same server, login and database.
#[derive(Debug, Default)]
pub struct Watcher(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The server's own address, while there is a connection.
    server: Option<String>,
    /// The last attempt to connect has failed, or was denied a command.
    has_failed: bool,
    waits: HashMap<u64, Wait>,
    last_number: u64,
    keys: HashMap<Name, Key>,
    unblocks: Request,
    due: VecDeque<Due>,
    driver: Option<Waker>,
    has_news: bool,
}

impl Watcher {
    /// `None` if it cannot wake this waiter.
    pub(in crate::session) fn watch(
        self: &Arc<Self>,
        waiter: &Waiter,
        keys: Vec<Name>,
        checks_type: bool,
    ) -> Option<Ticket> {
        let state = &mut *lock(&self.0);
        if state.has_failed || state.server.as_ref().is_some_and(|own| *own != waiter.server) {
            return None;
        }
        state.last_number += 1;
        let number = state.last_number;
        // The driver keeps an idle connection alive only while there are waits.
        let mut has_news = state.waits.is_empty() && state.server.is_none();
        for name in &keys {
            let key = state.keys.entry(name.clone()).or_default();
            key.tickets.push_back(number);
            key.needs_look |= !key.is_empty;
            has_news |= key.needs_look;
        }
        let wait = Wait { waiter: waiter.clone(), keys, checks_type, woken_at: None, misses: 0 };
        state.waits.insert(number, wait);
        if has_news {
            state.tell_driver();
        }
        Some(Ticket { watcher: self.clone(), number, process: forkguard::new() })
    }

    /// Whether it has a connection. Until then a wait should be short, in case it gets none.
    pub(crate) fn is_connected(&self) -> bool {
        lock(&self.0).server.is_some()
    }

    pub(crate) fn has_waits(&self) -> bool {
        !lock(&self.0).waits.is_empty()
    }

    /// Ready when a pop has changed something, so that [`output`](Self::output) may have more.
    pub(crate) fn poll_news(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut state = lock(&self.0);
        state.driver = Some(context.waker().clone());
        if std::mem::take(&mut state.has_news) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The commands that end the setup of a connection, which speaks RESP3.
    pub(crate) fn greet(request: &mut Request) {
        request.push(["CLIENT", "TRACKING", "ON"]);
        // No client has this id, so it only tests the right.
        request.push(["CLIENT", "UNBLOCK", "0"]);
        request.push(["CLIENT", "INFO"]);
    }

    /// Takes the reply to the last command of the greeting. False if it is of no use.
    pub(crate) fn connected(&self, info: Reply<'_>) -> bool {
        let state = &mut *lock(&self.0);
        state.server = Waiter::parse(info).map(|own| own.server);
        state.has_failed = false;
        state.server.is_some()
    }

    /// The connection has ended. If it `has_failed`, pops poll until there is a new one.
    pub(crate) fn lost(&self, has_failed: bool) {
        let state = &mut *lock(&self.0);
        (state.server, state.unblocks, state.due) = Default::default();
        state.has_failed = has_failed;
        state.keys.retain(|_, key| !key.tickets.is_empty());
        for key in state.keys.values_mut() {
            *key = Key {
                tickets: std::mem::take(&mut key.tickets),
                needs_look: true,
                ..Key::default()
            };
        }
    }

    /// Appends what to send now, and returns when to ask again.
    pub(crate) fn output(&self, now: Instant, request: &mut Request) -> Option<Instant> {
        let state = &mut *lock(&self.0);
        let unblocks = std::mem::take(&mut state.unblocks);
        request.push_encoded(&unblocks.wire, unblocks.commands);
        let mut next = None::<Instant>;
        for (name, key) in
            state.keys.iter_mut().filter(|(_, key)| key.needs_look && !key.is_asked_for)
        {
            match key.not_before.filter(|moment| now < *moment) {
                _ if key.tickets.is_empty() => {}
                Some(moment) => next = Some(next.map_or(moment, |next| next.min(moment))),
                None => {
                    (key.needs_look, key.is_asked_for) = (false, true);
                    request.push([name.1.as_bytes(), &name.0]);
                    state.due.push_back(Due::Length(name.clone()));
                }
            }
        }
        next
    }

    /// Appends a PING, and forgets the keys that nobody waits for.
    pub(crate) fn ping(&self, request: &mut Request) {
        let state = &mut *lock(&self.0);
        state.keys.retain(|_, key| !key.tickets.is_empty() || key.is_asked_for);
        if state.unblocks.commands == 0 {
            request.push(["PING"]);
            state.due.push_back(Due::Ping);
        }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !lock(&self.0).due.is_empty()
    }

    /// Takes the server's next frame. False if the server has denied a command.
    pub(crate) fn frame(&self, frame: Reply<'_>, now: Instant) -> bool {
        let state = &mut *lock(&self.0);
        if frame.raw().starts_with(b">") {
            state.changed(frame.elements().nth(1));
            return true;
        }
        let is_wrong_type = frame.as_error().is_some_and(|line| line.starts_with(b"WRONGTYPE"));
        match state.due.pop_front() {
            _ if frame.as_error().is_some_and(|line| line.starts_with(b"NO")) => return false,
            Some(Due::Length(name)) if is_wrong_type => state.has_wrong_type(&name, now),
            // Another error, such as a redirect, is one that the pops must see for themselves.
            Some(Due::Length(name)) => {
                state.has_length(&name, frame.as_int().unwrap_or(i64::MAX), now)
            }
            Some(Due::Unblock(number, waiter)) if frame.as_int() != Some(1) => {
                waiter.was_woken();
                state.missed(number, now);
            }
            Some(Due::Unblock(..) | Due::Ping) | None => {}
        }
        true
    }
}

impl State {
    fn tell_driver(&mut self) {
        self.has_news = true;
        self.driver.take().into_iter().for_each(Waker::wake);
    }

    /// `names` is nil after a flush.
    fn changed(&mut self, names: Option<Reply<'_>>) {
        let is_named = |name: &[u8]| {
            names.is_none_or(|names| {
                names.is_nil() || names.elements().any(|one| one.as_bytes() == Some(name))
            })
        };
        // The answer to a look that is on its way is newer than this.
        for (_, key) in
            self.keys.iter_mut().filter(|(name, key)| !key.is_asked_for && is_named(&name.0))
        {
            (key.is_empty, key.needs_look) = (false, true);
        }
    }

    fn has_length(&mut self, name: &Name, length: i64, now: Instant) {
        let Some(key) = self.keys.get_mut(name) else { return };
        (key.is_asked_for, key.is_empty, key.needs_look) = (false, length == 0, length > 0);
        if length == 0 {
            key.empty_looks = key.empty_looks.saturating_add(1);
            let doublings = key.empty_looks.checked_sub(EMPTY_LOOKS_WITHOUT_PAUSE + 1);
            key.not_before = doublings
                .map(|times| now + LONGEST_PAUSE.min(Duration::from_millis(1 << times.min(8))));
            return;
        }
        (key.empty_looks, key.not_before) = (0, Some(now + TURN));
        let has_turn = |number: &&u64| {
            self.waits
                .get(number)
                .is_some_and(|wait| wait.woken_at.is_none_or(|moment| now < moment + TURN))
        };
        let first =
            key.tickets.iter().filter(has_turn).take(length.try_into().unwrap_or(usize::MAX));
        first.copied().collect::<Vec<_>>().into_iter().for_each(|number| self.wake(number, now));
    }

    fn has_wrong_type(&mut self, name: &Name, now: Instant) {
        let Some(key) = self.keys.get_mut(name) else { return };
        key.is_asked_for = false;
        let checks = |number: &u64| self.waits.get(number).is_some_and(|wait| wait.checks_type);
        let numbers: Vec<_> = key.tickets.iter().copied().filter(checks).collect();
        numbers.into_iter().for_each(|number| self.wake(number, now));
    }

    fn wake(&mut self, number: u64, now: Instant) {
        let Some(wait) = self.waits.get_mut(&number).filter(|wait| wait.woken_at.is_none()) else {
            return;
        };
        wait.woken_at = Some(now);
        if self.server.as_ref() == Some(&wait.waiter.server) {
            wait.waiter.wakes.fetch_add(1, Relaxed);
            self.unblocks.push(["CLIENT", "UNBLOCK", &wait.waiter.id.to_string()]);
            self.due.push_back(Due::Unblock(number, wait.waiter.clone()));
        }
    }

    /// The connection was not blocked: not yet, or no longer.
    fn missed(&mut self, number: u64, now: Instant) {
        let Some(wait) = self.waits.get_mut(&number).filter(|wait| wait.misses < MAX_MISSES) else {
            return;
        };
        wait.woken_at = None;
        wait.misses += 1;
        let pause = Duration::from_micros(250 << wait.misses);
        for name in &wait.keys {
            let Some(key) = self.keys.get_mut(name).filter(|key| !key.is_empty) else { continue };
            // Others go first next time.
            key.tickets.retain(|own| *own != number);
            key.tickets.push_back(number);
            let has_others = key.tickets.len() > 1;
            (key.needs_look, key.not_before) =
                (true, Some(now + if has_others { pause.min(TURN / 50) } else { pause }));
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.process.detected_fork() {
            return;
        }
        let state = &mut *lock(&self.watcher.0);
        let Some(wait) = state.waits.remove(&self.number) else { return };
        let mut has_news = false;
        for name in &wait.keys {
            let Some(key) = state.keys.get_mut(name) else { continue };
            key.tickets.retain(|own| *own != self.number);
            // Its turn is over, so the next may have theirs.
            if wait.woken_at.is_some() && key.needs_look && key.empty_looks == 0 {
                key.not_before = None;
                has_news |= !key.tickets.is_empty();
            }
        }
        if has_news {
            state.tell_driver();
        }
    }
}
