//! A session's key on the server: its numbers, its lifetime, and the calls that use it.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Rules;
use super::call::{CallEncoding, Expiry, Header};
use super::item::Item;
use super::script_answer::ServerRun;
use crate::connection::{Request, lock};
use crate::receipt::{index_key, millis};
use crate::topology::stored_key;

/// The most calls without an answer. Each has a field for its replies, which bounds the key's size.
pub(super) const FIELDS: usize = 16;
const FIELD_NAMES: [&str; FIELDS] =
    ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15"];
/// Replies of more than this are removed once they are no longer needed. Shorter ones wait to be overwritten.
const LONG_REPLIES: usize = 4096;

/// How many refused calls are remembered, to leave their writes out of a count of lost ones.
const MAX_SKIPPED: usize = 64;

/// What stays the same about a key, and what all who have used it must know.
#[derive(Debug)]
struct Identity {
    name: Arc<[u8]>,
    expiry: Option<Expiry>,
    index: String,
    /// Its database and slot.
    place: (i64, u16),
    lifetime: Duration,
    opened: Instant,
    /// The run of the server that made it, if INFO is allowed.
    run_id: Option<Vec<u8>>,
    process: u32,
    /// The numbers of calls that the server has lost. Its position alone does not show them, once later
    /// calls have applied.
    lost: Mutex<Vec<RangeInclusive<u64>>>,
}

#[derive(Debug)]
pub(super) struct SessionKey {
    identity: Arc<Identity>,
    /// When the last call that is known to have renewed its lifetime left.
    renewed: Instant,
    /// The number of the last call that is known to have applied. `last_sent` is the number that the
    /// next call names as its predecessor, and `last_number` the highest that was given out. Each call's
    /// number is higher than the last by its count of writes.
    position: u64,
    last_sent: u64,
    last_number: u64,
    /// The number and count of writes of the latest calls that ran nothing.
    skipped: VecDeque<(u64, u64)>,
    /// A bit per field.
    fields_in_use: u16,
    long_fields: u16,
    /// The server's scripts ignore `min-replicas-to-write`. See `gate` in the script.
    is_gated: bool,
    /// False for a borrowed key, until the server has shown that it still has it. Were it gone, a write
    /// in doubt could never be settled.
    pub(super) is_checked: bool,
}

/// One call of a key. Any connection can ask the server about it, also after its session has ended.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    identity: Arc<Identity>,
    pub(super) number: u64,
    field: usize,
    /// From then on, the key may have expired.
    pub(super) expires: Instant,
}

impl Mark {
    pub(super) fn key(&self) -> &Arc<[u8]> {
        &self.identity.name
    }

    pub(super) fn place(&self) -> (i64, u16) {
        self.identity.place
    }

    pub(super) fn opened(&self) -> Instant {
        self.identity.opened
    }

    /// Whether a session has seen the server without this call, after it had applied.
    pub(super) fn is_lost(&self) -> bool {
        lock(&self.identity.lost).iter().any(|lost| lost.contains(&self.number))
    }

    /// The server is at `position`, short of this call. Returns how many writes that loses, at most.
    pub(super) fn lose_back_to(&self, position: u64) -> u64 {
        lock(&self.identity.lost).push(position + 1..=self.number);
        self.number.saturating_sub(position)
    }

    /// Writes a call that asks whether the server has this call, and makes a WAIT after it cover it.
    pub(super) fn check(&self, dialect: CallEncoding, request: &mut Request) {
        self.ask("check", dialect, request);
    }

    /// Writes a call that closes the key, and gives this call's replies if it has applied.
    pub(super) fn settle(&self, dialect: CallEncoding, request: &mut Request) {
        self.ask("settle", dialect, request);
    }

    fn ask(&self, mode: &'static str, dialect: CallEncoding, request: &mut Request) {
        let Identity { name, expiry, index, place, lifetime, .. } = &*self.identity;
        let header = Header {
            mode,
            number: Some(self.number),
            field: FIELD_NAMES[self.field],
            ttl: Some(millis(*lifetime).to_string()),
            way: *expiry,
            index,
            db: Some(place.0).filter(|&database| database != dialect.database),
            ..Header::default()
        };
        header.encode_empty(&[name], true, request);
    }

    /// Whether the server has restarted without the key, so that nothing which a call with this key
    /// did is left.
    pub(super) fn is_wiped(&self, server: Option<ServerRun<'_>>, now: Instant) -> bool {
        let age = now.saturating_duration_since(self.identity.opened).as_secs();
        let (Some(server), Some(run_id)) = (server, &self.identity.run_id) else { return false };
        // Data that was loaded can hold the call's writes without its key, if that has expired.
        let is_proof = server.started_empty || now < self.expires;
        is_proof && server.run_id != run_id && server.uptime_seconds <= age + 1
    }
}

