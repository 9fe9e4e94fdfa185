//! Guards the writes that a script cannot hold, such as FCALL, or only at great cost, such as a large SET.
//!
//! They go in a MULTI beside a write of the session's position, under a WATCH of the session's key. The
//! server must have confirmed that WATCH before they leave. After a cut they are not sent again. A fence
//! goes instead, which breaks the WATCH of a late copy and tells whether they have applied. Nothing can keep
//! their replies, so a lost one stays lost, except for a SET's OK.

use std::sync::Arc;
use std::time::Instant;

use super::item::{Item, SendMode, is_flush};
use super::queue::Session;
use super::queued::{ExpectedReply, ItemEnd, RequestForm, RewindReason, WatchState};
use super::{Rules, shape};
use crate::connection::Request;
use crate::resp::{Arguments, Frames, Reply, encode_header, integer, uppercase};
use crate::verdict::{Class, Nature, State};

/// From this size on, Lua's copies of a value cost the server more than a MULTI does.
const LARGE_VALUE_BYTES: usize = 32 << 10;

/// The connection's WATCH of a session key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum KeyWatch {
    #[default]
    None,
    On(Arc<[u8]>),
    /// It is of no use, and would break the caller's next block.
    Stale,
    /// As `Stale`, after the server has refused MULTI or WATCH for a reason that lasts.
    Denied,
}

impl KeyWatch {
    pub(super) fn spoil(&mut self) {
        if *self != Self::None {
            *self = Self::Stale;
        }
    }

    /// The server has answered a step in setting it with this error line.
    pub(super) fn refused(&mut self, line: &[u8]) {
        let reason = line.strip_prefix(shape::DISCARDED_BECAUSE).unwrap_or(line);
        *self = if State::of(reason).is_some() { Self::Stale } else { Self::Denied };
    }
}

impl<T> Session<T> {
    /// Whether the first item waits for a connection that no one else uses.
    pub(crate) fn wants_own_connection(&self) -> bool {
        let is_first_copy = self.requests.front().is_none_or(|queued| !queued.is_in_doubt);
        is_first_copy && self.items.front().is_some_and(|item| item.in_multi)
    }

    /// The driver has changed the connection while no reply is due. Returns whether the last one is left
    /// without a WATCH.
    pub(crate) fn use_connection(&mut self, is_own: bool) -> bool {
        self.has_own_connection = is_own;
        std::mem::take(&mut self.key_watch) == KeyWatch::None
    }

    /// Marks the first items, if they are to go in a MULTI. Nothing may be packed.
    pub(super) fn choose_multi(&mut self, max_commands: usize) {
        if self.watch != WatchState::None || !self.setbacks.allows_multi() {
            return;
        }
        let (is_only, slot, mut commands) = (self.items.len() == 1, self.items[0].slot, 0);
        for (place, item) in self.items.iter_mut().enumerate() {
            let is_wanted = match item.way {
                SendMode::Unguarded => fits_multi(item, &self.rules),
                // To the server, a script is another client. So NOLOOP would not hold for its writes.
                SendMode::Guarded if self.hides_own_writes => !item.is_read_in_call,
                SendMode::Guarded => {
                    is_only && item.block.is_none() && item.commands().all(|one| is_large_set(&one))
                }
                _ => false,
            };
            commands += item.block.unwrap_or(1);
            let joins = item.slot == slot && !item.is_asking && commands <= max_commands;
            if !is_wanted
                || !item.may_use_multi
                || item.is_watched
                || item.caching.is_some()
                || (place > 0 && !joins)
            {
                return;
            }
            item.fits_script = item.way == SendMode::Guarded;
            item.way = SendMode::Guarded;
            item.in_multi = true;
            if item.is_asking {
                return;
            }
        }
    }

    /// The first request cannot go in a MULTI after all. It must not be in doubt, nor on the wire.
    pub(crate) fn leave_multi(&mut self) {
        if let Some(queued) = self.requests.pop_front() {
            let key = self.keys.get_mut(&(self.dialect.database, self.items[0].slot));
            if let (RequestForm::Call(Some(call)), Some(key)) = (queued.form, key) {
                key.end_call(call, None);
                key.rewind();
            }
            self.packed -= queued.items;
        }
        for item in self.items.iter_mut().take_while(|item| item.in_multi) {
            item.way = if item.fits_script { SendMode::Guarded } else { SendMode::Unguarded };
            item.in_multi = false;
            item.may_use_multi = false;
        }
    }

