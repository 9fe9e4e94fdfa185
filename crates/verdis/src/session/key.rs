//! A session's key on the server: its numbers, its lifetime, and the calls that use it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::item::{Item, each_key};
use super::script_answer::ServerRun;
use super::{Rules, shape};
use crate::connection::Request;
use crate::receipt::{Script, Steps, index_key, millis};
use crate::topology::stored_key;
use crate::verdict::Class;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("../receipt/lifetime.lua"),
        include_str!("../receipt/user_script.lua"),
        include_str!("session.lua"),
    ))
});

/// The most calls without an answer. Each has a field for its replies, which bounds the key's size.
pub(super) const FIELDS: usize = 16;
const FIELD_NAMES: [&str; FIELDS] =
    ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15"];
/// Replies of more than this are removed once they are no longer needed. Shorter ones wait to be overwritten.
const LONG_REPLIES: usize = 4096;

/// How many refused calls are remembered, to leave their writes out of a count of lost ones.
const MAX_SKIPPED: usize = 64;

/// How a key without a TTL of its own expires. See `lifetime.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Expiry {
    Fields,
    Index,
}

#[derive(Debug)]
pub(super) struct SessionKey {
    name: Arc<[u8]>,
    expiry: Option<Expiry>,
    index: Arc<str>,
    /// Its database and slot.
    place: (i64, u16),
    lifetime: Duration,
    opened: Instant,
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
    /// The run of the server that made it, if INFO is allowed.
    run_id: Option<Arc<[u8]>>,
}

/// One call of a key. Any connection can ask the server about it, also after its session has ended.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    pub(super) key: Arc<[u8]>,
    expiry: Option<Expiry>,
    index: Arc<str>,
    pub(super) place: (i64, u16),
    pub(super) number: u64,
    field: usize,
    lifetime: Duration,
    opened: Instant,
    /// From then on, the key may have expired.
    pub(super) expires: Instant,
    run_id: Option<Arc<[u8]>>,
}

impl Mark {
    /// Writes a call that asks whether the server has this call, and makes a WAIT after it cover it.
    pub(super) fn check(&self, dialect: CallEncoding, request: &mut Request) {
        self.ask("check", dialect, request);
    }

    /// Writes a call that closes the key, and gives this call's replies if it has applied.
    pub(super) fn settle(&self, dialect: CallEncoding, request: &mut Request) {
        self.ask("settle", dialect, request);
    }

    fn ask(&self, mode: &'static str, dialect: CallEncoding, request: &mut Request) {
        let header = Header {
            mode,
            number: &self.number.to_string(),
            field: FIELD_NAMES[self.field],
            ttl: Some(millis(self.lifetime).to_string()),
            way: self.expiry,
            index: &self.index,
            db: Some(self.place.0).filter(|&database| database != dialect.database),
            ..Header::default()
        };
        header.steps.encode(SCRIPT.invocation(false), &[&self.key], &header, request);
    }

    /// Whether the server has restarted without the key, so that nothing which a call with this key
    /// did is left.
    pub(super) fn is_wiped(&self, server: Option<ServerRun<'_>>, now: Instant) -> bool {
        let age = now.saturating_duration_since(self.opened).as_secs();
        let (Some(server), Some(run_id)) = (server, &self.run_id) else { return false };
        // Data that was loaded can hold the call's writes without its key, if that has expired.
        let is_proof = server.started_empty || now < self.expires;
        is_proof && server.run_id != &run_id[..] && server.uptime_seconds <= age + 1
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
    /// When its first copy left, if it renews the key's lifetime.
    renews: Option<Instant>,
}

/// How calls are written for the present connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallEncoding {
    pub(super) database: i64,
    pub(super) is_resp3: bool,
    pub(super) declares_keys: bool,
    pub(super) is_script_loaded: bool,
}

#[derive(Default, Serialize)]
struct Header<'a> {
    mode: &'static str,
    #[serde(skip_serializing_if = "str::is_empty")]
    previous: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    number: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    field: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    way: Option<Expiry>,
    #[serde(skip_serializing_if = "str::is_empty")]
    index: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    clear: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    db: Option<i64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    resp3: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    gated: bool,
    /// The steps, counted from 1, whose commands must answer in RESP3.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    in_resp3: BTreeMap<usize, bool>,
    #[serde(flatten)]
    steps: Steps<'a>,
}

impl SessionKey {
    /// Names a new key, and writes the call that makes it. `given_up` is a key that it replaces.
    pub(super) fn open(
        rules: &Rules,
        id: u128,
        place: (i64, u16),
        given_up: Option<&Self>,
        now: Instant,
        request: &mut Request,
    ) -> Self {
        let prefix = [&rules.prefix, "session:"].concat();
        let slot = rules.is_cluster.then_some(place.1);
        let name: Arc<[u8]> = stored_key(&prefix, slot, format!("{id:032x}").as_bytes()).into();
        let lifetime = rules.key_lifetime();
        let index: Arc<str> = index_key(&rules.prefix, slot).into();
        let ttl = Some(millis(lifetime).to_string());
        let header = Header { mode: "open", ttl, index: &index, ..Header::default() };
        let keys: Vec<_> = [&name].into_iter().chain(given_up.map(|old| &old.name)).collect();
        header.steps.encode(SCRIPT.invocation(false), &keys, &header, request);
        Self {
            name,
            expiry: None,
            index,
            place,
            lifetime,
            opened: now,
            renewed: now,
            position: 0,
            last_sent: 0,
            last_number: 0,
            skipped: VecDeque::new(),
            fields_in_use: 0,
            long_fields: 0,
            is_gated: false,
            run_id: None,
        }
    }