/// A call's identity. It keeps it however often it is sent, and no other call ever has its number.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallId {
    number: u64,
    writes: u64,
    field: usize,
    /// If set, the next copy has no commands and only asks whether the call has applied. If not set, a
    /// copy without commands is a fence: it uses up the number, so that a late copy cannot apply.
    pub(super) looks: bool,
    was_sent: bool,
    /// Its last copy took the short cut.
    pub(super) is_short: bool,
    /// When its first copy left, if it renews the key's lifetime.
    renews: Option<Instant>,
}

impl SessionKey {
    /// Names a new key.
    pub(super) fn new(rules: &Rules, id: u128, place: (i64, u16), now: Instant) -> Self {
        let prefix = [&rules.prefix, "session:"].concat();
        let slot = rules.is_cluster.then_some(place.1);
        let identity = Identity {
            name: stored_key(&prefix, slot, format!("{id:032x}").as_bytes()).into(),
            expiry: None,
            index: index_key(&rules.prefix, slot),
            place,
            lifetime: rules.key_lifetime(),
            opened: now,
            run_id: None,
            process: std::process::id(),
            lost: Mutex::default(),
        };
        Self {
            identity: Arc::new(identity),
            renewed: now,
            position: 0,
            last_sent: 0,
            last_number: 0,
            skipped: VecDeque::new(),
            fields_in_use: 0,
            long_fields: 0,
            is_gated: false,
            is_checked: true,
        }
    }

    /// Writes the call that makes the key, and closes the one that it replaces.
    pub(super) fn open(&self, given_up: Option<&Mark>, sends_script: bool, request: &mut Request) {
        let Identity { name, index, lifetime, .. } = &*self.identity;
        let ttl = Some(millis(*lifetime).to_string());
        let keys: Vec<_> =
            [name].into_iter().chain(given_up.map(Mark::key)).map(|key| &key[..]).collect();
        Header { mode: "open", ttl, index, ..Header::default() }.encode_empty(
            &keys,
            sends_script,
            request,
        );
    }

    pub(super) fn opened(&mut self, is_gated: bool, run_id: Option<&[u8]>, expiry: Option<Expiry>) {
        self.is_gated = is_gated;
        // No mark of it has been made yet.
        if let Some(identity) = Arc::get_mut(&mut self.identity) {
            identity.expiry = expiry;
            identity.run_id = run_id.map(Vec::from);
        }
    }

    /// Writes a call that asks whether the key stands at the last call that applied.
    pub(super) fn look(&self, sends_script: bool, request: &mut Request) {
        let (previous, number) = (Some(self.position), Some(self.last_number + 1));
        let header = Header { mode: "look", previous, number, field: "0", ..Header::default() };
        header.encode_empty(&[self.name()], sends_script, request);
    }

    pub(super) fn name(&self) -> &Arc<[u8]> {
        &self.identity.name
    }

    pub(super) fn place(&self) -> (i64, u16) {
        self.identity.place
    }

    /// False in a forked child.
    pub(super) fn is_of_this_process(&self) -> bool {
        self.identity.process == std::process::id()
    }

    pub(super) fn has_calls_on_their_way(&self) -> bool {
        self.fields_in_use != 0
    }

    /// The command that must come before each call, if any.
    pub(super) fn gate(&self) -> Option<[&[u8]; 3]> {
        self.is_gated.then_some([b"HDEL", self.name(), b"gate"])
    }

    pub(super) fn mark_of(&self, call: CallId) -> Mark {
        Mark { number: call.number, field: call.field, ..self.last_applied() }
    }

    /// Its number is 0 if no call has applied.
    pub(super) fn last_applied(&self) -> Mark {
        let expires = self.renewed + self.identity.lifetime;
        Mark { identity: self.identity.clone(), number: self.position, field: 0, expires }
    }

    /// Whether it could expire while a new call is still being retried.
    pub(super) fn is_old(&self, now: Instant) -> bool {
        let age = now.saturating_duration_since(self.renewed);
        self.fields_in_use == 0 && age > self.identity.lifetime / 2
    }

    /// `None` while every field is in use.
    pub(super) fn new_call(&mut self, writes: u64) -> Option<CallId> {
        let field = (self.fields_in_use.trailing_ones() as usize..FIELDS).next()?;
        self.fields_in_use |= 1 << field;
        self.last_number += writes.max(1);
        Some(CallId {
            number: self.last_number,
            writes: writes.max(1),
            field,
            looks: false,
            was_sent: false,
            is_short: false,
            renews: None,
        })
    }

