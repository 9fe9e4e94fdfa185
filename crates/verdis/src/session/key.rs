//! A session's key on the server: its numbers, its lifetime, and the calls that use it.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::item::{Item, each_key};
use super::{Rules, shape};
use crate::connection::Request;
use crate::receipt::{Script, Steps, millis};
use crate::resp::Reply;
use crate::topology::stored_key;
use crate::verdict::Class;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(include_str!("../receipt/user_script.lua"), include_str!("session.lua")))
});

/// The most calls without an answer. Each has a field for its replies, which bounds the key's size.
pub(super) const FIELDS: usize = 16;
const FIELD_NAMES: [&str; FIELDS] =
    ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15"];
/// Replies of more than this are removed once they are no longer needed. Shorter ones wait to be overwritten.
const LONG_REPLIES: usize = 4096;

#[derive(Debug)]
pub(super) struct SessionKey {
    name: Vec<u8>,
    lifetime: Duration,
    /// When the last call that is known to have renewed its lifetime left.
    renewed: Instant,
    /// The number of the last call that is known to have applied. `last_sent` is the number that the
    /// next call names as its predecessor, and `last_number` the highest that was given out.
    position: u64,
    last_sent: u64,
    last_number: u64,
    /// A bit per field.
    fields_in_use: u16,
    long_fields: u16,
    needs_replica: bool,
}

/// A call's identity. It keeps it however often it is sent, and no other call ever has its number.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallId {
    number: u64,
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    clear: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    db: Option<i64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    resp3: bool,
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
        (id, slot): (u128, u16),
        given_up: Option<&Self>,
        now: Instant,
        request: &mut Request,
    ) -> Self {
        let prefix = [&rules.prefix, "session:"].concat();
        let name =
            stored_key(&prefix, rules.is_cluster.then_some(slot), format!("{id:032x}").as_bytes());
        // The key must outlast every retry of a call that is sent at half its lifetime.
        let lifetime = (rules.retry.longest().saturating_mul(4))
            .clamp(Duration::from_secs(300), Duration::from_secs(86_400));
        let header =
            Header { mode: "open", ttl: Some(millis(lifetime).to_string()), ..Header::default() };
        let keys: Vec<_> = [&name].into_iter().chain(given_up.map(|old| &old.name)).collect();
        header.steps.encode(SCRIPT.invocation(false), &keys, &header, request);
        let (position, last_sent, last_number, fields_in_use, long_fields, needs_replica) =
            Default::default();
        Self {
            name,
            lifetime,
            renewed: now,
            position,
            last_sent,
            last_number,
            fields_in_use,
            long_fields,
            needs_replica,
        }
    }

    /// Writes a command that changes the key and nothing about it that matters.
    pub(super) fn touch(&self, request: &mut Request) {
        request.push([
            b"PEXPIRE".as_slice(),
            &self.name,
            millis(self.lifetime).to_string().as_bytes(),
        ]);
    }

    pub(super) fn opened(&mut self, needs_replica: bool) {
        self.needs_replica = needs_replica;
    }

    /// Whether it could expire while a new call is still being retried.
    pub(super) fn is_old(&self, now: Instant) -> bool {
        self.fields_in_use == 0 && now.saturating_duration_since(self.renewed) > self.lifetime / 2
    }

    /// `None` while every field is in use.
    pub(super) fn new_call(&mut self) -> Option<CallId> {
        let field = (self.fields_in_use.trailing_ones() as usize..FIELDS).next()?;
        self.fields_in_use |= 1 << field;
        self.last_number += 1;
        Some(CallId {
            number: self.last_number,
            field,
            looks: false,
            was_sent: false,
            renews: None,
        })
    }

    /// `reply_bytes` is `None` if it did not apply, and never will.
    pub(super) fn end_call(&mut self, call: CallId, reply_bytes: Option<usize>) {
        self.fields_in_use &= !(1 << call.field);
        let Some(bytes) = reply_bytes else { return };
        self.position = call.number;
        self.renewed = call.renews.unwrap_or(self.renewed);
        self.long_fields |= u16::from(bytes > LONG_REPLIES) << call.field;
    }

    /// The next call sent follows the last that applied. A failover can take that back to `position`.
    pub(super) fn rewind(&mut self, position: Option<u64>) {
        self.position = position.unwrap_or(self.position);
        self.last_sent = self.position;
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
        header.ttl = call.renews.map(|_| millis(self.lifetime).to_string());
        let stale = std::mem::take(&mut self.long_fields) & !self.fields_in_use;
        header.clear.extend(
            (0..FIELDS).filter(|field| stale >> field & 1 == 1).map(|field| FIELD_NAMES[field]),
        );
        let (mut keys, mut last_removes_key) = (vec![self.name.as_slice()], false);
        for item in items {
            header.mode = "session";
            item.block.filter(|&len| len > 0).inspect(|&len| header.steps.group(len));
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
        header.steps.min_replicas = self.needs_replica.then_some(1);
        header.steps.scripts |= !header.in_resp3.is_empty();
        if header.steps.scripts {
            (header.db, header.resp3) = (Some(dialect.database), dialect.is_resp3);
        }
        header.steps.encode(SCRIPT.invocation(dialect.is_script_loaded), &keys, &header, request);
    }
}

/// What the script answered.
pub(super) enum SessionAnswer<'a> {
    Opened {
        needs_replica: bool,
    },
    /// The call has applied, just now or earlier, and these are its replies.
    Applied {
        replies: crate::resp::Frames<'a>,
        is_earlier: bool,
    },
    /// A fence has taken the call's number.
    Void,
    /// The call does not follow this position, so it changed nothing.
    Gap(u64),
    Gone,
    /// A look found that the call has not applied so far.
    Absent,
    /// This copy changed nothing, for the reason in this error line.
    Refused(&'a [u8]),
    /// It may have applied, and there are no replies to show for it.
    Obscure,
}

impl<'a> SessionAnswer<'a> {
    pub(super) fn parse(reply: Reply<'a>) -> Self {
        if let Some(line) = reply.as_error() {
            let is_early = crate::verdict::Failure::of_own_step(line).precedes_execution();
            return if is_early { Self::Refused(line) } else { Self::Obscure };
        }
        let mut parts = reply.elements();
        match parts.next().and_then(Reply::as_bytes).unwrap_or_default() {
            status @ (b"ran" | b"found") => {
                Self::Applied { replies: parts, is_earlier: status == b"found" }
            }
            b"opened" => {
                Self::Opened { needs_replica: parts.next().and_then(Reply::as_int) == Some(1) }
            }
            b"void" => Self::Void,
            b"absent" => Self::Absent,
            b"gone" => Self::Gone,
            b"gap" => parts
                .next()
                .and_then(|text| text.as_str()?.parse().ok())
                .map_or(Self::Obscure, Self::Gap),
            b"refused" => {
                parts.next().and_then(Reply::as_bytes).map_or(Self::Obscure, Self::Refused)
            }
            _ => Self::Obscure,
        }
    }
}