    /// Watches the first item's key, and makes sure that it stands where it should. An empty block goes
    /// first, since the commands behind a MULTI that the ACL denies would run unguarded.
    pub(super) fn watch_key(&mut self, request: &mut Request) {
        let (slot, is_asking) = (self.items[0].slot, self.is_asking(0));
        let Some(key) = self.keys.get(&(self.dialect.database, slot)) else { return };
        let name = key.name().clone();
        for word in ["MULTI", "EXEC"] {
            request.push([word]);
            self.due.push_back(ExpectedReply::KeyWatch);
        }
        self.ask_if(is_asking, request);
        self.send_watch(name, request);
        self.look(slot, is_asking, request);
    }

    pub(super) fn send_watch(&mut self, key: Arc<[u8]>, request: &mut Request) {
        request.push([b"WATCH", &key[..]]);
        self.due.push_back(ExpectedReply::KeyWatch);
        self.key_watch = KeyWatch::On(key);
    }

    /// Takes the replies from MULTI to EXEC.
    pub(super) fn multi_replied(
        &mut self,
        frames: &[u8],
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let mut all = Frames::new(frames);
        let (multi, exec) = (all.next()?, all.clone().last()?);
        // If the ACL has just begun to deny MULTI, the commands have run by themselves.
        let mut replies = if multi.is_status("OK") { exec.elements() } else { all.clone() };
        if multi.is_status("OK") && !exec.is_array() {
            self.key_watch.spoil();
            if exec.is_nil() {
                return Some(RewindReason::Recovered);
            }
            let mut lines = all.filter_map(Reply::as_error);
            if let Some(busy) = lines.clone().find(|line| State::of(line) == Some(State::Busy)) {
                return self.refused(busy, false, now);
            }
            // Sent as they are, the commands get the server's own words.
            let setback = lines.find_map(|line| self.ride_out(line, false, now));
            return setback.or(Some(RewindReason::NoMulti));
        }
        let items = self.items.range(..self.requests.front()?.items);
        let commands = items.map(|item| item.block.unwrap_or(1)).sum();
        let is_recorded = replies.clone().nth(commands).and_then(Reply::as_int).is_some();
        let place = (self.dialect.database, self.items[0].slot);
        let mut out = Vec::new();
        self.end_request(is_recorded.then_some(1), |item| {
            out.clear();
            if let Some(commands) = item.block {
                shape::queued(commands, &mut out);
                encode_header(&mut out, b'*', commands);
            }
            for _ in 0..item.block.unwrap_or(1) {
                out.extend_from_slice(replies.next().map_or(shape::REPLY_LOST, Reply::raw));
            }
            done(item.tag, item.attempts, ItemEnd::Replied(&out));
        });
        if let Some(key) = self.keys.get_mut(&place) {
            key.rewind();
            self.wait.call_applied(key, false);
        }
        self.wait.caller_wrote(is_recorded);
        self.setbacks.call_applied();
        self.made_progress();
        None
    }
}

/// Whether it writes data, and does in a MULTI just what it does outside.
fn fits_multi<T>(item: &Item<T>, rules: &Rules) -> bool {
    let fits = |command: Arguments<'_>| {
        let Some(traits) = rules.traits(&command) else { return false };
        let name = command.get(0).unwrap_or_default();
        match Class::of(command.clone()).nature {
            Nature::Script => true,
            Nature::Refused | Nature::Scripting => false,
            _ if traits.is_from_module && !traits.runs_in_scripts => false,
            _ if is_flush(&command) || name.eq_ignore_ascii_case(b"MIGRATE") => false,
            _ if name.eq_ignore_ascii_case(b"FUNCTION") => false,
            _ => {
                traits.writes
                    || item.block.is_some() && (traits.only_reads || traits.runs_in_scripts)
            }
        }
    };
    item.block_time.is_zero()
        && (item.has_slot || !rules.is_cluster)
        && item.writes_data(rules)
        && item.commands().all(fits)
}

/// Whether it stores a large value and can only answer OK.
pub(super) fn is_large_set(command: &Arguments<'_>) -> bool {
    if command.encoded().len() < LARGE_VALUE_BYTES {
        return false;
    }
    let is_time =
        |place| command.get(place).and_then(integer).is_some_and(|n| 0 < n && n < 1 << 48);
    let mut buffer = [0; 48];
    let option = uppercase(command.get(3).unwrap_or_default(), &mut buffer);
    match (uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]), command.len(), option) {
        (b"SET", 3, _) | (b"SET", 4, b"KEEPTTL") => true,
        (b"SET", 5, b"EX" | b"PX" | b"EXAT" | b"PXAT") => is_time(4),
        (b"SETEX" | b"PSETEX", 4, _) => is_time(2),
        (b"MSET", len, _) => len % 2 == 1,
        _ => false,
    }
}