    /// `reply_bytes` is `None` if it did not apply and never will, and 0 if it applied without a write.
    pub(super) fn end_call(&mut self, call: CallId, reply_bytes: Option<usize>) {
        self.fields_in_use &= !(1 << call.field);
        if reply_bytes.unwrap_or(0) == 0 {
            if self.skipped.len() == MAX_SKIPPED {
                self.skipped.pop_front();
            }
            self.skipped.push_back((call.number, call.writes));
        }
        let Some(bytes) = reply_bytes else { return };
        self.position = call.number;
        self.renewed = call.renews.unwrap_or(self.renewed);
        self.long_fields |= u16::from(bytes > LONG_REPLIES) << call.field;
    }

    /// The next call sent follows the last that applied.
    pub(super) fn rewind(&mut self) {
        self.last_sent = self.position;
    }

    /// The server is at `position`, as after a failover. Returns how many confirmed writes it lacks.
    pub(super) fn go_back_to(&mut self, position: u64) -> u64 {
        let lost = position + 1..=self.position;
        let skipped = self.skipped.iter().filter(|(number, _)| lost.contains(number));
        let skipped: u64 = skipped.map(|(_, writes)| writes).sum();
        let span = self.position.saturating_sub(position);
        if span > 0 {
            // A second loss must not count these numbers again.
            self.skipped.retain(|(number, _)| !lost.contains(number));
            self.skipped.push_back((self.position, span));
            lock(&self.identity.lost).push(lost);
        }
        self.position = position;
        self.rewind();
        span.saturating_sub(skipped)
    }

    /// Writes a call of `items`. With none, it is a fence or a look.
    pub(super) fn encode<'a, T: 'a>(
        &mut self,
        call: &mut CallId,
        items: impl Iterator<Item = &'a Item<T>> + Clone,
        (rules, dialect): (&Rules, CallEncoding),
        now: Instant,
        request: &mut Request,
    ) {
        let Identity { name, expiry, index, lifetime, .. } = &*self.identity;
        let mut header = Header {
            mode: if call.looks { "look" } else { "fence" },
            previous: Some(std::mem::replace(&mut self.last_sent, call.number)),
            number: Some(call.number),
            field: FIELD_NAMES[call.field],
            gated: self.is_gated,
            is_first_copy: !std::mem::replace(&mut call.was_sent, true),
            ..Header::default()
        };
        // Either every copy of a call renews the key or none does, since any of them may be the one to apply.
        if header.is_first_copy && now.saturating_duration_since(self.renewed) > *lifetime / 16 {
            call.renews = Some(now);
        }
        if call.renews.is_some() || *expiry == Some(Expiry::Fields) {
            header.ttl = Some(millis(*lifetime).to_string());
            header.way = *expiry;
        }
        if header.way == Some(Expiry::Index) {
            header.index = index;
        }
        let stale = std::mem::take(&mut self.long_fields) & !self.fields_in_use;
        header.clear.extend(
            (0..FIELDS).filter(|field| stale >> field & 1 == 1).map(|field| FIELD_NAMES[field]),
        );
        call.is_short = match items.clone().next() {
            Some(_) => header.encode(name, items, (rules, dialect), request),
            None => {
                header.encode_empty(&[name], dialect.sends_script, request);
                false
            }
        };
    }

    /// Writes plain commands that do to the key what the script does, for a call without kept replies.
    pub(super) fn encode_record(&mut self, call: &mut CallId, now: Instant, request: &mut Request) {
        let Identity { name, expiry, lifetime, .. } = &*self.identity;
        let (number, ttl) = (call.number.to_string(), millis(*lifetime).to_string());
        let (number, ttl, field) =
            (number.as_bytes(), ttl.as_bytes(), FIELD_NAMES[call.field].as_bytes());
        // MessagePack of the number as text, and of ["ran"].
        let kept = [&[0xa0 + number.len() as u8][..], number, b"\x91\xa3ran"].concat();
        request.push([b"HSET", &name[..], b"position", number, field, &kept]);
        match expiry {
            None => request.push([b"PEXPIRE", &name[..], ttl]),
            Some(Expiry::Fields) => {
                let fields = [&b"FIELDS"[..], b"3", b"format", b"position", field];
                request.push([&[b"HPEXPIRE", &name[..], ttl][..], &fields].concat());
            }
            Some(Expiry::Index) => {}
        }
        call.renews = call.renews.or(Some(now).filter(|_| *expiry != Some(Expiry::Index)));
        call.was_sent = true;
        self.last_sent = call.number;
    }
}