    pub(super) fn opened(&mut self, is_gated: bool, run_id: Option<&[u8]>, expiry: Option<Expiry>) {
        self.expiry = expiry;
        self.is_gated = is_gated;
        self.run_id = run_id.map(Arc::from);
    }

    pub(super) fn name(&self) -> &[u8] {
        &self.name
    }

    /// The command that must come before each call, if any.
    pub(super) fn gate(&self) -> Option<[&[u8]; 3]> {
        self.is_gated.then_some([b"HDEL", &self.name, b"gate"])
    }

    pub(super) fn mark_of(&self, call: CallId) -> Mark {
        Mark { number: call.number, field: call.field, ..self.last_applied() }
    }

    /// Its number is 0 if no call has applied.
    pub(super) fn last_applied(&self) -> Mark {
        Mark {
            key: self.name.clone(),
            expiry: self.expiry,
            index: self.index.clone(),
            place: self.place,
            number: self.position,
            field: 0,
            lifetime: self.lifetime,
            opened: self.opened,
            expires: self.renewed + self.lifetime,
            run_id: self.run_id.clone(),
        }
    }

    /// Whether it could expire while a new call is still being retried.
    pub(super) fn is_old(&self, now: Instant) -> bool {
        self.fields_in_use == 0 && now.saturating_duration_since(self.renewed) > self.lifetime / 2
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
        }
        self.position = position;
        self.rewind();
        span.saturating_sub(skipped)
    }

    /// Writes a call of `items`. With none, it is a fence or a look.
    pub(super) fn encode<'a, T: 'a>(
        &mut self,
        call: &mut CallId,
        items: impl Iterator<Item = &'a Item<T>>,
        (rules, dialect): (&Rules, CallEncoding),
        now: Instant,
        request: &mut Request,
    ) {
        let (mut previous, mut number) = (itoa::Buffer::new(), itoa::Buffer::new());
        let mut header = Header {
            mode: if call.looks { "look" } else { "fence" },
            previous: previous.format(std::mem::replace(&mut self.last_sent, call.number)),
            number: number.format(call.number),
            field: FIELD_NAMES[call.field],
            ..Header::default()
        };
        // Either every copy of a call renews the key or none does, since any of them may be the one to apply.
        if !std::mem::replace(&mut call.was_sent, true)
            && now.saturating_duration_since(self.renewed) > self.lifetime / 16
        {
            call.renews = Some(now);
        }
        if call.renews.is_some() || self.expiry == Some(Expiry::Fields) {
            header.ttl = Some(millis(self.lifetime).to_string());
            header.way = self.expiry;
        }
        if header.way == Some(Expiry::Index) {
            header.index = &self.index;
        }
        let stale = std::mem::take(&mut self.long_fields) & !self.fields_in_use;
        header.clear.extend(
            (0..FIELDS).filter(|field| stale >> field & 1 == 1).map(|field| FIELD_NAMES[field]),
        );
        let (mut keys, mut last_removes_key) = (vec![&self.name[..]], false);
        for item in items {
            header.mode = "session";
            if let Some(len @ 1..) = item.block {
                header.steps.group(len);
            }
            for command in item.commands() {
                header.steps.command(&command);
                if dialect.is_resp3 && shape::needs_resp3(&command, rules) {
                    header.in_resp3.insert(header.steps.sizes.len(), true);
                }
                if rules.is_cluster {
                    header.steps.removes_keys |= last_removes_key || !dialect.declares_keys;
                    last_removes_key = Class::can_remove_key(command.clone());
                }
                if dialect.declares_keys {
                    each_key(&command, rules, |key| {
                        keys.extend(Some(key).filter(|key| keys.last() != Some(key)))
                    });
                }
            }
        }
        header.gated = self.is_gated;
        header.steps.scripts |= !header.in_resp3.is_empty();
        if header.steps.scripts {
            header.db = Some(dialect.database);
            header.resp3 = dialect.is_resp3;
        }
        header.steps.encode(SCRIPT.invocation(dialect.is_script_loaded), &keys, &header, request);
    }
}

#[cfg(test)]
mod tests {
    /// A client that has not logged in must get NOAUTH. For a longer argument the server hangs up instead.
    #[test]
    fn the_script_is_short_enough_for_a_connection_that_has_not_logged_in() {
        assert!(super::SCRIPT.body.len() <= 16_384, "{}", super::SCRIPT.body.len());
    }
}
